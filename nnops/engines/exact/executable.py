"""Running a program's steps: weights are prepared once, and every value is freed after its use."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from nnops import kernels
from nnops.engines.exact.plain import PLAIN
from nnops.engines.exact.steps import Steps, runs_in_kernel
from nnops.engines.exact.table import EXACT
from nnops.engines.schedule import Schedule, Step
from nnops.errors import EngineError, NNOpsError, OutOfRangeError, ShapeError
from nnops.graph import Program, Tensor, Variable
from nnops.graph.traversal import post_order

_SAME_MEMORY = ("reshape", "identity", "stop_gradient")  # all of their input's, perhaps
_SOME_MEMORY = ("transpose", "index", "broadcast_to", "carry")


def supports(node: Tensor) -> bool:
    if node.primitive.startswith("conv_") and node.primitive.endswith("_gradient"):
        return node.dtype != "float32"  # whose decomposition has portable bits
    name = node.primitive
    return name in EXACT or name in PLAIN or name == "scan" or runs_in_kernel(node)


def has_gpu() -> bool:
    return False


def compile_program(program: Program, device: str) -> "Interpreter":
    if not kernels.available():
        raise EngineError(
            "the exact engine needs the C kernel, which this install lacks; "
            'install a C compiler and reinstall nnops, or use engine="auto"'
        )
    return Interpreter(program)


class Cache:
    """Values that depend only on some variables, kept until one of those changes."""

    def __init__(self, variables: dict[Step, Variable], values: Sequence[Step]) -> None:
        read = [step for step in _needed(values) if step in variables]
        self._variables, self._schedule = [variables[s] for s in read], Schedule(read, values)
        self._entry: tuple[list[np.ndarray], list[Any]] | None = None

    def read(self) -> list[Any]:
        # A variable gives the same array object until its value changes.
        arrays, entry = [variable.read() for variable in self._variables], self._entry
        if entry is None or not all(map(operator.is_, arrays, entry[0])):
            entry = self._entry = None  # free the stale values first
            entry = self._entry = (arrays, self._schedule.run(list(arrays)))
        return entry[1]


class Interpreter:
    def __init__(self, program: Program) -> None:
        steps = Steps(program)
        self._assigned = [variable for variable, _ in program.updates]
        inputs, results = ([steps[x] for x in side] for side in (program.inputs, program.results))
        variables = {steps[variable]: variable for variable in program.variables}
        varying = {*inputs, *(steps[variable] for variable in self._assigned)}
        groups = _cacheable(results, varying, set(steps.packings.values()))
        self._caches = [Cache(variables, values) for values in groups]
        cached = dict.fromkeys(value for values in groups for value in values)
        read = [step for step in _needed(results, cached) if step in variables]
        self._variables = [variables[step] for step in read]
        self._schedule = Schedule([*inputs, *read, *cached], results)
        self._private = _private_results(program.results, {x for x in steps if steps[x] in cached})

        self.implementation = {"device": "cpu"}
        if rnns := set(map(runs_in_kernel, program.find("rnn"))):
            self.implementation["rnn"] = ", ".join(sorted("kernel" if k else "loop" for k in rnns))

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        given = [*arrays, *[variable.read() for variable in self._variables]]
        with kernels.ieee_mode(), np.errstate(all="ignore"):
            try:
                for cache in self._caches:
                    given += cache.read()
                results = list(map(_finished, self._schedule.run(given), self._private))
            except NNOpsError:
                raise
            except IndexError as error:
                raise OutOfRangeError(str(error)) from error
            except ValueError as error:
                raise ShapeError(str(error)) from error
        count = len(results) - len(self._assigned)
        updates = list(zip(self._assigned, results[count:], strict=True))
        for variable, new in updates:
            if not variable.shape.is_compatible_with(new.shape):
                raise ShapeError(f"the update of {variable!r} has shape {new.shape}")
        for variable, new in updates:
            variable.write(new)
        return results[:count]


def _finished(value: Any, private: bool) -> np.ndarray:
    """`value` as an array that the caller may own."""
    array = np.asarray(value, order="C") if private else np.array(value, order="C")
    if array.dtype == np.float32:
        kernels.canonicalize(array)
    return array


def _needed(results: Sequence[Step], given: Collection[Step] = ()) -> list[Step]:
    return post_order(results, lambda step: () if step in given else step.arguments)


def _cacheable(results: list[Step], varying: set[Step], packings: set[Step]) -> list[list[Step]]:
    """The values worth keeping between calls, in groups that share no variable.

    They are packed weights, and what steps that vary take from steps that do not. A result is never
    among them for its own sake, so a graph with no inputs is still computed at each call.
    """
    leaders: dict[Step, Step] = {}  # a union-find over the steps that do not vary

    def leader(step: Step) -> Step:
        while (above := leaders[step]) is not step:
            leaders[step], step = leaders[above], above
        return step

    for step in _needed(results):
        if step not in varying and all(argument in leaders for argument in step.arguments):
            leaders[step] = step
            for argument in step.arguments:
                if argument.arguments or not argument.function:  # a constant joins nothing
                    leaders[leader(argument)] = step

    groups: dict[Step, dict[Step, None]] = {}

    def uncached(step: Step) -> Sequence[Step]:
        fixed = [x for x in step.arguments if x in leaders and x.function]
        kept = [x for x in fixed if step not in leaders or x in packings]
        for x in kept:
            groups.setdefault(leader(x) if x.arguments else results[0], {})[x] = None
        return [x for x in step.arguments if x not in kept] if kept else step.arguments

    post_order(results, uncached)
    return [list(values) for values in groups.values()]


def _private_results(results: Sequence[Tensor], cached: set[Tensor]) -> list[bool]:
    """Which results have memory of their own, so that they need no copy."""
    claimed: set[Any] = set()
    private = []
    for node in results:
        while node.primitive in _SAME_MEMORY and node not in cached:
            node = node.inputs[0]
        is_item = node.primitive == "item"
        memory = (node.inputs[0], node.attrs["position"]) if is_item else node
        lasts = not node.inputs or node in cached or (is_item and node.inputs[0] in cached)
        private.append(not (lasts or node.primitive in _SOME_MEMORY or memory in claimed))
        claimed.add(memory)
    return private

"""Compiling graphs into functions of arrays."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnops import engines, settings, validate
from nnops.backend import misuse
from nnops.backend.diagnosis import explain
from nnops.backend.measures import declare, measure_of
from nnops.backend.updates import Updates, as_updates, assigning
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Program, Tensor, Update, apply, as_tensor, items, lower
from nnops.graph.mode import is_training, set_training
from nnops.graph.passes.lowering import live_nodes
from nnops.graph.spec import as_array, compatible
from nnops.graph.traversal import (
    leaves,
    map_leaves,
    map_tensors,
    tensors_in,
    topological_order,
    with_tensors,
)
from nnops.graph.variable import lock_across_forks

__all__ = ["function", "Function", "eval", "gradients", "is_training", "set_training"]

_EVAL_CACHE_SIZE = 16

_compiling = lock_across_forks()


class _Compiled(NamedTuple):
    engine: str
    executable: engines.Executable
    assigns: bool


def _prepared(outputs: Any, updates: Any) -> tuple[Any, list[Update]]:
    """`outputs` as tensors and `None`s, and `updates` with those that were among the outputs."""
    steps = [updates]

    def visit(value: Any) -> Any:
        if isinstance(value, Updates):
            steps.append(value)
            return None
        if isinstance(value, dict):
            return {key: visit(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [visit(item) for item in value]
        return None if value is None else as_tensor(value)

    structure = visit(outputs)
    return [] if structure is None else structure, as_updates(steps)


class Function:
    """A graph as a function of NumPy arrays. Make one with `K.function`, which has its arguments.

    Call it with its inputs in order, or by their placeholders' names. Each value is converted to
    its input's dtype, unless that would change a number on the way to an integer.

    Several threads may call it. Steps that assign, and `K.set_value`, take turns. A call that only
    reads does not wait for them, so it may see some variables from before a step and some from
    after.

    Attributes:
        inputs (list[Tensor]): The tensors that a call feeds.
        outputs (list[Tensor]): The tensors that it computes, in a flat list.
        updates (list[tuple]): The `(variable, new value)` pairs that it assigns.
    """

    _needs_review = False  # from a compilation until the next call that succeeds

    def __init__(
        self,
        inputs: Any,
        outputs: Any,
        updates: Any = None,
        training: bool | None = None,
        engine: str | None = None,
    ) -> None:
        if engine is not None:
            validate.one_of(engine, settings.ENGINES, "engine", match_case=True)
        self.inputs: list[Tensor] = [] if inputs is None else leaves(inputs)
        for tensor in self.inputs:
            if not isinstance(tensor, Tensor):
                raise DTypeError(
                    f"a function's inputs must be tensors, got {type(tensor).__name__}"
                )
        if len(set(self.inputs)) != len(self.inputs):
            raise ArgumentError("a function's inputs must be distinct tensors")
        self._structure, self.updates = _prepared(outputs, updates)
        self.outputs = tensors_in(self._structure)
        self.training = training if training is None else bool(training)
        self._engine = engine
        self._compiled: dict[tuple[Any, ...], _Compiled] = {}
        self._live_nodes()  # refuses a placeholder that is not fed

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled": {}}

    def _live_nodes(self) -> list[Tensor]:
        roots = [*self.outputs, *(new for _, new in self.updates)]
        return live_nodes(roots, self.inputs, self._mode())

    def program(self) -> Program:
        """The graph that a call would now run, lowered for the present mode."""
        return lower(self.inputs, self.outputs, self.updates, training=self._mode())

    def _program_to_run(self) -> Program:
        return self.program()

    def _engine_to_run(self) -> str:
        return self._engine or settings.current().engine

    def _mode(self) -> bool:
        return is_training() if self.training is None else self.training

    def _compile(self) -> _Compiled:
        current = settings.current()
        key = (self._mode(), self._engine or current.engine, current.device, current.tf32)
        if compiled := self._compiled.get(key):
            return compiled
        with _compiling:
            if key not in self._compiled:
                program, engine = self._program_to_run(), self._engine_to_run()
                name, executable = engines.compile_program(program, engine, current.device)
                self._compiled[key] = _Compiled(name, executable, bool(program.updates))
                self._needs_review = True
            return self._compiled[key]

    @property
    def engine(self) -> str:
        """The name of the engine that a call would now run on. Asking compiles the function."""
        return self._compile().engine

    @property
    def implementation(self) -> dict[str, str]:
        """How a call would now run: the engine, the device, and the code behind any RNN."""
        compiled = self._compile()
        return {"engine": compiled.engine, **compiled.executable.implementation}

    def _arrays(self, values: Sequence[Any], named: dict[str, Any]) -> list[np.ndarray]:
        names = [tensor.name for tensor in self.inputs[len(values) :]]
        if len(values) + len(named) != len(self.inputs) or named.keys() != set(names):
            raise ArgumentError(
                f"the function takes {len(self.inputs)} inputs {self.inputs}, "
                f"got {len(values)}{f' and {sorted(named)}' if named else ''}"
            )
        arrays = []
        for tensor, value in zip(
            self.inputs, [*values, *(named[str(n)] for n in names)], strict=True
        ):
            if type(value) is not np.ndarray or value.dtype != tensor.dtype:
                value = as_array(value, tensor.dtype, f"the value fed to {tensor!r}")
            if not compatible(tensor.shape, value.shape):
                raise ShapeError(f"{tensor!r} cannot be fed an array of shape {value.shape}")
            arrays.append(value)
        return arrays

    def __call__(self, /, *values: Any, **named: Any) -> Any:
        """Run one step. Inputs are given in order, or by their placeholders' names."""
        results = self._run(self._arrays(values, named))
        is_one = isinstance(self._structure, Tensor)
        return results[0] if is_one else with_tensors(self._structure, results)

    def _run(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """The outputs, in a flat list, for arrays that fit the inputs."""
        _, executable, assigns = self._compile()
        try:
            if assigns:
                with assigning:
                    results = executable(arrays)
            else:
                results = executable(arrays)
        except Exception as error:
            fed = dict(zip(self.inputs, arrays, strict=True))
            explain(error, self._live_nodes(), fed, self._mode())
            raise
        if self._needs_review:
            self._needs_review = False
            misuse.review(self.inputs, self.outputs, self.updates, self._mode(), arrays)
        return results


def function(
    inputs: Any,
    outputs: Any,
    updates: Any = None,
    training: bool | None = None,
    engine: str | None = None,
) -> Function:
    """Compile `outputs` as a function of `inputs`.

    Args:
        inputs: The tensors to feed. They are usually placeholders, but any tensor can be one.
        outputs: A tensor, a list or a dict. The arrays come back in the same form. An optimizer's
            updates may stand among them: they are assigned, and their result is `None`.
        updates: A dict from variables to new values, or a list of such pairs. Every read in a call
            sees the values from before it. They are assigned once the whole call has succeeded, so
            one that fails changes nothing.
        training: Whether dropout and the like are on. `None` follows `K.is_training()` at each
            call.
        engine: `None` follows the process's setting.
    """
    return Function(inputs, outputs, updates, training, engine)


def eval(
    outputs: Any,
    feed_dict: Mapping[Tensor, Any] | None = None,
    update_before: Any = None,
    update_after: Any = None,
    training: bool | None = None,
    engine: str | None = None,
) -> Any:
    """Compute `outputs` once. A later call with the same tensors reuses the compiled function.

    `outputs`, `training` and `engine` are as for `K.function`, so
    `K.eval([loss, optimizer.minimize(loss)], feed)` takes a training step.

    Args:
        feed_dict: An array for each placeholder that is needed.
        update_before: Updates that run first, as a step of their own. The outputs see their result.
        update_after: Updates that run in the outputs' step. The outputs see the values from before
            them.
    """
    feeds = dict(feed_dict or {})
    steps: list[tuple[Any, Any]] = [] if update_before is None else [([], update_before)]
    functions = [
        _cached_function(list(feeds), *_prepared(results, updates), training, engine)
        for results, updates in [*steps, (outputs, update_after)]
    ]
    return [step(*feeds.values()) for step in functions][-1]


def _cached_function(
    inputs: list[Tensor],
    outputs: Any,
    updates: list[Update],
    training: bool | None,
    engine: str | None,
) -> Function:
    roots = [*tensors_in(outputs), *(new for _, new in updates)]
    anchor = next((node for node in roots if node.inputs), None)
    if anchor is None:
        return Function(inputs, outputs, updates, training, engine)
    # The cache hangs from the graph, so that both are freed together. It holds the other tensors
    # whose ids make up its keys.
    key = repr((map_leaves(id, [inputs, outputs, updates]), training, engine))
    with _compiling:
        cache = anchor.compiled = anchor.compiled or OrderedDict()
        if key not in cache:
            outputs = _without_cycle(outputs, anchor, [*roots, *inputs])
            cache[key] = Function(inputs, outputs, updates, training, engine)
            if len(cache) > _EVAL_CACHE_SIZE:
                cache.popitem(last=False)
        cache.move_to_end(key)
        return cache[key]


def _without_cycle(outputs: Any, anchor: Tensor, roots: list[Any]) -> Any:
    """`outputs` with a twin in place of `anchor`, if nothing else needs that very node.

    A cache that held its own anchor would keep a dropped graph's arrays until a full collection.
    """
    others = tensors_in(roots)
    others.remove(anchor)
    if any(node is anchor for node in topological_order(others)):
        return outputs
    twin = Tensor(anchor.primitive, anchor.inputs, anchor.attrs, anchor.spec, anchor.name)
    twin.origin = anchor.origin
    if measure := measure_of(anchor):
        declare(twin, measure)
    return map_tensors(lambda node: twin if node is anchor else node, outputs)


def peek(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    arrays: Sequence[np.ndarray],
    training: bool,
) -> tuple[str, list[np.ndarray]]:
    """The default CPU engine's name and its outputs, computed without changing any state."""
    program = lower(inputs, outputs, training=training)
    pure = Program.of(program.inputs, program.outputs)
    name, executable = engines.compile_program(pure, "auto", "cpu")
    return name, executable(arrays)


def gradients(loss: Any, wrt: Any) -> Any:
    """The gradient of `sum(loss)` with respect to `wrt`: a tensor, a list or a dict.

    The result has the form and the shapes of `wrt`, and can itself be differentiated. It is zero
    for a tensor that the loss does not depend on.

    All engines use the same rules where there is no derivative: a tie in `maximum` goes to the
    first operand, `max` shares its gradient among equal entries, and `relu` and `abs` are flat at
    0.
    """
    if isinstance(wrt, Mapping):
        return dict(zip(wrt, gradients(loss, list(wrt.values())), strict=True))
    targets = list(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, Tensor) else [wrt]
    for target in targets:
        if not isinstance(target, Tensor):
            raise DTypeError(f"gradients are taken for tensors, got {type(target).__name__}")
    loss = as_tensor(loss)
    total = apply("sum", loss, axes=tuple(range(loss.ndim)), keepdims=False)
    found = items(apply("gradients", total, *targets))
    return found[0] if isinstance(wrt, Tensor) else found

"""Run random graphs on the exact engine, and compare the bits with those of simpler evaluations.

python tools/fuzz_planner.py --first 0 --count 1000 --release path/to/a/built/release

Each graph is called several times, with other sizes and values, which need not fit. A call must
give what its nodes give one at a time, or fail where they do, with an error of nnops and nothing
assigned. With `--release`, that checkout's engine must agree too, where it has the primitives.
"""

import argparse
import faulthandler
import os
import pickle
import subprocess
import sys
import traceback
from collections import Counter
from collections.abc import Sequence

import numpy as np
from node_by_node import UndecidedError, Values, evaluate
from random_graphs import RandomGraph

import nnops
from nnops import backend as K
from nnops.engines.exact.executable import supports
from nnops.errors import NNOpsError
from nnops.graph import Program, Tensor, Variable
from nnops.graph.passes.gradients import translate
from nnops.graph.traversal import post_order

CALLS = 4

_REPLAY = """
import pickle, sys
from nnops import backend as K
from nnops.errors import NNOpsError
from nnops.graph import PRIMITIVES, apply, make_constant

def replay(steps, results):
    nodes, fed = [], {}
    for name, attrs, inputs in steps:
        if name == "constant":
            nodes.append(make_constant(inputs))
        elif name in ("placeholder", "variable"):
            nodes.append(K.placeholder(attrs, inputs.dtype))
            fed[nodes[-1]] = inputs
        elif name in PRIMITIVES and not attrs.pop("reverse", False):
            nodes.append(apply(name, *(nodes[i] for i in inputs), **attrs))
        else:
            return None
    return K.function(list(fed), [nodes[i] for i in results], engine="exact")(*fed.values())

while sys.stdin.buffer.peek():
    try:
        answer = replay(*pickle.load(sys.stdin.buffer))
    except NNOpsError:
        answer = None
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.flush()
"""


class Release:
    """Another checkout's exact engine, in a process of its own."""

    def __init__(self, folder: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _REPLAY],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,
            env={**os.environ, "PYTHONPATH": folder},
        )

    def run(self, program: Program, values: Values) -> list[np.ndarray] | None:
        """The results, or `None` if it lacks a primitive, promises no bits, or refuses."""
        # NumPy computes the other floats' products, with bits that depend on their strides.
        if program.find("scan") or any(y.dtype != "float32" for y in program.find("matmul")):
            return None
        place = {node: i for i, node in enumerate(program.nodes)}
        steps = [
            (x.primitive, dict(x.attrs), [place[y] for y in x.inputs])
            if x.inputs
            else (x.primitive, tuple(x.shape), values[x])
            for x in program.nodes
        ]
        assert self._process.stdin and self._process.stdout
        pickle.dump((steps, [place[y] for y in program.results]), self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


def require_same(what: str, found: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> None:
    for i, (a, b) in enumerate(zip(found, wanted, strict=True)):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), f"{what} {i}: {a.shape} for {b.shape}"
        if a.dtype.kind == "f":  # a NaN that only passes through may keep its bits
            a, b = (np.where(np.isnan(x), np.nan, x) for x in (a, b))
        assert a.tobytes() == b.tobytes(), f"{what} {i}: {np.sum(a != b)} of {a.size} differ"


def _is_always_computed(program: Program, values: Values) -> bool:
    """Whether the node that failed is needed for more than its sizes, so the call must fail."""

    def inputs(node: Tensor) -> Sequence[Tensor]:
        is_size = node.primitive == "size" or (node.symbolic is not None and not node.ndim)
        return () if is_size else node.inputs

    failed = next((node for node in program.nodes if node not in values), None)
    return failed is None or failed in post_order(program.results, inputs)


def _ran_before(release: Release, program: Program, values: Values) -> bool:
    """Whether the release takes what is now refused, other than a negative size for a -1."""
    sizes = [values.get(n, 0) for node in program.find("reshape") for n in node.inputs[1:]]
    only_assignment_fails = all(y in values for y in program.results)  # which it is not asked for
    return (
        not only_assignment_fails
        and min(sizes, default=0) >= -1
        and bool(release.run(program, values))
    )


def _check_call(
    function: K.Function, program: Program, arrays: list[np.ndarray], release: Release | None
) -> tuple[str, list[np.ndarray]]:
    """How the call ended, and the arrays that it gave."""
    variables: list[Variable] = [variable for variable, _ in program.updates]
    before, values = [v.read() for v in variables], dict(zip(program.inputs, arrays, strict=True))
    evaluate([node for node in program.nodes if not node.inputs], values)
    try:
        wanted = evaluate(program.results, values)
        for variable, new in program.updates:
            variable.checked(values[new])
    except NNOpsError as error:
        refusal, wanted = error, None
    try:
        found = function(*arrays)
    except NNOpsError:
        if wanted is not None or (release and _ran_before(release, program, values)):
            raise
        require_same("after a failure, variable", [v.read() for v in variables], before)
        return "refused", []
    if wanted is None:
        assert not _is_always_computed(program, values), f"no error, for: {refusal}"
        return "an error was not needed", found
    found += [v.read() for v in variables]
    require_same("result", found, wanted)
    if (released := release and release.run(program, values)) is None:
        return "same", found
    require_same("against the release, result", found, released)
    return "same, as in the release", found


def check(seed: int, release: Release | None = None) -> list[str]:
    """Raises for a finding. Otherwise, says how each call ended."""
    graph, outcomes, kept = RandomGraph(seed), [], []
    function = K.function(graph.inputs, graph.outputs, graph.updates, engine="exact")
    program = translate(function.program(), supports)
    for call in range(CALLS):
        nnops.configure(threads=graph.random.choice([1, 1, 3]))
        arrays = graph.other_arrays() if call else [graph.values[x] for x in graph.inputs]
        try:
            outcome, found = _check_call(function, program, arrays, release)
        except UndecidedError:
            continue
        outcomes.append(outcome)
        kept += [(array, array.copy()) for array in (*found, *arrays)]
        for variable in graph.variables:
            if variable.dtype.kind == "f" and graph.random.random() < 0.2:
                K.set_value(variable, graph.array(variable.read().shape, variable.dtype))
    assert all(a.tobytes() == copy.tobytes() for a, copy in kept), "an array changed later"
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--release", help="the folder of a built checkout")
    options = parser.parse_args()
    release, outcomes = options.release and Release(options.release), Counter[str]()
    faulthandler.enable()
    for seed in range(options.first, options.first + options.count):
        print(seed, end="\r", file=sys.stderr)  # which a crash leaves behind
        try:
            with np.errstate(all="ignore"):
                outcomes.update(check(seed, release))
        except Exception as error:
            outcomes["findings"] += 1
            place = traceback.extract_tb(error.__traceback__)[-1]
            print(f"seed {seed}: {error!r} in {place.name}:{place.lineno}", flush=True)
    print(dict(outcomes))
    return int("findings" in outcomes)


if __name__ == "__main__":
    sys.exit(main())

"""A sample input stored with the digest of its output, so any machine can check its own bits."""

from typing import Any, NamedTuple

import numpy as np
import xxhash

from nnops.archive import limits
from nnops.archive.manifest import tensor_checksum
from nnops.backend.functions import peek
from nnops.errors import ArgumentError
from nnops.graph import Variable, lower, topological_order
from nnops.graph.traversal import leaves, tensors_in
from nnops.module import NNOps, array_calls, calling, first_input
from nnops.module.signature import Arguments


class Witness(NamedTuple):
    op: NNOps
    arguments: Arguments  # with arrays
    engine: str
    digest: str

    @classmethod
    def of(cls, root: Any, sample: Any) -> "Witness":
        """A witness for the first op that is saved."""
        op = next((leaf for leaf in leaves(root) if isinstance(leaf, NNOps)), None)
        if op is None:
            raise ArgumentError("a witness needs an op to run")
        call = dict(sample) if _is_call(op, sample) else {"X": sample}
        if "training" in call:
            raise ArgumentError("a witness is run outside training; drop its training keyword")
        args, _ = arguments = array_calls.normalised(op, [call.pop("X")], call)
        if tensors_in(arguments) or not all(isinstance(x, np.ndarray) for x in leaves(args)):
            raise ArgumentError("a witness is a sample input, given as NumPy arrays")
        return cls(op, arguments, *observe(op, arguments))


def _is_call(op: NNOps, sample: object) -> bool:
    """Whether `sample` is `{"X": input, keyword: value}`, and not a dict that is the input."""
    if not isinstance(sample, dict) or "X" not in sample:
        return False
    if (built := first_input(op)) is None:
        return not op._takes_many() or bool(sample.keys() & op._keywords().keywords)
    if not isinstance(built, dict) or "X" not in built:
        return not isinstance(built, dict) or isinstance(sample["X"], dict)
    return isinstance(sample["X"], dict) and not isinstance(built["X"], dict)


def observe(op: NNOps, arguments: Arguments) -> tuple[str, str]:
    """The engine that ran `op`, and the digest of its outputs. No state changes."""
    arrays = [leaf for leaf in leaves(arguments) if isinstance(leaf, np.ndarray)]
    args, kwargs = call = array_calls.on_placeholders(arguments)
    inputs, outputs = tensors_in(call), calling.evaluate(op, args, kwargs, False)[0]
    for node in topological_order([*inputs, *tensors_in(outputs)]):
        held = node.read() if isinstance(node, Variable) and None in node.shape else node
        limits.check_empty(held.shape)
    limits.check_loops(lower(inputs, tensors_in(outputs), training=False))
    engine, results = peek(inputs, tensors_in(outputs), arrays, training=False)
    return engine, digest(results)


def digest(outputs: list[np.ndarray]) -> str:
    checksums = "".join(tensor_checksum(str(i), output) for i, output in enumerate(outputs))
    return xxhash.xxh3_128_hexdigest(checksums.encode())

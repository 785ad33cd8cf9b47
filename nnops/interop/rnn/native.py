"""The RNNs inside an op, read as `RNNStack`s and filled from them."""

from dataclasses import dataclass, replace

import numpy as np

from nnops import backend as K
from nnops.errors import ArgumentError, DTypeError, IncompatibleWeightsError
from nnops.graph import Tensor, Variable
from nnops.interop.rnn.stack import RNNStack, Sizes
from nnops.module import structure
from nnops.ops import Bidirectional, CudnnRNN, NNOps

_KERAS_MERGES = {"mean": "ave", "product": "mul", "none": None}


@dataclass(frozen=True)
class NativeRNN:
    """A `CudnnRNN`, or the two that a `Bidirectional` runs in opposite directions."""

    owner: NNOps
    ops: tuple[CudnnRNN, ...]
    merge_mode: str | None = "concat"  # in Keras's words
    is_fed_backwards: bool = False  # by a `Bidirectional` around it

    @property
    def first(self) -> CudnnRNN:
        return self.ops[0]

    @property
    def sizes(self) -> Sizes:
        op = self.first
        both_ways = len(self.ops) == 2 or op.is_bidirectional
        input_dim = op.input_shape[-1] if op.is_built else None
        return Sizes(op.rnn_mode, op.num_layers, both_ways, op.num_units, input_dim)

    def __str__(self) -> str:
        return f"{self.first.name}, a {self.sizes}"

    def read(self) -> RNNStack:
        if not self.first.is_built:
            raise ArgumentError(f"{self.first.name} has no weights yet; call it once first")
        stacks = list(map(_read, self.ops))
        if len(stacks) == 1:
            return stacks[0]
        cells = [stack.cells[0] for stack in stacks]
        return replace(stacks[0], layers=[cells], merge_mode=self.merge_mode, skip_input=False)

    def mismatch(self, stack: RNNStack) -> str | None:
        """Why `stack` cannot be loaded here, if it cannot."""
        op = self.first
        if self.sizes not in (stack.sizes, stack.sizes._replace(input_dim=None)):
            return "they differ in mode or size"
        if stack.records_merge and stack.merge_mode != self.merge_mode:
            return f"it has merge_mode={stack.merge_mode!r}, and the target {self.merge_mode!r}"
        if stack.go_backwards and not (op.go_backwards or self.is_fed_backwards):
            return "it has go_backwards=True, unlike the target"
        if op.go_backwards and stack.records_direction and not stack.go_backwards:
            return "it has go_backwards=False, unlike the target"
        for op in self.ops:
            if op.skip_input and not stack.skip_input:
                return "the target has skip_input, and so no place for the first input matrices"
            if op.b_init is None and any(cell.bW.any() or cell.bR.any() for cell in stack.cells):
                return "the target has b_init=None, and so no place for the biases"
            for name in ("h0", "c0"):
                if stack.initial_state(name) is not None and getattr(op, f"{name}_init") is None:
                    return f"it stores an initial state, so the target needs {name}_init"
        return None

    def assignments(self, stack: RNNStack) -> list[tuple[Tensor, np.ndarray]]:
        """Each parameter and its value in `stack`, which must fit. This builds an unbuilt op."""
        if not self.owner.is_built:
            self.owner(K.placeholder((None, None, stack.input_dim)))
        halves = [replace(stack, layers=[[cell]]) for cell in stack.cells]
        pairs: list[tuple[Tensor, np.ndarray]] = []
        for op, share in zip(self.ops, halves if self.ops[1:] else [stack], strict=True):
            weights, biases = replace(share, skip_input=op.skip_input).params()
            pairs += [*zip(op.weights, weights, strict=True), *zip(op.biases, biases, strict=False)]
            states = {name: share.initial_state(name) for name in ("h0", "c0")}
            pairs += [(op.config[name], rows) for name, rows in states.items() if rows is not None]
        return pairs


def rnns_in(op: object) -> list[NativeRNN]:
    """The RNNs in `op`, in the order in which its containers hold them."""
    if not isinstance(op, NNOps):
        raise DTypeError(f"expected an nnops op, got {type(op).__name__}")
    found: list[NativeRNN] = []
    fed_backwards: list[object] = []
    for member in structure.walk(op):
        if isinstance(member, Bidirectional) and (
            ways := _one_layer(member.forward, member.backward)
        ):
            merge_mode = _KERAS_MERGES.get(member.merge_mode, member.merge_mode)
            found.append(NativeRNN(member, ways, merge_mode))
        elif isinstance(member, Bidirectional):
            fed_backwards += structure.walk(member.backward)
        elif isinstance(member, CudnnRNN) and not any(member in rnn.ops for rnn in found):
            found.append(NativeRNN(member, (member,), is_fed_backwards=member in fed_backwards))
    if not found:
        remedy = "" if op.is_built else ". If it makes one when first called, call it once"
        raise IncompatibleWeightsError(f"{op.name} holds no CudnnRNN, LSTM or GRU{remedy}")
    return found


def assign(pairs: list[tuple[Tensor, np.ndarray]]) -> None:
    """Check every pair, and only then set any."""
    values: dict[Variable, np.ndarray] = {}
    for parameter, value in pairs:
        if not isinstance(parameter, Variable):
            raise IncompatibleWeightsError(
                f"{parameter!r} is tied to an expression, and cannot be set"
            )
        if not np.array_equal(values.setdefault(parameter, value), value, equal_nan=True):
            raise IncompatibleWeightsError(f"{parameter!r} is shared, but would get two values")
    K.set_value(list(values), list(values.values()))


def _one_layer(*ways: NNOps) -> tuple[CudnnRNN, ...]:
    """The two ops if they are the directions of one cuDNN layer, and otherwise none."""
    rnns = tuple(op for op in ways if isinstance(op, CudnnRNN) and op.num_layers == 1)
    kinds = [
        (op.rnn_mode, op.num_units) for op in rnns if not (op.is_bidirectional or op.go_backwards)
    ]
    return rnns if len(kinds) == 2 and kinds[0] == kinds[1] else ()


def _value(parameter: Tensor) -> np.ndarray:
    return parameter.read() if isinstance(parameter, Variable) else K.eval(parameter)


def _read(op: CudnnRNN) -> RNNStack:
    directions = 1 + op.is_bidirectional
    weights, biases = (list(map(_value, group)) for group in (op.weights, op.biases))
    stack = RNNStack.from_params(op.rnn_mode, directions, weights, biases, op.skip_input)
    states = {name: iter(_value(op.config[name])) for name in ("h0", "c0") if name in op.config}
    layers = [
        [replace(cell, **{name: next(rows)[0] for name, rows in states.items()}) for cell in layer]
        for layer in stack.layers
    ]
    settings = {key: getattr(op, key) for key in ("go_backwards", "return_sequences", "stateful")}
    return replace(stack, layers=layers, **settings)

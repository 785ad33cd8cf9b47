"""TensorFlow 1's RNN cells, by the names of their variables in a checkpoint."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from nnops.errors import ArgumentError, IncompatibleWeightsError
from nnops.interop.arrays import Arrays, natural_order
from nnops.interop.refusals import HintError
from nnops.interop.rnn import Candidate, Cell, Hints, RNNStack, cudnn, layout
from nnops.interop.rnn.stack import NO_FORWARD, PEEPHOLES, PROJECTION, RESET_BEFORE, refuse_extra

_SPELLINGS = {
    **dict.fromkeys(("kernel", "weights", "Linear/Matrix", "W_0"), "kernel"),
    **dict.fromkeys(("bias", "biases", "Linear/Bias", "B"), "bias"),
}
_CELL_VARIABLE = re.compile(
    rf"(?P<scope>.*?)/(?P<variable>{'|'.join(_SPELLINGS)}|w_ru"
    r"|(gates|candidate(/(input|hidden)_projection)?)/(kernel|weights)|Gates/Linear/Matrix)"
)
_SLOT = re.compile(
    r"/(Adam|AdamW|Nadam|Adamax|AMSGrad|Momentum|RMSProp|Adagrad|Adadelta|Ftrl|ProximalAdagrad"
    r"|ExponentialMovingAverage|optimizer)(_\d+)?(/|$)",
    re.IGNORECASE,
)
_KINDS = {  # a cell's default scope, in lower case and without underscores or a counter
    **dict.fromkeys(("basiclstmcell", "lstmcell", "lstmblockcell"), "lstm"),
    **dict.fromkeys(("lstmfusedcell", "lstmblockwrapper", "cudnncompatiblelstmcell"), "lstm"),
    "basicrnncell": "rnn",
}
_CONTAINER = re.compile(r"fw|bw|cell_?\d+|rnn(_\d+)?", re.IGNORECASE)
_AROUND = re.compile(r"fw|bw|cell_?\d+|.*wrapper(_\d+)?", re.IGNORECASE)
_LAYER = re.compile(r"cell_?\d+", re.IGNORECASE)
_DIRECTION = re.compile(r"fw|bw", re.IGNORECASE)
_GRU_VARIABLES = [
    f"{part}/{variable}"
    for part in ("gates", "candidate/input_projection", "candidate/hidden_projection")
    for variable in ("kernel", "bias")
]


@dataclass
class _Layer:
    stack: str
    depth: int
    scopes: dict[bool, str] = field(default_factory=dict)  # of its cells, by whether they are `bw`
    wrapper_variable: str | None = None  # one that lies beside a cell, and so acts on it
    is_alone: bool = False  # the checkpoint has no other layer in its stack


def find(arrays: Arrays, hints: Hints) -> list[Candidate]:
    arrays = {name.removesuffix(":0"): v for name, v in arrays.items() if not _SLOT.search(name)}
    scopes = _cell_scopes(arrays)
    layers = _layers(scopes)
    names = {(layer.stack, layer.depth): name for name, layer in layers.items()}
    ordered = len({layer.stack for layer in layers.values()}) == 1
    found = []
    for name, layer in layers.items():
        layer.wrapper_variable = _wrapper_variable(layer, scopes, arrays)
        layer.is_alone = layer.depth == 0 and (layer.stack, 1) not in names
        below = names.get((layer.stack, layer.depth - 1))
        if below and (layer.wrapper_variable or layers[below].wrapper_variable):
            below = None
        found.append(Candidate(name, partial(_read, arrays, layer, hints), below, ordered=ordered))
    for name, array in arrays.items():
        scope, _, variable = name.rpartition("/")
        if variable == "opaque_kernel" and not any(n.startswith(f"{scope}/") for n in layers):
            found += cudnn.find(array, hints)
    return found


def encode(stack: RNNStack, forget_bias: float = 0.0) -> dict[str, np.ndarray]:
    """Named as `MultiRNNCell` or `stack_bidirectional_dynamic_rnn` would name them."""
    if forget_bias and stack.mode != "lstm":
        raise ArgumentError(f"forget_bias applies to an LSTM, not to a {stack.mode}")
    kind = "basic_rnn" if stack.mode.startswith("rnn") else f"cudnn_compatible_{stack.mode}"
    kind = "lstm_cell" if forget_bias else f"{kind}_cell"
    arrays = {}
    for depth, layer in enumerate(stack.layers):
        for direction, cell in zip(("fw", "bw"), layer, strict=False):
            scope = f"rnn/multi_rnn_cell/cell_{depth}"
            if stack.directions == 2:
                scope = f"stack_bidirectional_rnn/cell_{depth}/bidirectional_rnn/{direction}"
            for name, array in _encode_cell(stack.mode, cell, forget_bias).items():
                arrays[f"{scope}/{kind}/{name}"] = np.ascontiguousarray(array)
    return arrays


def _kind(scope: str) -> str:
    return re.sub(r"_\d+$|_", "", scope.rpartition("/")[2]).lower()


def _cell_scopes(arrays: Arrays) -> list[str]:
    """Scopes that hold a cell. One that the user named is known by the scope around it."""
    scopes, renamed = set(), set()
    for name in arrays:
        key = _CELL_VARIABLE.fullmatch(name)
        if not key or f"{key['scope']}/recurrent_kernel" in arrays:  # Keras's
            continue
        scope, is_gru = key["scope"], key["variable"] not in _SPELLINGS
        if is_gru or _kind(scope) in _KINDS or _kind(scope).endswith("cell"):
            scopes.add(scope)
        elif not re.search(r"dense|wrapper|attention|projection", _kind(scope)):
            renamed.add(scope)
    for scope in renamed.copy():
        parent = scope.rpartition("/")[0]
        has_cell = any(other.startswith(f"{parent}/") for other in scopes)
        if has_cell or not _CONTAINER.fullmatch(parent.rpartition("/")[2]):
            renamed.remove(scope)
    return sorted(scopes | renamed, key=natural_order)


def _layers(scopes: list[str]) -> dict[str, _Layer]:
    """Place each cell by the `cell_N` and `fw` or `bw` in its scope."""

    def is_stack(scope: str) -> bool:
        return len({s[len(scope) :].split("/")[1] for s in scopes if s.startswith(f"{scope}/")}) > 1

    layers: dict[str, _Layer] = {}
    for scope in scopes:
        parts = scope.split("/")
        layer_at, direction_at = _last(parts, _LAYER), _last(parts, _DIRECTION)
        # With a `MultiRNNCell` in each direction, the two meet only above the top layer.
        if direction_at < layer_at and is_stack("/".join(parts[:layer_at])):
            direction_at = -1
        name = "/".join(parts[: direction_at if direction_at >= 0 else layer_at + 1]) or scope
        backward = direction_at >= 0 and parts[direction_at].lower() == "bw"
        layer = _Layer(name, 0)
        if layer_at >= 0 and not 0 <= direction_at < layer_at:
            layer = _Layer("/".join(parts[:layer_at]), int(re.sub(r"\D", "", parts[layer_at])))
        if name in layers and backward in layers[name].scopes:
            name, layer = scope, _Layer(scope, 0)
        layers.setdefault(name, layer).scopes[backward] = scope
    return layers


def _wrapper_variable(layer: _Layer, scopes: list[str], arrays: Arrays) -> str | None:
    parents = [scope.rpartition("/")[0] for scope in layer.scopes.values()]
    around = tuple(f"{path}/" for path in parents if _AROUND.fullmatch(path.rpartition("/")[2]))
    cells = tuple(f"{scope}/" for scope in scopes)
    return next((n for n in arrays if n.startswith(around) and not n.startswith(cells)), None)


def _last(parts: list[str], pattern: re.Pattern[str]) -> int:
    return max((at for at, part in enumerate(parts) if pattern.fullmatch(part)), default=-1)


def _read(arrays: Arrays, layer: _Layer, hints: Hints) -> RNNStack:
    if False not in layer.scopes:
        raise IncompatibleWeightsError(NO_FORWARD)
    cells, assumed = [], []
    for _, scope in sorted(layer.scopes.items()):
        inside = f"{scope}/"
        variables = {n.removeprefix(inside): v for n, v in arrays.items() if n.startswith(inside)}
        mode, cell = _read_cell(scope, variables, hints)
        is_compatible = _kind(scope).startswith("cudnncompatible")
        if is_compatible and hints.forget_bias:
            raise HintError(
                f"the hint forget_bias={hints.forget_bias} contradicts the file: a "
                "cuDNN-compatible cell has none"
            )
        if mode == "lstm" and not is_compatible:
            cell = _add_forget_bias(cell, 1.0 if hints.forget_bias is None else hints.forget_bias)
            if hints.forget_bias is None:
                assumed.append("forget_bias=1.0, TensorFlow's default, which a checkpoint omits")
        cells.append(cell)
    starts_backward_half = layer.depth == 0 and "bw" in layer.stack.lower().split("/")
    if starts_backward_half:
        assumed.append("your model will reverse the outputs of the bw stack, as TensorFlow does")
    if layer.wrapper_variable:
        assumed.append(f"your model will apply the wrapper that holds {layer.wrapper_variable!r}")
    stack = RNNStack(mode, [cells], go_backwards=starts_backward_half, records_merge=False)
    return stack.assuming(*assumed, *_assumed_unshared(arrays, layer, stack, hints))


def _assumed_unshared(
    arrays: Arrays, layer: _Layer, stack: RNNStack, hints: Hints
) -> Iterator[str]:
    """A cell object that a model uses twice is saved once, under its first scope."""
    scope = f"/{layer.scopes[False]}"
    could_repeat = "/multi_rnn_cell/" in scope and stack.input_dim == stack.units
    if could_repeat and layer.is_alone and hints.num_layers is None:
        yield "num_layers=1, not one cell repeated as in MultiRNNCell([cell] * n)"
    outside, is_forward, _ = scope.rpartition("/fw/")
    has_backward = any(f"/{name}".startswith(f"{outside}/bw/") for name in arrays)
    if is_forward and not has_backward and hints.bidirectional is None:
        yield "bidirectional=False, not one cell serving as both fw and bw"


def _read_cell(scope: str, variables: Arrays, hints: Hints) -> tuple[str, Cell]:
    variables = {_SPELLINGS.get(name, name): array for name, array in variables.items()}
    # Whatever lies below a variable's own name is some optimizer's slot for it.
    names = {n for n in variables if n.rpartition("/")[0] not in (*_SPELLINGS, *_GRU_VARIABLES)}
    if names >= set(_GRU_VARIABLES):
        refuse_extra([variables[name].name for name in sorted(names.difference(_GRU_VARIABLES))])
        return "gru", _decode_gru(*(variables[name].read() for name in _GRU_VARIABLES))
    for name in variables:
        if re.match(r"candidate/(kernel|weights|linear)|w_ru", name, re.IGNORECASE):
            raise IncompatibleWeightsError(f"TensorFlow's GRUCell {RESET_BEFORE}")
        if re.fullmatch(r"w_[ifo]_diag|wc[ifo]", name, re.IGNORECASE):
            raise IncompatibleWeightsError(PEEPHOLES)
        if name.startswith(("projection/", "W_P")):
            raise IncompatibleWeightsError(PROJECTION)
    if names != {"kernel", "bias"} or len(variables["kernel"].shape) != 2:
        raise IncompatibleWeightsError(
            f"{scope} is not a cell that cuDNN has: expected a kernel matrix and a bias, "
            f"found {sorted(names)}"
        )
    kind = _KINDS.get(_kind(scope)) or (hints.rnn_mode or "").partition("_")[0]
    if kind not in ("lstm", "rnn"):
        raise HintError(
            f"the name {scope} does not tell which kind of cell this is. If it is a renamed "
            "LSTM cell or BasicRNNCell, pass rnn_mode"
        )
    kernel, bias = variables["kernel"].read(), variables["bias"].read()
    units = kernel.shape[1] // (4 if kind == "lstm" else 1)
    mode = hints.mode_of(kernel.shape[1], units)
    return mode, layout("tf1", mode).decode(kernel[:-units], kernel[-units:], bias)


def _decode_gru(*arrays: np.ndarray) -> Cell:
    gates, gate_bias, W_n, bW_n, R_n, bR_n = arrays
    units = len(bW_n)
    return layout("tf1", "gru").decode(
        np.hstack([gates[:-units], W_n]),
        np.hstack([gates[-units:], R_n]),
        np.stack([np.hstack([gate_bias, bW_n]), np.hstack([np.zeros_like(gate_bias), bR_n])]),
    )


def _encode_cell(mode: str, cell: Cell, forget_bias: float) -> dict[str, np.ndarray]:
    if forget_bias:
        cell = _add_forget_bias(cell, -forget_bias)
    kernel, recurrent, bias = layout("tf1", mode).encode(cell)
    if mode != "gru":
        return {"kernel": np.vstack([kernel, recurrent]), "bias": bias}
    n = 2 * len(recurrent)  # where the candidate's columns start
    gates = np.vstack([kernel[:, :n], recurrent[:, :n]]), bias[:, :n].sum(axis=0)
    candidate = kernel[:, n:], bias[0, n:], recurrent[:, n:], bias[1, n:]
    return dict(zip(_GRU_VARIABLES, (*gates, *candidate), strict=True))


def _add_forget_bias(cell: Cell, amount: float) -> Cell:
    # The recurrent bias is zero after an import, so the stored bias keeps its bits.
    bR = cell.bR.copy()
    bR[1] += amount
    return replace(cell, bR=bR)

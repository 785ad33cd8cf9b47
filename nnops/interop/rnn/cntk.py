"""The parameters `W`, `H` and `b` of CNTK's recurrent blocks, by direction."""

import re
from collections import defaultdict
from functools import partial

import numpy as np

from nnops.errors import IncompatibleWeightsError
from nnops.interop.arrays import Arrays, natural_order
from nnops.interop.rnn.hints import Hints
from nnops.interop.rnn.layouts import layout
from nnops.interop.rnn.stack import (
    NO_FORWARD,
    PEEPHOLES,
    PROJECTION,
    RESET_BEFORE,
    Candidate,
    Cell,
    RNNStack,
    refuse_extra,
)

_KEY = re.compile(
    r"(?P<scope>.*?)[._/]?(?:(?P<direction>fw|bw|forward|backward)[._/]?(?P<layer>\d*)[._/])?"
    r"(?<![^._/])(?P<parameter>W|H|b|H1|Ci|Cf|Co|P|Wmr|alpha)"
)
_UNSUPPORTED = {
    "H1": f"CNTK's GRU {RESET_BEFORE}",
    "alpha": "it is self-stabilized, which cuDNN's cells are not",
    **dict.fromkeys(("Ci", "Cf", "Co"), PEEPHOLES),
    **dict.fromkeys(("P", "Wmr"), PROJECTION),
}

_Blocks = dict[tuple[int, bool], Arrays]  # by layer, and whether it runs backwards


def find(arrays: Arrays, hints: Hints) -> list[Candidate]:
    scopes: dict[str, _Blocks] = defaultdict(lambda: defaultdict(dict))
    for name in sorted(arrays, key=natural_order):
        if key := _KEY.fullmatch(name):
            place = int(key["layer"] or 0), key["direction"] in ("bw", "backward")
            block, stem = scopes[key["scope"]][place], name.removesuffix(key["parameter"])
            # Any other array that is named as the block's own stays with it, to be accounted for.
            block[name if key["parameter"] in block else key["parameter"]] = arrays[name]
            others = (n for n in arrays if stem and n.startswith(stem) and not _KEY.fullmatch(n))
            block |= {other: arrays[other] for other in others}
    return [
        Candidate(scope, partial(_read, blocks, hints))
        for scope, blocks in scopes.items()
        if any("H" in block for block in blocks.values())
    ]


def encode(stack: RNNStack) -> dict[str, np.ndarray]:
    arrays = {}
    for depth, layer in enumerate(stack.layers):
        number = depth if len(stack.layers) > 1 else ""
        for direction, cell in zip(("fw", "bw"), layer, strict=False):
            for name, array in zip("WHb", layout("cntk", stack.mode).encode(cell), strict=True):
                arrays[f"{direction}{number}_{name}"] = array
    return arrays


def _read(blocks: _Blocks, hints: Hints) -> RNNStack:
    layers: dict[int, list[Cell]] = defaultdict(list)
    for (depth, backward), block in sorted(blocks.items()):
        if backward and (depth, False) not in blocks:
            raise IncompatibleWeightsError(NO_FORWARD)
        mode, cell = _read_block(block, hints)
        layers[depth].append(cell)
    if max(layers) - min(layers) >= len(layers):
        raise IncompatibleWeightsError(f"a layer is missing among those numbered {list(layers)}")
    return RNNStack(mode, list(layers.values()))


def _read_block(block: Arrays, hints: Hints) -> tuple[str, Cell]:
    for name, cause in _UNSUPPORTED.items():
        if name in block:
            raise IncompatibleWeightsError(cause)
    refuse_extra(sorted(set(block) - {"W", "H", "b"}))
    if set(block) != {"W", "H", "b"} or len(block["H"].shape) != 2:
        found = {name: array.shape for name, array in block.items()}
        raise IncompatibleWeightsError(f"expected the matrices W and H and a bias b, found {found}")
    units, columns = block["H"].shape
    if columns in (2 * units, 3 * units):
        raise IncompatibleWeightsError(_UNSUPPORTED["H1"])
    mode = hints.mode_of(columns, units)
    return mode, layout("cntk", mode).decode(*(block[name].read() for name in "WHb"))

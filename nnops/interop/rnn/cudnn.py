"""cuDNN's flat buffer: every matrix, then every bias. CNTK's `optimized_rnnstack` stores it too."""

import math
from functools import partial

from nnops import backend as K
from nnops.interop.arrays import LazyArray
from nnops.interop.refusals import HintError
from nnops.interop.rnn.hints import Hints
from nnops.interop.rnn.stack import Candidate, RNNStack, Sizes


def find(buffer: LazyArray, hints: Hints) -> list[Candidate]:
    return [Candidate(buffer.name, partial(_read, buffer, hints))]


def _read(buffer: LazyArray, hints: Hints) -> RNNStack:
    mode, units, skip_input = hints.mode, hints.units, bool(hints.skip_input)
    input_dim = units if skip_input else hints.input_dim
    if mode is None or units is None or input_dim is None:
        raise HintError(
            "a flat buffer does not describe itself. Pass rnn_mode, units and input_dim, and "
            "num_layers and bidirectional unless it has one layer and one direction"
        )
    depth, both_ways = hints.num_layers or 1, bool(hints.bidirectional)
    description = input_dim, units, depth, mode, skip_input, both_ways
    expected = K.cudnn_params_size(*description)
    if math.prod(buffer.shape) != expected:
        raise HintError(
            f"a {Sizes(mode, depth, both_ways, units, input_dim)} has {expected} values, but "
            f"the buffer has {math.prod(buffer.shape)}. Check the hints, or the target's size"
        )
    params = K.cudnn_to_params(buffer.read().ravel(), *description)
    return RNNStack.from_params(mode, 1 + both_ways, *params, skip_input)

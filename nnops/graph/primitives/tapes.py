"""The fused recurrence's two passes with their tape in the open, for a caller that runs each alone.

A tape has each lower layer's output, then what the kernel records for each layer and direction.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from nnops.graph import geometry
from nnops.graph.primitives import recurrent  # noqa: F401 (it defines the records that these extend)
from nnops.graph.registry import PRIMITIVES, define
from nnops.graph.sizes import Dim
from nnops.graph.spec import Spec
from nnops.graph.tensor import Tensor

_RNN, _GRADIENT = PRIMITIVES["rnn"], PRIMITIVES["rnn_gradient"]


def tape_sizes(x: Tensor, attrs: Mapping[str, Any]) -> list[Sequence[Dim]]:
    (batch, time, _), units, layers = x.sizes, attrs["units"], attrs["layers"]
    directions, slots = 1 + attrs["bidirectional"], 5 if attrs["mode"] in ("lstm", "gru") else 1
    record = time, batch, slots * geometry.padded(units)
    return [*[(batch, time, directions * units)] * (layers - 1), *[record] * (layers * directions)]


def _taped_rnn(x: Tensor, *rest: Tensor, **attrs: Any) -> list[Spec]:
    return [*_RNN.shape(x, *rest, **attrs), *(Spec(n, x.dtype) for n in tape_sizes(x, attrs))]


# An `rnn`'s inputs -> (its results, the tape).
define("taped_rnn", _taped_rnn, attrs=_RNN.attrs, is_internal=True)

# (a tape of `length` arrays, an `rnn_gradient`'s inputs) -> that one's results. It reads `y`.
define(
    "taped_rnn_gradient",
    lambda *inputs, length, **attrs: _GRADIENT.shape(*inputs[length:], **attrs),
    attrs={**_GRADIENT.attrs, "length": bool},
    is_internal=True,
)

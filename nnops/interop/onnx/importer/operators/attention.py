"""Attention, and the rotation that gives it positions."""

import math

from nnops import backend as K
from nnops.errors import IncompatibleWeightsError, ShapeError
from nnops.graph import Tensor
from nnops.interop.onnx.importer.evaluation import Entry, is_known
from nnops.interop.onnx.importer.operators.common import one_of
from nnops.interop.onnx.importer.operators.padding import padded
from nnops.interop.onnx.importer.reading import Node
from nnops.interop.onnx.importer.table import operator
from nnops.interop.onnx.importer.tensors import dtype_of


def _split_heads(x: Tensor, heads: int | None) -> Tensor:
    """`[B, heads, T, size]`, from that or from `[B, T, heads * size]`."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads:
        raise ShapeError(f"expects rank 4, or rank 3 and a number of heads, got shape {x.shape}")
    batch, steps, width = K.shape(x)
    return K.swapaxes(K.reshape(x, [batch, steps, heads, width // heads]), 1, 2)


def _joined_heads(x: Tensor, rank: int) -> Tensor:
    return x if rank == 4 else K.flatten(K.swapaxes(x, 1, 2), 3)


@operator("Attention", widens=True)
def _attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    node: Node,
) -> list[Tensor]:
    q = _split_heads(queries, q_num_heads)
    k, v = (_split_heads(x, kv_num_heads) for x in (keys, values))
    offset: Entry = 0  # the position of the first query among the keys
    if past_keys is not None or past_values is not None:
        if past_keys is None or past_values is None or lengths is not None:
            raise IncompatibleWeightsError("it needs both past inputs, and then takes no lengths")
        offset = K.shape(past_keys)[2]
        k, v = K.concatenate([past_keys, k], 2), K.concatenate([past_values, v], 2)
    elif lengths is not None:
        offset = (lengths := lengths[:, None, None, None]) - K.shape(q)[2]
    presents, share = [k, v], K.shape(q)[1] // K.shape(k)[1]
    k, v = K.repeat(k, share, axis=1), K.repeat(v, share, axis=1)

    is_plain = lengths is None and not softcap and not node.has_output(3)
    is_plain &= left_window_size == right_window_size == -1 and softmax_precision == 1
    is_plain &= mask is None or (mask.dtype == bool and mask.sizes[-1] == k.sizes[2])
    # `K.attention` lines the last query up with the last key, and ONNX the first with `offset`.
    if is_plain and q.shape[3] and (not is_causal or q.sizes[2] == keys.sizes[-2]):
        mask = None if mask is None else mask[(None,) * (4 - mask.ndim)]
        y = K.attention(q, k, v, mask, bool(is_causal), scale=scale)
        return [_joined_heads(y, queries.ndim), *presents]

    factor = 1 / K.sqrt(K.cast(K.shape(q)[3], q.dtype)) if scale is None else scale
    raw = (q @ K.swapaxes(k, 2, 3)) * factor
    capped = K.tanh(raw / softcap) * softcap if softcap > 0 else raw
    positions = K.arange(K.shape(k)[2])
    ahead = positions - (K.arange(K.shape(q)[2])[:, None] + offset)
    is_visible = [positions < lengths] if lengths is not None else []
    if is_causal or right_window_size >= 0:
        is_visible.append(ahead <= (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        is_visible.append(-ahead <= left_window_size)
    bias = K.zeros([1], q.dtype) if mask is None else _as_bias(mask, k)
    for condition in is_visible:
        bias = K.where(condition, bias, -math.inf)
    scores = capped + bias
    wide = max(q.dtype, dtype_of(softmax_precision), key=lambda dtype: dtype.itemsize)
    is_blind = K.equal(K.max(bias, -1, keepdims=True), -math.inf)  # Such a query gives zeros.
    weights = K.cast(K.softmax(K.cast(K.where(is_blind, 0, scores), wide)), q.dtype)
    weights = K.where(is_blind, 0, weights)
    shown = [raw, capped, scores, weights][one_of(qk_matmul_output_mode, range(4), "its mode")]
    return [_joined_heads(weights @ v, queries.ndim), *presents, shown]


def _as_bias(mask: Tensor, keys: Tensor) -> Tensor:
    """What is added to the scores. A mask that is too short hides the last keys."""
    bias = K.where(mask, K.zeros([], keys.dtype), -math.inf) if mask.dtype == bool else mask
    missing = 0 if mask.sizes[-1] == keys.sizes[2] else K.shape(keys)[2] - K.shape(mask)[-1]
    if is_known(missing) and missing < 0:
        raise ShapeError(f"a mask of shape {mask.shape} is too long for keys of {keys.shape}")
    return padded(K.cast(bias, keys.dtype), [(0, 0)] * (mask.ndim - 1) + [(0, missing)], -math.inf)


@operator("RotaryEmbedding", widens=True)
def _rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _split_heads(x, num_heads)
    if positions is not None:
        cos, sin = K.take(cos, positions, axis=0), K.take(sin, positions, axis=0)
    cos, sin, width = cos[:, None], sin[:, None], rotary_embedding_dim or K.shape(heads)[3]
    if interleaved:
        real, imaginary = heads[..., 0:width:2], heads[..., 1:width:2]
    else:
        real, imaginary = heads[..., : width // 2], heads[..., width // 2 : width]
    turned = [cos * real - sin * imaginary, sin * real + cos * imaginary]
    parts = [K.flatten(K.stack(turned, -1), 4)] if interleaved else turned
    return _joined_heads(K.concatenate([*parts, heads[..., width:]], -1), x.ndim)

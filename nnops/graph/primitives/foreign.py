"""Calls of TensorFlow functions that no primitive stands for, and their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

from nnops.graph.build import apply, items
from nnops.graph.primitives.checks import (
    flag,
    naturals,
    only,
)
from nnops.graph.registry import Backward, Gradients, Signature, define
from nnops.graph.sizes import known
from nnops.graph.spec import Spec, broadcast_sizes
from nnops.graph.tensor import Tensor

# Shapes cannot show that a foreign function keeps rows apart: `tf.sort(x, axis=0)` keeps them
# all. So only the functions named here are trusted to.
_ELEMENTWISE = {
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cosh", "sinh", "tan", "erfc"),
    *("digamma", "lgamma", "log_sigmoid", "reciprocal", "rint", "round", "is_inf", "logical_xor"),
    *("divide_no_nan", "multiply_no_nan", "xdivy", "xlog1py", "xlogy"),
    "weighted_cross_entropy_with_logits_v2",
}
# These have the batch on the first axis of their first so many inputs.
_BATCH_FIRST = {
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "depthwise_conv2d", "separable_conv2d"), 1),
    **{f"{kind}_pool{rank}d": 1 for kind in ("max", "avg") for rank in (1, 2, 3)},
    **dict.fromkeys(("resize_images_v2", "top_k"), 1),
    "sparse_softmax_cross_entropy_with_logits": 2,
}


def _opaque(
    *inputs: Tensor, label: str, call: Any, infer: Callable[[list[Spec]], Sequence[Spec]], **_: Any
) -> list[Spec]:
    found = infer([tensor.spec for tensor in inputs])
    if label.rpartition(".")[2] in _ELEMENTWISE:
        carried = broadcast_sizes(*(x.sizes for x in inputs))
    else:
        carried = inputs[0].sizes[:1] if _batched_inputs(inputs, label, call) else ()

    def identified(spec: Spec) -> Spec:
        pairs = zip(spec.shape, carried, strict=False)
        head = [its if n is None and known(its) is None else n for n, its in pairs]
        return Spec([*head, *spec.shape[len(head) :]], spec.dtype)

    return list(map(identified, found))


def _batched_inputs(inputs: tuple[Tensor, ...], label: str, call: Any) -> int:
    name = label.rpartition(".")[2]
    # With one axis less, these two work along the first.
    too_flat = inputs[0].ndim < {"top_k": 2, "resize_images_v2": 4}.get(name, 1)
    if name == "pad":
        return int(call.leaves_first_axis_unpadded)
    return 0 if too_flat else _BATCH_FIRST.get(name, 0)


def _opaque_rows(
    node: Tensor, *inputs: Tensor, label: str, call: Any, **_: Any
) -> Signature | None:
    ranks = [len(spec.shape) for spec in node.parts or ()]
    if label.rpartition(".")[2] in _ELEMENTWISE:
        return Signature([range(-x.ndim, 0) for x in inputs], [range(-n, 0) for n in ranks])
    if not (count := _batched_inputs(inputs, label, call)):
        return None
    labels = [only(x.ndim, 0 if i < count else None) for i, x in enumerate(inputs)]
    return Signature(labels, [only(rank, 0) for rank in ranks])


def _foreign_gradient(back: Backward, *inputs: Tensor, label: str, **_: Any) -> Gradients:
    given = {i: dy for i, dy in enumerate(back.gradients) if dy is not None}
    # An `opaque_gradient` does not depend on the value of its `y`.
    first = int(back.y.inputs[0].primitive == "opaque_gradient")
    wanted = tuple(i for i in range(first, len(inputs)) if back.wanted[i])
    attrs = {"label": label, "given": tuple(given), "wanted": wanted}
    node = apply("opaque_gradient", back.y, *given.values(), *inputs, **attrs)
    found = dict(zip(wanted, items(node), strict=True))
    return [found.get(i) for i in range(len(inputs))]


# `call(*inputs)` on TensorFlow tensors. Other engines refuse it by `label`.
define(
    "opaque",
    _opaque,
    attrs={"label": bool, "call": callable, "infer": callable, "is_rerun": flag},
    defaults={"is_rerun": False},
    rows=_opaque_rows,
    gradient=_foreign_gradient,
)


def _opaque_gradient(
    y: Tensor, *rest: Tensor, label: str, given: Sequence[int], wanted: Sequence[int]
) -> list[Spec]:
    return [Spec(x.sizes, x.dtype) for x in (rest[len(given) + i] for i in wanted)]


# (y, the gradients of the `given` results of `y.inputs[0]`, that node's inputs) -> the gradients of
# the `wanted` ones, from TensorFlow. A foreign function may be random, so it is never run again.
define(
    "opaque_gradient",
    _opaque_gradient,
    attrs={"label": bool, "given": naturals, "wanted": naturals},
    gradient=_foreign_gradient,
    is_internal=True,
)

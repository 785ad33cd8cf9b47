"""The walk from results back to inputs that applies the primitives' gradient rules.

docs/arithmetic.md specifies its order, on which the bits of training depend.
"""

from collections.abc import Callable, Iterable, Sequence

from nnops.errors import NoGradientError
from nnops.graph.build import apply, apply_sized, items
from nnops.graph.compose import as_tensor, binary, size
from nnops.graph.registry import PRIMITIVES, Backward, Gradients, label
from nnops.graph.tensor import Tensor
from nnops.graph.traversal import post_order


def constant_gradient(back: Backward, *inputs: Tensor, **_: object) -> Gradients:
    """The rule of a primitive whose result counts as a constant."""
    return ()


def pull_back(
    seeds: Iterable[tuple[Tensor, Tensor | None]], targets: Sequence[Tensor], closed: bool = False
) -> list[Tensor | None]:
    """The targets' gradients, from those of some results. `None` stands for zeros.

    `closed` promises that no target is computed from another, so the walk can end at them.
    """
    given = [(y, shaped_like(dy, y)) for y, dy in seeds if dy is not None]
    active = set(targets)
    ends = set(targets if closed else ())
    order = post_order([y for y, _ in given], lambda node: () if node in ends else node.inputs)
    for node in order:
        if not active.isdisjoint(node.inputs) and _passes_gradients(node):
            active.add(node)

    totals: dict[tuple[Tensor, int], Tensor] = {}  # for each result of a node

    def contribute(node: Tensor, position: int, part: Tensor) -> None:
        key = node, position
        totals[key] = totals[key] + part if key in totals else part

    for y, dy in given:
        contribute(y, 0, dy)
    for node in reversed(order):
        found = [totals.get((node, i)) for i in range(len(node.parts or [node]))]
        wanted = [x in active for x in node.inputs]
        if node not in active or node in ends or not any(wanted) or not any(map(_is_given, found)):
            continue
        if node.primitive == "item":
            contribute(node.inputs[0], node.attrs["position"], totals[node, 0])
            continue
        parts = _apply_rule(node, Backward(items(node) or [node], found, wanted))
        for x, part, is_wanted in zip(node.inputs, parts, wanted, strict=False):
            if is_wanted and part is not None:
                contribute(x, 0, summed_to(part, x))
    return [totals.get((x, 0)) for x in targets]


def pull_through(
    function: Callable[..., Tensor | list[Tensor]],
    inputs: Sequence[Tensor],
    gradients: Gradients,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of the `wanted` inputs of `function`, from those of its results."""
    # Each is a node of its own, even if it is given twice or computed from another.
    own = {i: apply("identity", x) for i, x in enumerate(inputs) if wanted[i]}
    results = function(*(own.get(i, x) for i, x in enumerate(inputs)))
    seeds = zip(results if isinstance(results, list) else [results], gradients, strict=True)
    found = dict(zip(own, pull_back(seeds, list(own.values()), closed=True), strict=True))
    return [found.get(i) for i in range(len(inputs))]


def _is_given(gradient: Tensor | None) -> bool:
    return gradient is not None


def _passes_gradients(node: Tensor) -> bool:
    has_floats = node.parts is not None or node.dtype.kind == "f"
    return has_floats and PRIMITIVES[node.primitive].gradient is not constant_gradient


def _apply_rule(node: Tensor, back: Backward) -> Gradients:
    record = PRIMITIVES[node.primitive]
    if record.gradient:
        return record.gradient(back, *node.inputs, **node.attrs)
    if not (parts := record.decompose):
        raise NoGradientError(label(node))
    return pull_through(
        lambda *inputs: parts(*inputs, **node.attrs), node.inputs, back.gradients, back.wanted
    )


# What the rules share.


def sizes_of(x: Tensor) -> list[int | Tensor]:
    return [size(x, axis) for axis in range(x.ndim)]


def reshaped(x: Tensor, sizes: Sequence[int | Tensor]) -> Tensor:
    return apply_sized("reshape", x, sizes)


def shaped_like(x: Tensor, like: Tensor) -> Tensor:
    """`x` with the sizes of `like`, their identities included."""
    is_same = x.sizes == like.sizes and x.shape == like.shape
    return x if is_same else reshaped(x, sizes_of(like))


def or_zeros(gradient: Tensor | None, like: Tensor) -> Tensor:
    if gradient is not None:
        return gradient
    return apply_sized("broadcast_to", as_tensor(0, like.dtype), sizes_of(like))


def kept(condition: Tensor, x: Tensor) -> Tensor:
    """`x` where `condition` holds, and zero elsewhere."""
    return apply("where", condition, x, as_tensor(0, x.dtype))


def dropped(condition: Tensor, x: Tensor) -> Tensor:
    return apply("where", condition, as_tensor(0, x.dtype), x)


def blocked_sum(x: Tensor, axes: Iterable[int], keepdims: bool = False) -> Tensor:
    return apply("blocked_sum", x, axes=tuple(axes), keepdims=keepdims)


def summed_to(gradient: Tensor, x: Tensor) -> Tensor:
    """`gradient`, summed over the axes along which `x` was broadcast.

    An axis of unknown size may prove to be 1 or whole. It is split into the number of copies and
    its own size, so that the same sum serves both cases.
    """
    extra = gradient.ndim - x.ndim
    undecided = [
        i for i, n in enumerate(x.shape) if n is None and x.sizes[i] != gradient.sizes[extra + i]
    ]
    axes, split = list(range(extra)), sizes_of(gradient) if undecided else []
    shift = extra
    for i, n in enumerate(x.shape):
        if i in undecided or (n == 1 and gradient.shape[extra + i] != 1):
            axes.append(shift + i)
        if i in undecided:
            own = size(x, i)
            split[shift + i : shift + i + 1] = split[shift + i] // binary("maximum", own, 1), own
            shift += 1
    if undecided:
        gradient = reshaped(gradient, split)
    keepdims = not extra and not undecided
    return shaped_like(blocked_sum(gradient, axes, keepdims) if axes else gradient, x)

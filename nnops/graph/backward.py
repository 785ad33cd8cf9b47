"""The walk from results back to inputs that applies the primitives' gradient rules.

docs/arithmetic.md specifies its order, on which the bits of training depend.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from nnops.errors import NoGradientError
from nnops.graph.build import apply, items
from nnops.graph.compose import as_tensor, binary, reshaped, shaped_like, size, sizes_of, zeros
from nnops.graph.registry import PRIMITIVES, Backward, Gradients, label
from nnops.graph.tensor import Tensor
from nnops.graph.traversal import topological_order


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
    order = topological_order([y for y, _ in given], ends)
    for node in order:
        if not active.isdisjoint(node.inputs) and _passes_gradients(node):
            active.add(node)

    parts: dict[tuple[Tensor, int], list[Tensor]] = defaultdict(list)  # for each result of a node
    totals: dict[Tensor, Tensor | None] = {}
    for y, dy in given:
        parts[y, 0].append(dy)
    for node in reversed(order):
        found = [_total(parts.pop((node, i), [])) for i in range(len(node.parts or [node]))]
        totals[node], wanted = found[0], [x in active for x in node.inputs]
        if node in ends or all(dy is None for dy in found) or not any(wanted):
            continue
        back = Backward(items(node) or [node], found, wanted)
        if node.primitive == "item":
            parts[node.inputs[0], node.attrs["position"]].append(back.dy)
            continue
        for x, part, is_wanted in zip(node.inputs, _apply_rule(node, back), wanted, strict=False):
            if is_wanted and part is not None:
                parts[x, 0].append(summed_to(part, x))
    return [totals.get(x) for x in targets]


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


def _total(parts: list[Tensor]) -> Tensor | None:
    slices = [part for part in parts if part.primitive == "index_gradient"]
    if (joined := _joined(slices)) is not None:
        parts = [joined, *(part for part in parts if part.primitive != "index_gradient")]
    return functools.reduce(operator.add, parts) if parts else None


def _joined(slices: Sequence[Tensor]) -> Tensor | None:
    """The sum of gradients of slices as one concatenation, if the slices are those of a split."""
    pieces: list[tuple[int, Sequence[int], Tensor]] = []
    for part in slices if len(slices) > 1 else ():
        cuts = [(i, e) for i, e in enumerate(part.attrs["entries"]) if e != (None, None, None)]
        if len(cuts) != 1 or cuts[0][1] is None or part.shape[cuts[0][0]] is None:
            return None
        (axis, entry), dy = cuts[0], part.inputs[0]
        positions = range(part.shape[axis])
        if isinstance(entry, int):
            pieces.append((axis, [positions[entry]], dy[(*[slice(None)] * axis, None)]))
        else:
            pieces.append((axis, positions[slice(*entry)], dy))
    if len({axis for axis, _, _ in pieces}) != 1:
        return None
    pieces.sort(key=lambda piece: list(piece[1][:1]))
    covered = 0
    for _, span, _ in pieces:
        if span and (span[0], span[-1]) != (covered, covered + len(span) - 1):
            return None
        covered += len(span)
    whole = apply("concatenate", *(dy for _, _, dy in pieces), axis=axis)
    return shaped_like(whole, slices[0]) if covered == len(positions) else None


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


def or_zeros(gradient: Tensor | None, like: Tensor) -> Tensor:
    if gradient is not None:
        return gradient
    return zeros(sizes_of(like), like.dtype)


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

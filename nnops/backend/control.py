"""Loops and branches, each of which takes Python functions that build its body."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from nnops.backend import shapes
from nnops.errors import ArgumentError, DTypeError, ShapeError
from nnops.graph import Tensor, apply, as_tensor, items
from nnops.graph.backward import kept
from nnops.graph.build import recording
from nnops.graph.compose import cast, reshaped, size
from nnops.graph.spec import BOOL, INT64, compatible
from nnops.graph.traversal import post_order

__all__ = ["scan", "while_loop", "cond", "debug_print"]

Nest = Any  # a tensor, or nested lists, tuples and dicts of tensors


def scan(
    fn: Callable[[Nest, Nest], tuple[Nest, Nest]],
    init: Nest,
    xs: Nest,
    *,
    lengths: Any = None,
    step_mask: Any = None,
    reverse: bool = False,
) -> tuple[Nest, Nest]:
    """Run `carry, y = fn(carry, x)` for each step along axis 1 of `xs`.

    At a masked step `fn` sees zeros, the row keeps its carry, and its `y` is zero. So NaN in the
    padding reaches no value and no gradient, provided that `fn` has a finite gradient at zero. With
    a mask, every carry and `y` needs the batch on its first axis.

    Args:
        fn: Called once, on symbolic tensors. `x` is one step, `[B, ...]`.
        init: The first carry.
        xs: The sequences, `[B, T, ...]`.
        lengths: Integers `[B]`. The steps past a row's length are masked.
        step_mask: Booleans `[B, T]`, false at masked steps.
        reverse: Go from the last step to the first.

    Returns:
        The last carry, and the `y`s stacked as `[B, T, ...]` in the order of `xs`, even with
            `reverse`.
    """
    first, sequences = _flattened(init, "carry"), _flattened(xs, "xs")
    _check_sequences(sequences)
    whole = list(sequences.values())
    if (mask := real_steps(whole[0], lengths, step_mask)) is not None:
        whole = [*(kept(_along(mask, x, "xs"), x) for x in whole), mask]
    carries = [apply("loop_carry", x) for x in first.values()]
    steps = [apply("loop_step", shapes.swapaxes(x, 0, 1)) for x in whole]
    with recording() as made:
        found = fn(_rebuilt(init, carries), _rebuilt(xs, steps))
        if not isinstance(found, tuple | list) or len(found) != 2:
            raise ArgumentError(f"scan: fn must return (carry, y), got {_outline(found)}")
        new, ys = _new_carries("scan", init, first, found[0]), _flattened(found[1], "y")
        if mask is not None:
            new = [
                apply("where", _along(steps[-1], old, place), x, old)
                for place, x, old in zip(first, new, carries, strict=True)
            ]
            ys = {place: kept(_along(steps[-1], y, place), y) for place, y in ys.items()}
    counts = {"carries": len(carries), "sequences": len(steps), "results": len(ys)}
    inner = [*carries, *steps]
    results = _ended("loop", inner, [*new, *ys.values()], made, reverse=bool(reverse), **counts)
    stacked = [y if y.ndim < 2 else shapes.swapaxes(y, 0, 1) for y in results[len(carries) :]]
    return _rebuilt(init, results), _rebuilt(found[1], stacked)


def while_loop(
    cond: Callable[[Nest], Any], body: Callable[[Nest], Nest], init: Nest, max_steps: Any
) -> Nest:
    """Run `carry = body(carry)` while `cond(carry)` holds, and return the last carry.

    To collect results, start with a full-size tensor in the carry and fill it with `K.where`.

    Args:
        cond: Gives one boolean.
        init: The first carry.
        max_steps: The most steps to take: an integer, or an integer scalar tensor.
    """
    bound = None if max_steps is None else as_tensor(max_steps)
    if bound is None or bound.ndim or bound.dtype.kind not in "iu":
        raise ArgumentError(f"while_loop: max_steps must be one integer, got {max_steps!r}")
    if not isinstance(max_steps, Tensor) and max_steps < 0:
        raise ArgumentError(f"while_loop: max_steps cannot be negative, got {max_steps}")

    def goes_on(values: Iterable[Tensor]) -> Tensor:
        return _condition("while_loop: cond must give", cond(_rebuilt(init, values)))

    first = _flattened(init, "carry")
    carries = [apply("loop_carry", x) for x in (goes_on(first.values()), *first.values())]
    with recording() as made:
        new = _new_carries("while_loop", init, first, body(_rebuilt(init, carries[1:])))
        new = [goes_on(new), *new]
    results = _ended("while_loop", [bound, *carries], new, made, carries=len(carries))
    return _rebuilt(init, results[1:])


def cond(predicate: Any, if_true: Callable[[], Nest], if_false: Callable[[], Nest]) -> Nest:
    """`if_true()` where the one boolean `predicate` holds, and else `if_false()`.

    Both functions are called to build the graph, and must give tensors in the same structure, with
    the same ranks and dtypes. Only the chosen side runs, so the other may be one that would fail.
    """
    condition = _condition("cond: the predicate must be", predicate)
    if not callable(if_true) or not callable(if_false):
        raise ArgumentError(
            "cond: each side must be a function with no arguments; K.where chooses between tensors"
        )
    with recording() as made:
        form, other = if_true(), if_false()
        taken, skipped = _flattened(form, "result"), _flattened(other, "result")
    if taken.keys() != skipped.keys() or not taken:
        raise ArgumentError(
            f"cond: both sides must give tensors in one structure, got {_outline(form)} and "
            f"{_outline(other)}"
        )
    for place, a in taken.items():
        if (a.ndim, a.dtype) != ((b := skipped[place]).ndim, b.dtype):
            raise (ShapeError if a.dtype == b.dtype else DTypeError)(
                f"cond: {place} needs one rank and dtype, got {_outline(a)} and {_outline(b)}"
            )
    sides = [*taken.values(), *map(skipped.__getitem__, taken)]
    return _rebuilt(form, _ended("branch", [condition], sides, made, results=len(taken)))


def debug_print(x: Any, label: str = "") -> Tensor:
    """`x`, printed to standard output after `label` whenever it is computed.

    Use the result, or it does not run. An exported ONNX model does not print.
    """
    return apply("debug_print", as_tensor(x), text=str(label))


def real_steps(x: Tensor, lengths: Any, step_mask: Any) -> Tensor | None:
    """Which steps of `x` both `lengths` and `step_mask` keep, as `[B, T]` booleans."""
    rows, steps, mask = size(x, 0), size(x, 1), None
    if step_mask is not None:
        mask = as_tensor(step_mask)
        if not compatible(mask.shape, x.shape[:2]):
            raise ShapeError(f"expects a step_mask of shape {x.shape[:2]}, got {mask.shape}")
        if mask.sizes != x.sizes[:2]:
            mask = shapes.with_sizes(mask, {0: rows, 1: steps})
        mask = cast(mask, BOOL)
    if lengths is None:
        return mask
    ends = apply("checked_lengths", as_tensor(lengths), x)
    within = apply("arange", as_tensor(steps, INT64)) < ends[:, None]
    return within if mask is None else mask & within


def _along(mask: Tensor, x: Tensor, place: str) -> Tensor:
    """`mask`, shaped to choose among the rows of `x`."""
    if not compatible(mask.shape, x.shape[: mask.ndim]):
        raise ShapeError(
            f"scan: with lengths or a step_mask, {place} needs the batch on its first axis, as in "
            f"{mask.shape}; got shape {x.shape}"
        )
    if mask.sizes != x.sizes[: mask.ndim]:
        mask = reshaped(mask, [size(x, axis) for axis in range(mask.ndim)])
    return mask[(..., *[None] * (x.ndim - mask.ndim))]


def _ended(
    primitive: str,
    head: Sequence[Tensor],
    outputs: Sequence[Tensor],
    made: Container[Tensor],
    **attrs: Any,
) -> list[Tensor]:
    """The results of a region whose body is the nodes `made` on the way to `outputs`."""

    def is_inside(node: Tensor) -> bool:
        # `==` and `!=` give a stand-in for the node that they make, which is not recorded.
        return node in made or node.primitive in ("equal", "not")

    def needs(node: Tensor) -> Sequence[Tensor]:
        # What an op holds is no business of its caller's, so a call counts as one node.
        return (node.origin or node).inputs if is_inside(node) else ()

    listed = set(head)
    read = [x for x in post_order(outputs, needs) if x.inputs and not is_inside(x)]
    outside = [x for x in read if x not in listed]
    return items(apply(primitive, *head, *outputs, *outside, **attrs))


def _condition(what: str, value: Any) -> Tensor:
    condition = as_tensor(value)
    if condition.dtype != BOOL or any(n != 1 for n in condition.shape):
        raise (ShapeError if condition.dtype == BOOL else DTypeError)(
            f"{what} one boolean, got {_outline(condition)}; reduce with K.any or K.all"
        )
    return reshaped(condition, []) if condition.ndim else condition


def _check_sequences(sequences: Mapping[str, Tensor]) -> None:
    if not sequences:
        raise ArgumentError("scan: xs holds no tensor; to loop with no input, use K.while_loop")
    for place, x in sequences.items():
        if x.ndim < 2:
            raise ShapeError(f"scan: expects {place} of shape [batch, time, ...], got {x.shape}")
    if len({x.shape[1] for x in sequences.values()} - {None}) > 1:
        found = ", ".join(f"{x.shape[1]} in {place}" for place, x in sequences.items())
        raise ShapeError(f"scan: expects one number of steps along axis 1, got {found}")


def _new_carries(loop: str, init: Nest, first: Mapping[str, Tensor], value: Nest) -> list[Tensor]:
    new = _flattened(value, "carry")
    if new.keys() != first.keys():
        raise ArgumentError(
            f"{loop}: the carry must keep its structure, but starts as {_outline(init)} and "
            f"becomes {_outline(value)}"
        )
    for place, old in first.items():
        if old.dtype != new[place].dtype or not compatible(old.shape, new[place].shape):
            raise (ShapeError if old.dtype == new[place].dtype else DTypeError)(
                f"{loop}: {place} must keep its shape and dtype, but starts as {_outline(old)} and "
                f"becomes {_outline(new[place])}; start it as what a step gives"
            )
    return [new[place] for place in first]


def _flattened(nest: Nest, place: str) -> dict[str, Tensor]:
    """The tensors in `nest`, by what a message calls them. `None` holds nothing."""
    if not isinstance(nest, dict | list | tuple):
        return {} if nest is None else {place: as_tensor(nest)}
    parts = nest.items() if isinstance(nest, dict) else enumerate(nest)
    return {k: x for key, part in parts for k, x in _flattened(part, f"{place}[{key!r}]").items()}


def _rebuilt(nest: Nest, values: Iterable[Any]) -> Nest:
    """`nest` with each tensor replaced by the next of `values`."""
    remaining = iter(values)
    if isinstance(nest, dict):
        return {key: _rebuilt(part, remaining) for key, part in nest.items()}
    if isinstance(nest, list | tuple):
        return getattr(nest, "_make", type(nest))([_rebuilt(part, remaining) for part in nest])
    return None if nest is None else next(remaining)


def _outline(nest: Nest) -> str:
    specs = (f"{x.dtype}{list(x.shape)}" for x in _flattened(nest, "").values())
    return str(_rebuilt(nest, specs)).replace("'", "")

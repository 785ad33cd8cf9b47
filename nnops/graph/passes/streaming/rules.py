"""How each primitive is computed for a chunk.

Most need no rule here: where a primitive's `rows` signature lets it be cut along an axis, it can
be cut along time too.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from nnops.graph import geometry
from nnops.graph.build import apply, apply_sized, as_size, is_plain_size, items, make_constant
from nnops.graph.compose import as_tensor, cast, size
from nnops.graph.passes.streaming.flows import Flow, NotCausal, joined, resized, steps_of
from nnops.graph.passes.streaming.rewriter import Length, Rewriter, Summary, Value
from nnops.graph.primitives.indexing import is_whole
from nnops.graph.primitives.loops import split_inputs
from nnops.graph.program import reapplied, with_inputs
from nnops.graph.registry import PRIMITIVES, size_inputs
from nnops.graph.sizes import Dim, Size, roots
from nnops.graph.spec import INT64
from nnops.graph.tensor import Tensor

Result = Value | list[Value]

_LOOKS_AHEAD = "looks ahead in time"
_NEEDS_THE_END = "needs to know where the sequence ends"


def rewrite_node(r: Rewriter, node: Tensor) -> Result:
    found = [r.values.get(x, x) for x in node.inputs if x.parts is None]
    if node.primitive == "item":
        return _item(r, node)
    if node.primitive == "carry":  # The stream starts afresh, and leaves an op's own state alone.
        return r.values.get(node.inputs[1], node.inputs[1])
    if node.primitive == "size" and r.is_flow(node.inputs[0]):
        flow = r.waiting(node.inputs[0])
        return Length() if flow.axis == node.attrs["axis"] else reapplied(node, [flow.chunk])
    if any(isinstance(x, Length) for x in found) and is_plain_size(node):
        sizes = list(np.asarray(node.symbolic).flat)
        is_plain = not node.ndim and not r.is_length(sizes[0])
        return as_tensor(r.scalar(sizes[0]), node.dtype) if is_plain else Length()
    takes_length = any(isinstance(r.values.get(x), Length) for x in size_inputs(node))
    if takes_length or any(isinstance(x, Flow) for x in found):
        result = _RULES[node.primitive](r, node) if node.primitive in _RULES else None
        return _step_by_step(r, node) if result is None else result
    y = with_inputs(node, list(map(r.tensor, node.inputs)))
    if node.primitive == "size" or not any(isinstance(x, Summary) for x in found):
        return y
    return list(map(Summary, items(y))) if y.parts else Summary(y)


def _item(r: Rewriter, node: Tensor) -> Value:
    results = r.values[node.inputs[0]]
    if isinstance(results, list):
        return results[node.attrs["position"]]
    return reapplied(node, [r.tensor(node.inputs[0])])


def _operands(r: Rewriter, node: Tensor, flows: dict[Tensor, Flow]) -> list[Tensor]:
    return [flows[x].chunk if x in flows else r.constant(x) for x in node.inputs]


def _step_by_step(r: Rewriter, node: Tensor) -> Result:
    """A node whose steps do not depend on each other."""
    rule = PRIMITIVES[node.primitive].rows
    signature = rule(node, *node.inputs, **node.attrs) if rule else None
    if signature is None:
        raise NotCausal(f"uses {node.attrs.get('label', node.primitive)}, which has no stream")
    operands = list(zip(node.inputs, map(list, signature.inputs), strict=True))
    labels = {own[r.waiting(x).axis] for x, own in operands if r.is_flow(x)}
    label = labels.pop()
    if labels or label is None or any(label not in own for own in signature.results):
        raise NotCausal(_LOOKS_AHEAD)
    flows = r.in_step([x for x in node.inputs if r.is_flow(x)])
    inputs = _operands(r, node, flows)
    for x, own in operands:
        if label in own and x not in flows and (steps := x.shape[own.index(label)]) != 1:
            raise NotCausal(f"is made for sequences of {steps or 'a given number of'} steps")
    y, like = reapplied(node, inputs), next(iter(flows.values()))
    results: list[Value] = [
        like._replace(chunk=chunk, axis=list(own).index(label))
        for chunk, own in zip(items(y) or [y], signature.results, strict=True)
    ]
    return results if node.parts else results[0]


# Shapes.


def _time_axis(r: Rewriter, node: Tensor) -> int:
    axes = [axis for axis, n in enumerate(node.sizes) if r.is_length(n)]
    if len(axes) != 1:
        raise NotCausal(_LOOKS_AHEAD if axes else "is made for sequences of one length")
    return axes[0]


def _sized(r: Rewriter, node: Tensor, source: Tensor, like: Flow) -> Flow:
    """`node`'s primitive on `source`, to the shape that the chunk has with time as in `like`."""
    steps = like.clock.count * r.scalar(like.outer * like.inner)
    sizes = [steps if axis == like.axis else r.scalar(n) for axis, n in enumerate(node.sizes)]
    return like._replace(chunk=apply_sized(node.primitive, source, sizes))


def _broadcast_to(r: Rewriter, node: Tensor) -> Flow:
    x, axis = node.inputs[0], _time_axis(r, node)
    like = r.flow(x) if r.is_flow(x) else r.of_length(node.sizes[axis])
    source = like.chunk if r.is_flow(x) else r.constant(x)
    if r.is_flow(x) and like.axis + node.ndim - x.ndim != axis:
        raise NotCausal(_LOOKS_AHEAD)
    return _sized(r, node, source, like._replace(axis=axis))


def _ratio(a: Dim, b: Dim) -> Dim | None:
    """`a / b` if that is whole, as an int where it is a constant."""
    if not b or (ratio := a // b) * b != a:
        return None
    return ratio.terms.get((), 0) if isinstance(ratio, Size) and not roots([ratio]) else ratio


def _reshape(r: Rewriter, node: Tensor) -> Flow:
    x, axis = node.inputs[0], _time_axis(r, node)
    if not r.is_flow(x):
        raise NotCausal("is made for sequences of one length")
    flow = r.flow(x)
    outer = _ratio(flow.outer * math.prod(x.sizes[: flow.axis]), math.prod(node.sizes[:axis]))
    old, new = flow.inner * math.prod(x.sizes[flow.axis + 1 :]), math.prod(node.sizes[axis + 1 :])
    inner, group = _ratio(old, new), _ratio(new, old)
    if outer == 1 and isinstance(inner, int):
        clock = flow.clock.derived(flow.clock.count * inner, factor=Fraction(inner))
        return _sized(r, node, flow.chunk, Flow(flow.chunk, axis, clock))
    if outer is not None and inner is not None:
        return _sized(r, node, flow.chunk, Flow(flow.chunk, axis, flow.clock, outer, inner))
    if outer != 1 or not isinstance(group, int):
        raise NotCausal(_LOOKS_AHEAD)

    def stacked(steps: Tensor) -> Tensor:
        count = size(steps, flow.axis) // group
        sizes = [count if i == axis else r.scalar(n) for i, n in enumerate(node.sizes)]
        return apply_sized("reshape", steps_of(steps, flow.axis, 0, count * group), sizes)

    return r.windows(x, group, group, stacked, axis)


def _arange(r: Rewriter, node: Tensor) -> Flow:
    """Positions go on from chunk to chunk."""
    like = r.of_length(as_size(node.inputs[0]))
    if like.is_merged:
        raise NotCausal("picks steps by their place in the whole batch")
    count = as_tensor(like.clock.count, INT64)
    state = r.remember("position", make_constant(np.zeros(1, INT64)))
    state.new = state.old + count
    return Flow(apply("arange", count) + state.old, 0, like.clock)


def _rearranged(r: Rewriter, node: Tensor, axis: int) -> Flow:
    flow = r.waiting(node.inputs[0])
    lead = None if flow.lead is None else reapplied(node, [flow.lead])
    return flow._replace(chunk=reapplied(node, [flow.chunk]), axis=axis, lead=lead)


def _transpose(r: Rewriter, node: Tensor) -> Flow:
    return _rearranged(r, node, node.attrs["axes"].index(r.waiting(node.inputs[0]).axis))


def _index(r: Rewriter, node: Tensor) -> Value:
    (x,), entries = node.inputs, node.attrs["entries"]
    at = [i for i, entry in enumerate(entries) if entry is not None][r.waiting(x).axis]
    entry, axis = entries[at], sum(not isinstance(entry, int) for entry in entries[:at])
    if is_whole(entry):
        return _rearranged(r, node, axis)
    if entry in (-1, (-1, None, None), (-1, None, 1)):
        flow = r.unmerged(x)
        return Summary(reapplied(node, [r.after("last", flow, flow.zeros(1))[1].new]))
    if isinstance(entry, int):
        raise NotCausal("picks one step of the sequence, other than the last")
    start, stop, stride = entry[0] or 0, entry[1], entry[2] or 1
    if start < 0 or stride < 0 or (stop is not None and stop >= 0):
        raise NotCausal(_LOOKS_AHEAD if stride < 0 else "keeps a fixed number of steps")
    return r.windows(x, start - (stop or 0) + 1, stride, lambda y: reapplied(node, [y]), axis)


def _pad(r: Rewriter, node: Tensor) -> Flow | None:
    (x,), widths = node.inputs, list(node.attrs["widths"])
    before, after = widths[r.waiting(x).axis]
    if after:
        raise NotCausal(f"pads the end, so it {_NEEDS_THE_END}; pad in front")
    if not before:
        return None
    flow = r.unmerged(x)
    widths[flow.axis] = (0, 0)
    if any(map(any, widths)):
        flow = flow._replace(chunk=apply("pad", flow.chunk, widths=tuple(widths)))
    return flow._replace(lead=flow.zeros(before))


def _concatenate(r: Rewriter, node: Tensor) -> Flow | None:
    *before, last = node.inputs
    if all(r.waiting(x).axis != node.attrs["axis"] for x in node.inputs if r.is_flow(x)):
        return None
    if any(map(r.is_flow, before)):
        raise NotCausal(f"adds steps after the sequence, so it {_NEEDS_THE_END}")
    flow = r.unmerged(last)
    if not before:
        return flow
    lead = joined(list(map(r.constant, before)), flow.axis)
    if lead.shape[flow.axis] is None:
        raise NotCausal("puts an unknown number of steps in front of the sequence")
    sizes = resized(flow.chunk, flow.axis, size(lead, flow.axis))
    return flow._replace(lead=apply_sized("reshape", lead, sizes))


# Windows.


def _window(r: Rewriter, node: Tensor) -> Flow | None:
    (x, *rest), attrs = node.inputs, node.attrs
    if not r.is_flow(x) or (axis := r.waiting(x).axis) not in (1, 2):
        return None
    kernel = list(map(r.constant, rest))
    spans = geometry.spans(kernel[0].shape, attrs["dilation"]) if kernel else attrs["window"]
    span, stride = spans[axis - 1], attrs["strides"][axis - 1]

    def compute(steps: Tensor) -> Tensor:
        return reapplied(node, [steps, *kernel])

    if node.primitive == "conv_transpose":
        # "same" cuts what overhangs from both ends, and "valid" keeps it as a tail.
        if span - stride > (attrs["padding"] == "same") or attrs["size"][axis - 1]:
            raise NotCausal(f"spreads a step beyond its stride, so it {_NEEDS_THE_END}")
        flow = r.unmerged(x)
        steps, _ = r.after("window", flow, flow.zeros(1))
        clock = flow.clock.derived(flow.clock.count * stride, factor=Fraction(stride))
        return Flow(steps_of(compute(steps), axis, stride, clock.count), axis, clock)
    if attrs["padding"] == "same" and span > 1:
        raise NotCausal(f'{_LOOKS_AHEAD} with pad="same"; use "causal" or "valid"')
    return r.windows(x, span, stride, compute, axis)


# Recurrences.


def _recurrence(
    r: Rewriter,
    node: Tensor,
    flows: dict[Tensor, Flow],
    carries: Sequence[int],
    finals: Sequence[int],
) -> list[Value]:
    """The inputs at `carries` go on from the results at `finals`. Other results have the steps."""
    flows = {x: flow.filled() for x, flow in flows.items()}
    inputs, like, states = _operands(r, node, flows), next(iter(flows.values())), []
    for carry in carries:
        if node.inputs[carry] in flows:
            raise NotCausal(_LOOKS_AHEAD)
        first = inputs[carry]
        states.append(state := r.remember("recurrent", first if first.ndim else first[None]))
        inputs[carry] = state.old if first.ndim else state.old[0]
    results, has_steps = items(reapplied(node, inputs)), as_tensor(like.clock.count, INT64) > 0
    for carry, final, state in zip(carries, finals, states, strict=True):
        results[final] = apply("where", has_steps, results[final], inputs[carry])
        state.new = results[final] if results[final].ndim else results[final][None]
    return [Summary(y) if i in finals else like.result(y, like.axis) for i, y in enumerate(results)]


def _along(r: Rewriter, nodes: Sequence[Tensor], axis: int) -> dict[Tensor, Flow] | None:
    """The flows of `nodes` if they have time on `axis`, or `None` if none of them has."""
    has_time = [r.is_flow(x) and r.waiting(x).axis == axis for x in nodes]
    if not any(has_time):
        return None
    if not all(has_time):
        raise NotCausal("is made for sequences of one length")
    for x in nodes:
        r.unmerged(x)
    return r.in_step(nodes)


def _rnn(r: Rewriter, node: Tensor) -> Result | None:
    x, _, *rest = node.inputs
    states = [i for i, state in enumerate(rest, 2) if state.ndim == 3]
    if not (flows := _along(r, [x, *(mask for mask in rest if mask.ndim == 2)], 1)):
        return None
    if node.attrs["bidirectional"]:
        raise NotCausal(f"is bidirectional, so it {_LOOKS_AHEAD}")
    if rest[-1].ndim == 1:
        raise NotCausal(f"takes lengths, so it {_NEEDS_THE_END}")
    return _recurrence(r, node, flows, states, [i - 1 for i in states])


def _scan(r: Rewriter, node: Tensor) -> Result | None:
    carries, sequences, _ = split_inputs(
        node.inputs, node.attrs["carries"], node.attrs["sequences"]
    )
    if not (flows := _along(r, sequences, 0)):
        return None
    if node.attrs["reverse"]:
        raise NotCausal(f"runs backwards, so it {_LOOKS_AHEAD}")
    return _recurrence(r, node, flows, range(len(carries)), range(len(carries)))


def _cumsum(r: Rewriter, node: Tensor) -> Flow | None:
    axis = node.attrs["axis"]
    if node.attrs["reverse"] or not (flows := _along(r, node.inputs, axis)):
        return None
    (flow,) = flows.values()
    if node.dtype.kind == "f":  # The running total has more digits than the results.
        flow = flow._replace(chunk=cast(flow.chunk, "float64"))
    steps, state = r.after("total", flow, -flow.zeros(1))  # Adding -0 keeps even a zero's sign.
    totals = reapplied(node, [steps])
    state.new = steps_of(totals, axis, flow.clock.count, 1)
    return flow._replace(chunk=cast(steps_of(totals, axis, 1, flow.clock.count), node.dtype))


def _attention(r: Rewriter, node: Tensor) -> Flow | None:
    """The keys and values so far are kept, and the mask of those."""
    q, k, v, *masks = node.inputs
    axis = node.ndim - 2
    if not _along(r, [k, v], axis):
        return None
    if not node.attrs["causal"] or not _along(r, [q], axis):
        raise NotCausal(f"attends to later steps, so it {_LOOKS_AHEAD}; make it causal")
    flows = r.in_step([x for x in node.inputs if r.is_flow(x)])
    inputs = _operands(r, node, flows)
    cached = {1: "keys", 2: "values"}
    for position, mask in enumerate(masks, 3):
        along = flows[mask].axis - mask.ndim if mask in flows else None
        if along not in (None, -1, -2) or any(
            n != 1 for i, n in zip((-1, -2), mask.shape[::-1], strict=False) if i != along
        ):
            raise NotCausal("has a mask that is made for sequences of one length")
        cached |= {position: "mask"} if along == -1 else {}
    for position, kind in cached.items():
        flow = flows[node.inputs[position]]
        state = r.remember(kind, flow.zeros(0), flow.axis)
        state.new = inputs[position] = joined([state.old, flow.chunk], flow.axis)
    return flows[q]._replace(chunk=reapplied(node, inputs))


# A rule gives `None` where time is an axis like the batch's.
_RULES: dict[str, Callable[[Rewriter, Tensor], Any]] = {
    "arange": _arange,
    "attention": _attention,
    "broadcast_to": _broadcast_to,
    "concatenate": _concatenate,
    "conv": _window,
    "conv_transpose": _window,
    "cumsum": _cumsum,
    "grouped_conv": _window,
    "index": _index,
    "masked_rnn": _rnn,
    "pad": _pad,
    "pool": _window,
    "reshape": _reshape,
    "rnn": _rnn,
    "scan": _scan,
    "transpose": _transpose,
}

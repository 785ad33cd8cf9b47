"""Row analysis: where a batch's rows lie in each tensor, and where they first depend on each other.

The batch size gets an identity, so any axis whose size is a multiple of it is recognised. Each
primitive's `rows` rule says along which axes its node can be cut.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nnops.graph.build import apply, as_size, constant_value, is_plain_size, make_placeholder
from nnops.graph.compose import cast, size
from nnops.graph.passes.decomposition import decompose
from nnops.graph.primitives.bodies import inlined
from nnops.graph.program import Program, bodies_of
from nnops.graph.registry import PRIMITIVES, Signature, size_inputs
from nnops.graph.sizes import Dim, Size, counts_rows, roots
from nnops.graph.spec import INT64, Spec
from nnops.graph.tensor import Tensor
from nnops.graph.traversal import topological_order

Axes = Sequence[int | None]

_REARRANGING = ("index", "reshape", "transpose", "broadcast_to", "cast", "identity")


class Cut(NamedTuple):
    """How a node is computed for some of the rows."""

    inputs: Axes  # where each input is cut; `None` if all of it is needed
    results: Axes  # where each result has the rows; `None` if it is a sum over them


class Body(NamedTuple):
    """The inside of a loop or a branch, written on the very tensors that it captures."""

    operands: Sequence[Tensor]  # the inputs that are no captures
    fed: Sequence[Tensor]  # what stands for each carry, and for one step of each sequence
    nodes: Sequence[Tensor]
    sides: Sequence[Sequence[Tensor]]  # the outputs of the loop's step, or of each branch


class Rows:
    """The analysis of a program whose inputs have their rows on `axes`.

    `program` is the copy that all the answers refer to. `axis` has the tensors that hold rows, and
    `cuts` the nodes that can be computed row by row. `mixers` has each tensor that depends on other
    rows, on their number or on their order, with the node where that began. `own_rows` has each
    `take` from a flattened batch whose indices add in their row's offset, with those indices.
    `bodies` has the inside of each loop or branch among the `cuts`, whose nodes are in all of the
    above. A result of one that has no rows is not a sum over them, unless its body makes it so.
    """

    def __init__(self, program: Program, axes: Axes) -> None:
        self.batch = Size.unknown(is_batch=True)
        given = {x: self._marked(x, axis) for x, axis in zip(program.inputs, axes, strict=True)}
        # A primitive with no rule of its own treats rows as its decomposition does.
        marked = program.rewritten(given=given)
        self.program = decompose(marked, lambda node: PRIMITIVES[node.primitive].rows is not None)
        self.input_axes = list(axes)
        self.axis = {x: a for x, a in zip(given.values(), axes, strict=True) if a is not None}
        self.cuts: dict[Tensor, Cut] = {}
        # A variable that a call changes has a value that depends on the calls before.
        self.mixers: dict[Tensor, Tensor] = {variable: variable for variable, _ in program.updates}
        self.own_rows: dict[Tensor, Tensor] = {}
        self._offsets: dict[Tensor, Dim] = {}  # integers that grow by this much with each row
        self._lookups: dict[Tensor, Tensor] = {}  # for some of those, a mixer that they add in
        self.bodies: dict[Tensor, Body] = {}
        self.nodes: set[Tensor] = set()  # the program's, and those of the bodies
        self._inner: set[Tensor] = set()
        self._visit(self.program.nodes)

    @property
    def obstacle(self) -> Tensor | None:
        """Why the outputs cannot be computed in batches: a mixer, or an output with no rows."""
        outputs = self.program.outputs
        mixers = (self.mixers[y] for y in outputs if y in self.mixers)
        rowless = (y for y in outputs if y not in self.axis or y.sizes[self.axis[y]] != self.batch)
        return next(mixers, next(rowless, None))

    def strays(self) -> list[Tensor]:
        """For each of `own_rows`, how many of its indices point to another row after all."""
        counts = []
        for take, indices in self.own_rows.items():
            if take in self._inner:  # which cannot be checked, so its loop counts as a mixer
                continue
            rows = size(next(iter(self.axis)), self.axis[next(iter(self.axis))])
            axis, length = self.axis[indices], size(take.inputs[0], take.attrs["axis"])
            positions = size(indices, axis)
            owner = apply("arange", positions) * rows // positions
            owner = owner[(slice(None), *[None] * (indices.ndim - 1 - axis))]
            strayed = cast(indices * rows // length != owner, INT64)
            counts.append(apply("sum", strayed, axes=tuple(range(indices.ndim)), keepdims=False))
        return counts

    def entries_per_row(self, y: Tensor) -> int:
        """For an output of one of `bodies`, whose axis of rows is a fixed multiple of the batch."""
        return (y.sizes[self.axis[y]] // self.batch).terms.get((), 0)

    def _marked(self, x: Tensor, axis: int | None) -> Tensor:
        sizes = [self.batch if i == axis else n for i, n in enumerate(x.sizes)]
        return make_placeholder(Spec(sizes, x.dtype), x.name)

    def _visit(self, nodes: Iterable[Tensor]) -> None:
        for node in nodes:
            self.nodes.add(node)
            if node.inputs and not (bodies_of(node) and self._enter(node)):
                self._place(node)
                self._trace_mixing(node)

    def _enter(self, node: Tensor) -> bool:
        """Analyse a loop or a branch by its body. Whether the rows pass through it."""
        carries, count = _carries_and_operands(node)
        operands, captures = node.inputs[:count], node.inputs[count:]
        axes = [self._axis_or_batch(x) for x in operands]
        fed = []
        for i, x in enumerate(operands if node.primitive != "cond" else ()):
            dropped = int(i >= carries)
            if dropped and axes[i] == 0:
                return False  # It steps from row to row.
            fed.append(inner := make_placeholder(Spec(x.sizes[dropped:], x.dtype)))
            if (axis := axes[i]) is not None:
                self.axis[inner] = axis - dropped
            if x in self.mixers:
                self.mixers[inner] = self.mixers[x]
        sides = [inlined(body, [*fed, *captures]) for body in bodies_of(node).values()]
        outputs = [y for side in sides for y in side]
        nodes = [x for x in topological_order(outputs, self.nodes) if x not in self.nodes]
        self._inner.update(nodes)
        self._visit(nodes)

        first, *others = (list(map(self._layout, side)) for side in sides)
        if (
            not any(first)
            or any(other != first for other in others)
            or first[:carries] != list(map(self._layout, fed[:carries]))
            or any(layout and roots([layout[1]]) for layout in first)
        ):
            return False
        stacked = int(node.primitive == "scan")
        results = [
            None if layout is None else layout[0] + stacked * (i >= carries)
            for i, layout in enumerate(first)
        ]
        self.cuts[node] = Cut([*axes, *map(self.axis.get, captures)], results)
        self.bodies[node] = Body(operands, fed, nodes, sides)
        mixed = [self.mixers[x] for x in (*operands, *outputs) if x in self.mixers]
        if mixed or any(x in self.own_rows for x in nodes):
            self.mixers[node] = mixed[0] if mixed else node
        return True

    def _axis_or_batch(self, x: Tensor) -> int | None:
        return self.axis.get(x, next((i for i, n in enumerate(x.sizes) if counts_rows(n)), None))

    def _layout(self, x: Tensor) -> tuple[int, Dim] | None:
        """The axis that has the rows, and how much of it each takes."""
        axis = self.axis.get(x)
        return None if axis is None else (axis, x.sizes[axis] // self.batch)

    def _place(self, node: Tensor) -> None:
        if node.primitive == "item":
            axis = self._axis_of_result(node.inputs[0], node)
        else:
            rule = PRIMITIVES[node.primitive].rows
            signature = rule(node, *node.inputs, **node.attrs) if rule else None
            if signature is None or (cut := self._cut(node, signature)) is None:
                return
            self.cuts[node] = cut
            axis = cut.results[0] if node.parts is None else None
        if axis is not None:
            self.axis[node] = axis

    def _axis_of_result(self, group: Tensor, item: Tensor) -> int | None:
        if group in self.cuts:
            return self.cuts[group].results[item.attrs["position"]]
        if group.primitive == "gradients":
            wrt = group.inputs[1 + item.attrs["position"]]
            return self.axis.get(wrt) if wrt.inputs else None
        # Cutting a foreign function's result again keeps what follows from being repeated too.
        axis = next((self.axis[x] for x in group.inputs if x in self.axis), None)
        is_open = axis is not None and item.shape[axis : axis + 1] == (None,)
        return axis if is_open and group.primitive == "opaque" else None

    def _cut(self, node: Tensor, signature: Signature) -> Cut | None:
        operands = list(zip(node.inputs, map(list, signature.inputs), strict=True))
        labels = [own[self.axis[x]] for x, own in operands if x in self.axis]
        if size_inputs(node):  # It may be the first to have rows.
            pairs = zip(signature.results[0], node.sizes, strict=True)
            offered = [label for label, n in pairs if counts_rows(n)]
            labels = [label for label in labels if label in offered] + offered
        if (label := next((label for label in labels if label is not None), None)) is None:
            return None
        cut_at = [own.index(label) if label in own else None for _, own in operands]
        return Cut(
            [
                None if axis is None or x.shape[axis] == 1 else axis
                for x, axis in zip(node.inputs, cut_at, strict=True)
            ],
            [list(own).index(label) if label in own else None for own in signature.results],
        )

    def _trace_mixing(self, node: Tensor) -> None:
        if is_plain_size(node) and not _uses_batch(np.asarray(node.symbolic).flat):
            return
        # Sizes show in the shape, which is looked at below, and any random numbers will do.
        ignored = [x for x in size_inputs(node) if is_plain_size(x)]
        ignored += node.inputs[: node.primitive == "random"]
        cut_at = self.cuts[node].inputs if node in self.cuts else [None] * len(node.inputs)
        used = [(x, axis) for x, axis in zip(node.inputs, cut_at, strict=True) if x not in ignored]
        if self._takes_own_rows(node):
            used = [(node.inputs[0], node.attrs["axis"])]
            if (lookup := self._lookups.get(node.inputs[1])) is not None:
                used.append((lookup, self.axis.get(lookup)))
        is_apart = (
            all(self.axis.get(x) == axis for x, axis in used)
            and (node not in self.cuts or None not in self.cuts[node].results)
            and not _uses_batch(self._sizes_within_a_row(node))
        )
        mixed = [x for x, _ in used if x in self.mixers]
        if mixed or not is_apart or (node.primitive == "arange" and node in self.axis):
            self.mixers[node] = self.mixers[mixed[0]] if mixed else node
        if is_apart and node in self.axis and node.dtype.kind == "i":
            others = [x for x in mixed if x not in self._offsets]
            if all(map(self._is_lookup, others)) and (offset := self._offset(node)) is not None:
                self._offsets[node] = offset
                if others := others + [self._lookups[x] for x in mixed if x in self._lookups]:
                    self._lookups[node] = others[0]
        if (unwrapped := _before_wrapping(node)) in self._offsets:
            self._offsets[node] = self._offsets[unwrapped]
            if unwrapped in self._lookups:
                self._lookups[node] = self._lookups[unwrapped]

    def _is_lookup(self, x: Tensor) -> bool:
        """Whether `x` holds entries of a table that knows nothing of rows, whatever chose them."""
        return x.primitive == "take" and not any(x.inputs[0] in d for d in (self.axis, self.mixers))

    def _sizes_within_a_row(self, node: Tensor) -> list[Dim]:
        axis = self.axis.get(node)
        return [n // self.batch if i == axis else n for i, n in enumerate(node.sizes)]

    def _offset(self, node: Tensor) -> Dim | None:
        if node.primitive == "arange":
            return self._sizes_within_a_row(node)[0]
        offsets = [self._offsets.get(x, 0) for x in node.inputs]
        if all(offset == 0 for offset in offsets):
            return None
        if node.primitive in _REARRANGING:
            return offsets[0]
        if node.primitive in ("add", "subtract"):
            return offsets[0] + (offsets[1] if node.primitive == "add" else -offsets[1])
        factors = [as_size(x) for x in node.inputs if not x.ndim and is_plain_size(x)]
        return sum(offsets) * factors[0] if node.primitive == "multiply" and factors else None

    def _takes_own_rows(self, node: Tensor) -> bool:
        """`take_along_axis` and `reverse_sequence` index a flattened batch in this way."""
        if node.primitive != "take" or self.axis.get(node.inputs[0]) != node.attrs["axis"]:
            return False
        source, indices = node.inputs
        if self._offsets.get(indices) != source.sizes[node.attrs["axis"]] // self.batch:
            return False
        self.own_rows[node] = _before_wrapping(indices)
        return True


def find_rows(program: Program) -> Rows:
    """The analysis with the rows on the better of the first input's first two axes.

    Any other input has them on the axis that is lined up with those, or else on the same one.
    """
    found = _lined_up(program, 0)
    if found.obstacle is None or program.inputs[0].ndim < 2:
        return found
    other = _lined_up(program, 1)
    is_better = (_costly_cuts(other), other.obstacle is None) > (_costly_cuts(found), False)
    return other if is_better else found


def _costly_cuts(rows: Rows) -> int:
    return sum(PRIMITIVES[node.primitive].is_costly for node in rows.cuts)


def _lined_up(program: Program, axis: int) -> Rows:
    axes: list[int | None] = [axis if x.ndim > axis else None for x in program.inputs[:1]]
    axes += [None] * (len(program.inputs) - 1)
    while True:
        rows = Rows(program, axes)
        cut_sizes = {
            x.sizes[at]
            for node, cut in rows.cuts.items()
            for x, at in zip(node.inputs, cut.inputs, strict=True)
            if at is not None and x.shape[at] is None
        }
        unplaced = [i for i, at in enumerate(axes) if at is None]
        for i in unplaced:
            axes[i] = next(
                (a for a, n in enumerate(program.inputs[i].sizes) if n in cut_sizes), None
            )
        if axes == rows.input_axes:
            lone = [i for i in unplaced if program.inputs[i].shape[axis : axis + 1] == (None,)]
            if not lone:
                return rows
            axes[lone[0]] = axis


def _carries_and_operands(node: Tensor) -> tuple[int, int]:
    """How many of a loop's or branch's inputs are carries, and how many are not captures."""
    if node.primitive == "scan":
        return node.attrs["carries"], node.attrs["carries"] + node.attrs["sequences"]
    return (0, 1) if node.primitive == "cond" else (count := len(node.parts or ()), count)


def _uses_batch(sizes: Iterable[Dim]) -> bool:
    return any(isinstance(n, Size) and n.uses_batch for n in sizes)


def _before_wrapping(indices: Tensor) -> Tensor:
    """The indices that `compose.wrap_negative` was given, if it made these."""
    if indices.primitive != "where" or (test := indices.inputs[0]).primitive != "less":
        return indices
    bound = constant_value(test.inputs[1])
    is_wrapped = test.inputs[0] is indices.inputs[2] and bound is not None and not bound.any()
    return indices.inputs[2] if is_wrapped else indices

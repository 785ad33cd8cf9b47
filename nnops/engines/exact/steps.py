"""From a program's nodes to steps: calls of table rows, with packing split off and some fused."""

import functools
from collections import Counter
from collections.abc import Hashable

from nnops.engines.exact.plain import PLAIN, scan
from nnops.engines.exact.table import EXACT, KERNEL, PACKERS
from nnops.engines.schedule import Schedule, Step
from nnops.graph import Program, Tensor, constant_value

_PRODUCTS = ("matmul", "conv")
# What each primitive may directly follow within one step.
_FUSIBLE = {"add": _PRODUCTS, "relu": (*_PRODUCTS, "add"), "pool": ("conv", "add", "relu")}


def runs_in_kernel(node: Tensor) -> bool:
    return node.primitive in KERNEL and node.inputs[0].dtype == "float32"


class Steps(dict[Tensor, Step]):
    """The step that computes each node. `packings` are those that prepare a product's weights."""

    def __init__(self, program: Program) -> None:
        super().__init__({x: Step() for x in (*program.inputs, *program.variables)})
        self.packings: dict[Hashable, Step] = {}
        self._uses = Counter([x for node in program.nodes for x in node.inputs] + program.results)
        self._chains: dict[Tensor, tuple[str, ...]] = {}  # the primitives that a product performs
        for node in program.nodes:
            if (value := constant_value(node)) is not None:
                self[node] = Step(value.view)
            elif node.inputs:
                self[node] = self._fused(node) or self._alone(node)

    def _alone(self, node: Tensor) -> Step:
        arguments, in_kernel = [self[x] for x in node.inputs], runs_in_kernel(node)
        if node.primitive == "scan":
            body = node.attrs["body"]
            inner = Steps(body)
            run = Schedule(*([inner[x] for x in side] for side in (body.inputs, body.outputs))).run
            return Step(functools.partial(scan, **{**node.attrs, "body": run}), arguments)
        if in_kernel and node.primitive in PACKERS:
            key = node.inputs[1], node.primitive, *node.attrs.items()
            packing = Step(PACKERS[node.primitive](node), arguments[1:2])
            arguments[1] = self.packings.setdefault(key, packing)
        if in_kernel and node.primitive in _PRODUCTS:
            self._chains[node] = (node.primitive,)
        row = (KERNEL if in_kernel else PLAIN).get(node.primitive) or EXACT[node.primitive]
        return Step(functools.partial(row, **node.attrs) if node.attrs else row, arguments)

    def _fused(self, node: Tensor) -> Step | None:
        """Let a product do what follows it while its result is in cache. No bit changes."""
        source = node.inputs[0]
        done = self._chains.get(source) if self._uses[source] == 1 else None
        if not done or done[-1] not in _FUSIBLE.get(node.primitive, ()):
            return None
        function, arguments = self[source].function, self[source].arguments
        assert function
        if node.primitive == "add":
            bias = node.inputs[1]
            if bias.shape != source.shape[-1:] or None in bias.shape:
                return None
            arguments = [*arguments, self[bias]]
        elif node.primitive == "relu":
            function = functools.partial(function, relu=True)
        elif done[0] == "conv":
            function = functools.partial(function, pooling=node.attrs)
        else:
            return None
        self._chains[node] = (*done, node.primitive)
        return Step(function, arguments)

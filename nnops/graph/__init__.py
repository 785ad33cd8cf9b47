"""Symbolic tensors, the primitives, and the passes over them. Users reach these through `K`."""

# ruff: noqa: F401
from nnops.graph import primitives
from nnops.graph.build import (
    apply,
    constant_value,
    fill_shape,
    is_placeholder,
    items,
    make_constant,
    make_placeholder,
)
from nnops.graph.compose import as_tensor
from nnops.graph.passes.lowering import lower
from nnops.graph.program import Program, Update, rewrite
from nnops.graph.registry import PRIMITIVES
from nnops.graph.spec import Shape, Spec
from nnops.graph.tensor import Tensor
from nnops.graph.traversal import topological_order
from nnops.graph.variable import Storage, Variable

"""The primitives, a family to a file. Importing a family defines its records.

Every node of a graph is one of these, or a leaf: a `placeholder`, a `variable` or a `constant`.
An engine gives each primitive the meaning that is stated beside its record.
"""

# ruff: noqa: F401
from nnops.graph.primitives import (
    attention,
    branches,
    collectives,
    control,
    elementwise,
    foreign,
    groups,
    indexing,
    loops,
    masked,
    products,
    recurrent,
    reductions,
    regions,
    shapes,
    sorting,
    windows,
)

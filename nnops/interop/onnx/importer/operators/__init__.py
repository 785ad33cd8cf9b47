"""ONNX's operators in terms of `K`, a family to a file. Importing a file enters its rows."""

# ruff: noqa: F401
from nnops.interop.onnx.importer.operators import (
    attention,
    control,
    elementwise,
    indexing,
    normalization,
    padding,
    products,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
    windows,
)

"""Keras's layers as nnops ops. Importing a family enters its classes in `base.LAYERS`."""

# ruff: noqa: F401
from nnops.interop.keras.layers import (
    activations,
    attention,
    containers,
    convolution,
    core,
    merging,
    normalization,
    recurrent,
    resizing,
    shaping,
)

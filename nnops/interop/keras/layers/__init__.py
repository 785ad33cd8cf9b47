"""Keras's layers as nnops ops. Importing a family enters its classes in `base.LAYERS`."""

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

__all__ = [
    "activations",
    "attention",
    "containers",
    "convolution",
    "core",
    "merging",
    "normalization",
    "recurrent",
    "resizing",
    "shaping",
]

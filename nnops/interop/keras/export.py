"""A whole model for Keras. Keras itself is imported only when a layer is made."""

from typing import Any

from nnops.errors import DTypeError, import_optional
from nnops.ops import NNOps


def as_keras_layer(op: NNOps, **settings: Any) -> Any:
    """A Keras layer that runs `op` on the op's own variables, so `fit` trains the op itself.

    It follows Keras's `training` flag and adds the op's regularizers to the loss. `settings`,
    such as `name`, go to `keras.Layer`.
    """
    if not isinstance(op, NNOps):
        raise DTypeError(f"expected an nnops op, got {type(op).__name__}")
    import_optional("tensorflow", "A Keras layer")
    from nnops.interop.keras.layer import OpLayer

    return OpLayer(op, **settings)

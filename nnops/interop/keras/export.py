"""A whole model for Keras. Keras itself is imported only when a layer is made."""

from typing import Any

from nnops.errors import DTypeError, import_optional
from nnops.ops import NNOps


def as_keras_layer(op: NNOps, **settings: Any) -> Any:
    """Wrap `op` as a Keras layer on the op's own variables, so that Keras's `fit` trains the op.

    The layer follows Keras's `training` flag, adds the op's regularizers to the loss, and passes
    on keywords such as `lengths`. It does not read Keras's masks, and it needs Keras's TensorFlow
    backend. A `.keras` file that holds one loads after `import nnops.interop.keras.layer`.

    Args:
        op: An op, built or not. It is the layer's `op` attribute.
        **settings: Arguments of `keras.Layer`, such as `name`.
    """
    if not isinstance(op, NNOps):
        raise DTypeError(f"expected an nnops op, got {type(op).__name__}")
    import_optional("tensorflow", "A Keras layer")
    from nnops.interop.keras.layer import OpLayer

    return OpLayer(op, **settings)

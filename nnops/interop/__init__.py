"""Import and export whole models, and move RNN weights. A conversion is right or refused."""

from nnops.interop.comparison import Comparison, compare
from nnops.interop.exporting import export_rnn
from nnops.interop.importing import import_rnn, load_rnn_weights
from nnops.interop.keras.export import as_keras_layer
from nnops.interop.models import import_model
from nnops.interop.onnx.export.model import export_onnx
from nnops.interop.refusals import ConversionWarning
from nnops.interop.tensorflow.saved_model import export_saved_model

__all__ = [
    "import_model",
    "import_rnn",
    "load_rnn_weights",
    "export_rnn",
    "compare",
    "Comparison",
    "ConversionWarning",
    "export_onnx",
    "export_saved_model",
    "as_keras_layer",
]

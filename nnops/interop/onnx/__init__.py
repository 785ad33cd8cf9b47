"""ONNX: reading a graph and the RNN nodes in it, and exporting a whole model."""

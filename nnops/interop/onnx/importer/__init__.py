"""A whole ONNX model as a `Model`. Start with `model.py`."""

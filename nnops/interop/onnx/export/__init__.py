"""Whole models as ONNX: one more table over the primitives."""

"""Whole models as ONNX: one more table over the primitives."""

from nnops.interop.onnx.export.model import export_onnx

__all__ = ["export_onnx"]

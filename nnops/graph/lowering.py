"""Moved."""

from nnops.graph.program import Update

__all__ = ["Update"]

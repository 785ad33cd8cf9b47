"""Attention, and the Transformer."""

__all__: list[str] = []

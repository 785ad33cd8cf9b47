"""Feeding a model a sequence in chunks."""

__all__: list[str] = []

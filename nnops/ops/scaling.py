"""Scaling by statistics of the data."""

__all__: list[str] = []

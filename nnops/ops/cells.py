"""Recurrent cells, and the op that runs any cell."""

__all__: list[str] = []

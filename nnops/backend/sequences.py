"""Functions of padded sequences."""

__all__: list[str] = []

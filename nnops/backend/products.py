"""Products beyond `matmul`: `einsum` and attention."""

__all__: list[str] = []

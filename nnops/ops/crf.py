"""A linear-chain conditional random field."""

__all__: list[str] = []

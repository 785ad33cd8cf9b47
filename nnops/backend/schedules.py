"""Learning rates that follow the count of updates."""

__all__: list[str] = []

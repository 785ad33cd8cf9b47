"""Ops that join several inputs."""

__all__: list[str] = []

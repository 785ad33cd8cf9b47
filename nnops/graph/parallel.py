"""Moved."""

from nnops.graph.passes.collectives import Team
from nnops.graph.passes.partition import is_batched, partition

__all__ = ["Team", "is_batched", "partition"]

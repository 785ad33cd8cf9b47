import pytest
from support import require_engine


@pytest.fixture
def quick_engine():
    """The engine that compiles a small training step soonest."""
    return require_engine("exact")

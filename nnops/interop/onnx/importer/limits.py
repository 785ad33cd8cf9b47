"""What a model may ask of the importer. Each limit is checked before the work that it bounds."""

from nnops.errors import IncompatibleWeightsError

MAX_NODES = 200_000  # with local functions written out at each call
MAX_PRIMITIVES = 500_000  # that the nodes turn into
MAX_NESTING = 32  # of bodies and function calls
MAX_ELEMENTS = 2**31  # of any one value, as far as its sizes are known
MAX_FOLDED = 256  # the elements of a value that is evaluated at import, such as a shape
MAX_REARRANGED = 2**28  # the elements of all RNN weights, which are copied gate by gate
MAX_TAPS = 1024  # of a window that is written out tap by tap, or the parts of a sequence
MAX_ATTEMPTS = 32  # at the whole graph, to find the branches with which its shapes fit
MAX_LOOP_STEPS = 1_000_000  # of a loop that sets no bound of its own


class OverLimit(IncompatibleWeightsError):
    """The import stops at once, since to go on is what the limit forbids."""


def check(found: int, limit: int, what: str) -> None:
    """`what` holds `{}` where the amount goes."""
    if found > limit:
        raise OverLimit(f"{what.replace('{}', f'{found:,}', 1)}, past the limit of {limit:,}")

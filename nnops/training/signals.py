"""Turning Ctrl-C and SIGTERM into a request that the loop answers between batches."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SIGNALS = [signal.SIGINT, signal.SIGTERM]
if sys.platform == "win32":  # where no other process can send SIGTERM, but one can send Ctrl-Break
    _SIGNALS.append(signal.SIGBREAK)


@contextmanager
def deferred(notify: Callable[[], None]) -> Iterator[None]:
    """Call `notify` in place of dying. A second Ctrl-C raises `KeyboardInterrupt` at once."""
    received: set[int] = set()

    def handle(number: int, frame: object) -> None:
        if number in received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.add(number)
        notify()

    # Only the main thread may set handlers, and one that C code set could not be put back.
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in _SIGNALS if signal.getsignal(n) is not None]
    old = {number: signal.signal(number, handle) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, handler in old.items():
            signal.signal(number, handler)

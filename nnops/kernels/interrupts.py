"""Ctrl-C for the kernel calls that a framework makes on threads of its own.

On the main thread, the C code runs Python's signal handlers by itself. But while TensorFlow runs a
graph, the main thread is blocked and can run none. So a long step goes to another thread, and the
main one waits for it and raises a flag that the step's kernel calls watch.
"""

import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import TypeVar

from nnops.kernels.runtime import native

Result = TypeVar("Result")

_QUICK_SECONDS = 0.05  # nobody minds waiting this long for Ctrl-C

_tracing: contextvars.ContextVar["Supervisor | None"] = contextvars.ContextVar(
    "supervisor", default=None
)


class Supervisor:
    """Runs the steps of one compiled function."""

    def __init__(self) -> None:
        self._stop = bytearray(1)
        self._has_callbacks = False
        self._quick_size = -1  # the largest input for which a step is known to be quick

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """The callbacks that are made `stoppable` in this block belong to the function."""
        token = _tracing.set(self)
        try:
            yield
        finally:
            _tracing.reset(token)

    def run(self, step: Callable[[], Result], size: int) -> Result:
        """`step()`, whose inputs have `size` elements. A quick one is spared the other thread."""
        if not self._has_callbacks or threading.current_thread() is not threading.main_thread():
            return step()
        start = time.perf_counter()
        result = step() if size <= self._quick_size else self._run_aside(step)
        is_quick = time.perf_counter() - start < _QUICK_SECONDS
        self._quick_size = (
            max(self._quick_size, size) if is_quick else min(self._quick_size, size - 1)
        )
        return result

    def _run_aside(self, step: Callable[[], Result]) -> Result:
        future: Future[Result] = Future()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(step())
                except BaseException as error:
                    future.set_exception(error)

        try:
            threading.Thread(target=contextvars.copy_context().run, args=[work]).start()
            while not future.done():
                wait([future], _QUICK_SECONDS)  # a signal that another thread takes wakes nobody
        except BaseException:
            self._stop[0] = True
            while not (future.cancel() or future.done()):
                with suppress(KeyboardInterrupt):  # the step must be over before its caller goes on
                    wait([future])
            self._stop[0] = False
            raise
        return future.result()


def stoppable(callback: Callable[..., Result]) -> Callable[..., Result]:
    """`callback`, whose kernel calls fail once the step that they are part of is interrupted."""
    supervisor = _tracing.get()
    if supervisor is None:
        return callback
    supervisor._has_callbacks, stop = True, supervisor._stop
    return lambda *arguments: native.call_until(stop, callback, arguments)

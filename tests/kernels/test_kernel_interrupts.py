"""Signals during a kernel call. Nothing is timed: a call that ignored one would fill its output."""

import os
import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from support import assert_same_bits, randn, run_python

import nnops
from nnops import backend as K
from nnops import kernels
from nnops.kernels.runtime import native

UNWRITTEN = -7.0
THREADS = pytest.mark.parametrize("threads", [1, 2, 40])


@contextmanager
def on_signal(handler, after=0.005):
    """Signal once this process has computed for `after` seconds, so that load cannot matter."""
    before = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, after)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def zeros(*shape):
    return np.zeros(shape, "f4")  # pages that are only read take no memory


def blank(*shape):
    return np.full(shape, UNWRITTEN, "f4")


def rnn_layer(y, record):
    return ("rnn_tanh", 0, zeros(*y.shape[:2], 1), None, zeros(len(y), y.shape[2]), y, record)


# Each gives a call that takes seconds, without its thread count, and the array that it fills.
def product():
    c = blank(1, 2048, 2048)
    return native.matmul, (zeros(1, 2048, 2**16), zeros(1, 128, 2**16, 16), c, None, False), c


def convolution():
    y, axis = blank(1, 449, 449, 16), (64, 1, 1, 0)
    kernel = zeros(1, 1, 64 * 64 * 16, 16)
    return native.conv, (zeros(1, 512, 512, 16), kernel, y, axis, axis, None, False, None), y


def transposed_convolution_of_one_image():
    y, axis = blank(1, 512, 512, 16), (64, 1, 1, 0)
    x, kernel = np.ones((1, 449, 449, 16), "f4"), np.ones((1, 4096, 16, 16), "f4")
    return native.conv_transpose, (x, kernel, y, axis, axis), y


def pooling_of_one_row():
    y = blank(1, 1, 10**5, 1)
    axes = (1, 1, 1, 0), (10**5, 1, 1, 0)
    return native.pool, (zeros(1, 1, 2 * 10**5, 1), y, *axes, False), y


def rnn_forward():
    y = blank(1, 3000, 4096)
    return native.rnn_forward, (rnn_layer(y, None), zeros(4099, 256, 16), zeros(1, 4096), None), y


def rnn_backward():
    weights = (zeros(2048, 1), zeros(2048, 2048), zeros(2048), zeros(2048))
    y, gradients = zeros(8, 5000, 2048), tuple(blank(*w.shape) for w in weights)
    layer = rnn_layer(y, zeros(5000, 8, 2048))
    arguments = (layer, weights, y, zeros(8, 2048), None, None, gradients)
    return native.rnn_backward, arguments, gradients[1]


@THREADS
@pytest.mark.parametrize(
    "case",
    [
        product,
        convolution,
        transposed_convolution_of_one_image,
        pooling_of_one_row,
        rnn_forward,
        rnn_backward,
    ],
)
def test_a_handler_that_raises_stops_the_call_and_leaves_the_threads_usable(case, threads):
    nnops.configure(threads=threads)
    a = randn(200, 200)
    expected = kernels.matmul(a, kernels.pack(a))
    function, arguments, output = case()
    with on_signal(signal.default_int_handler, 0.02), pytest.raises(KeyboardInterrupt):
        function(*arguments, threads)
    if case is transposed_convolution_of_one_image:  # which clears its output first
        assert not output[0, -1].any()
    else:
        assert (output == UNWRITTEN).any()
    assert_same_bits(kernels.matmul(a, kernels.pack(a)), expected)


def long_rnn():
    stack, x = kernels.Stack("lstm", 1, 512), randn(4, 1000, 1)
    params = randn(4 * 512 * 515) / 30
    packed = stack.pack(params)
    return lambda steps=None: stack.forward(x[:, :steps], packed, [zeros(1, 4, 512)] * 2)[0]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_handler_that_returns_may_use_the_kernel_and_changes_no_bit(threads):
    nnops.configure(threads=threads)
    run, seen = long_rnn(), []
    expected = run()
    with on_signal(lambda *_: seen.append(run(5))):
        actual = run()
    assert_same_bits(actual, expected)
    assert_same_bits(seen[0], expected[:, :5])


def test_a_handler_runs_in_the_callers_floating_point_mode():
    function, arguments, _ = rnn_backward()  # which flushes denormals
    tiny = np.float32(1e-40)

    def handler(*_):
        raise LookupError((tiny * np.float32(1)).tobytes())

    with on_signal(handler, 0.02), pytest.raises(LookupError) as caught:
        function(*arguments, 2)
    assert caught.value.args == (tiny.tobytes(),)


def test_a_call_on_another_thread_is_left_alone():
    run, results = long_rnn(), []
    worker = threading.Thread(target=lambda: results.append(run()))
    function, arguments, _ = product()
    with on_signal(signal.default_int_handler, 0.02), pytest.raises(KeyboardInterrupt):
        worker.start()
        function(*arguments, 2)
    worker.join()
    assert_same_bits(results[0], run())


def test_an_interrupted_function_assigns_nothing():
    x, calls = K.placeholder((None, None, 1)), K.variable(0.0)
    y = K.cudnn_rnn(x, 1024, "lstm")[0]
    function = K.function(x, y, updates=[(calls, calls + 1)], engine="exact")
    function(zeros(1, 1, 1))
    with on_signal(signal.default_int_handler, 0.02), pytest.raises(KeyboardInterrupt):
        function(zeros(8, 5000, 1))
    assert K.get_value(calls) == 1


def test_a_supervisor_stops_the_calls_of_other_threads():
    function, arguments, output = product()
    supervisor, errors = kernels.Supervisor(), []
    with supervisor.tracing():
        callback = kernels.stoppable(function)

    def step():
        try:
            callback(*arguments, 2)
        except RuntimeError as error:
            errors.append(str(error))

    with on_signal(signal.default_int_handler, 0.02), pytest.raises(KeyboardInterrupt):
        supervisor.run(step, 1)
    assert errors == ["the kernel call was interrupted"] and (output == UNWRITTEN).any()
    c = blank(1, 1, 1)
    supervisor.run(lambda: callback(zeros(1, 1, 1), zeros(1, 1, 1, 16), c, None, False, 1), 1)
    assert c == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_an_import_on_another_thread_and_a_handler_that_forks():
    script = """
        import os, signal, threading
        import numpy as np
        importer = threading.Thread(target=__import__, args=["nnops.kernels"])
        importer.start()
        importer.join()
        from nnops import kernels

        def fork(*_):
            if child := os.fork():
                os.waitpid(child, 0)
                raise KeyboardInterrupt

        a, b = np.zeros((2048, 2**16), "f4"), np.zeros((1, 128, 2**16, 16), "f4")
        signal.signal(signal.SIGVTALRM, fork)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
        try:
            kernels.matmul(a, kernels.Packed(b, (2**16, 2048)))
        except (RuntimeError, KeyboardInterrupt) as error:
            ones = np.ones((300, 300), "f4")
            print(type(error).__name__, kernels.matmul(ones, kernels.pack(ones)).min())
    """
    printed = run_python(script, NNOPS="threads=3")
    assert printed.split() == ["RuntimeError", "300.0", "KeyboardInterrupt", "300.0"]


def test_a_tensorflow_step_is_stopped_inside_the_kernel(monkeypatch):
    pytest.importorskip("tensorflow")
    x, calls, finished = K.placeholder((None, None, 1)), K.variable(0.0), []
    dx = K.gradients(K.sum(K.cudnn_rnn(x, 1024, "lstm")[0]), x)
    function = K.function(x, dx, updates=[(calls, calls + 1)], engine="tensorflow")
    function(zeros(1, 1, 1))
    real = native.rnn_backward

    def backward(*arguments):
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
        finished.append(real(*arguments))

    monkeypatch.setattr(native, "rnn_backward", backward)
    with on_signal(signal.default_int_handler, 0), pytest.raises(KeyboardInterrupt):
        function(zeros(8, 400, 1))
    assert not finished and K.get_value(calls) == 1

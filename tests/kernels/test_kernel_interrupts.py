"""Signals during a kernel call. Nothing is timed: a call that ignored one would fill its output."""

import os
import signal
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
from kernel_calls import compute, rnn
from kernel_reference import Stack
from support import assert_same_bits, flush_denormals, randn, run_python

import nnops
from nnops import backend as K
from nnops import kernels
from nnops.engines.exact.encoding import encode
from nnops.engines.exact.planner.calls import Call
from nnops.engines.exact.planner.plan import planned
from nnops.engines.schedule import needed
from nnops.graph import apply, items

UNWRITTEN = -7.0
WINDOWS_TICK = 1 / 64
THREADS = pytest.mark.parametrize("threads", [1, 2, 40])


@contextmanager
def on_timer(handler, after=0.005):
    """Signal once this process has computed for `after` seconds, so that load cannot matter."""
    before = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, after)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@contextmanager
def on_ctrl_c(handler, after=0.005):
    """The same without a timer. On Windows, Ctrl-C does come from another thread."""
    due, over = time.process_time() + after + WINDOWS_TICK, threading.Event()

    def press():
        while not over.wait(0.001):
            if time.process_time() > due:
                return signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, handler)
    (thread := threading.Thread(target=press)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        signal.signal(signal.SIGINT, before)


on_signal = on_timer if hasattr(signal, "setitimer") else on_ctrl_c


def zeros(*shape):
    return np.zeros(shape, "f4")  # pages that are only read take no memory


def alone(kept, build, *shapes, fill=np.zeros):
    """The plan for `build(*inputs)` with only the `kept` kernels, and the array that it fills."""
    inputs = list(map(K.placeholder, shapes))
    y = build(*inputs)
    output = np.full(y.shape, UNWRITTEN, "f4")
    with planned(K.function(inputs, y).program()) as plan:
        for call in needed(plan.steps):
            if isinstance(call, Call):
                call.instructions[:] = [x for x in call.instructions if x.kernel in kept]
        plan.outputs[0].buffer.constant = output
        run = encode(plan).run
    arrays = [fill(shape, "f4") for shape in shapes]
    return lambda threads: run(arrays, [], threads), output


def primitive(name, **attrs):
    return lambda *inputs: apply(name, *inputs, **attrs)


VALID = {"strides": (1, 1), "padding": "valid"}
CONV = {**VALID, "dilation": (1, 1)}
IMAGE, FEATURES, KERNEL = (1, 512, 512, 16), (1, 449, 449, 16), (64, 64, 16, 16)
PLAIN_RNN = {"mode": "rnn_tanh", "layers": 1, "bidirectional": False}


# Each gives a call that takes seconds, as a function of the thread count, and the array it fills.
def product():
    return alone(["matmul"], K.matmul, (2048, 2**16), (2**16, 2048))


def convolution():
    return alone(["conv"], primitive("conv", **CONV), IMAGE, KERNEL)


def pooling_of_one_row():
    pool = primitive("pool", window=(1, 10**5), mode="max", **VALID)
    return alone(["pool"], pool, (1, 1, 2 * 10**5, 1))


def chain():
    def build(x, y):
        x = x + y
        for _ in range(40):
            x = K.cos(x)
        return x

    return alone(["fused"], build, (4000, 1), (1, 4000))


def rnn_forward():
    def build(*inputs):
        return items(apply("rnn", *inputs, units=4096, **PLAIN_RNN))[0]

    return alone(["rnn_forward"], build, (1, 3000, 1), (4096 * 4099,), (1, 1, 4096))


def rnn_backward():
    def build(dy, x, params, h):
        attrs = {"units": 2048, **PLAIN_RNN}
        return items(apply("rnn_gradient", dy, dy, h, x, params, h, needs_dx=False, **attrs))[0]

    return alone(
        ["rnn_backward"], build, (8, 5000, 2048), (8, 5000, 1), (2048 * 2051,), (1, 8, 2048)
    )


@THREADS
@pytest.mark.parametrize(
    "case", [product, convolution, pooling_of_one_row, chain, rnn_forward, rnn_backward]
)
def test_a_handler_that_raises_stops_the_call_and_leaves_the_threads_usable(case, threads):
    nnops.configure(threads=threads)
    a = randn(200, 200)
    expected = compute("matmul", a, a)
    function, output = case()
    with on_signal(signal.default_int_handler, 0.02), pytest.raises(KeyboardInterrupt):
        function(threads)
    assert (output == UNWRITTEN).any()
    assert_same_bits(compute("matmul", a, a), expected)


@THREADS
def test_a_transposed_convolution_is_stopped_within_one_image(threads):
    build = primitive("conv_transpose", size=(512, 512), **CONV)
    # It clears its output first, so it takes inputs of ones to show how far it came.
    function, output = alone(["pack", "conv_transpose"], build, FEATURES, KERNEL, fill=np.ones)
    with on_signal(signal.default_int_handler, 0.02), pytest.raises(KeyboardInterrupt):
        function(threads)
    assert (output[0, -1] <= 0).all()


def long_rnn():
    stack, x = Stack("lstm", 1, 512), randn(4, 1000, 1)
    params = randn(stack.size) / 30
    return lambda steps=None: rnn(stack, x[:, :steps], params, [zeros(1, 4, 512)] * 2, None)[0]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_handler_that_returns_may_use_the_kernel_and_changes_no_bit(threads):
    nnops.configure(threads=threads)
    run, seen = long_rnn(), []
    expected = run()
    with on_signal(lambda *_: seen.append(run(5))):
        actual = run()
    assert_same_bits(actual, expected)
    assert_same_bits(seen[0], expected[:, :5])


def test_a_handler_runs_in_the_callers_floating_point_mode(restores_float_mode):
    function, _ = product()
    tiny = np.float32(1e-40)

    def handler(*_):
        raise LookupError((tiny * np.float32(1)).tobytes())

    flush_denormals()
    with on_signal(handler, 0.02), pytest.raises(LookupError) as caught:
        function(2)
    assert caught.value.args == (bytes(4),)


def test_a_call_on_another_thread_is_left_alone():
    run, results = long_rnn(), []
    worker = threading.Thread(target=lambda: results.append(run()))
    function, _ = product()
    with on_signal(signal.default_int_handler, 0.02), pytest.raises(KeyboardInterrupt):
        worker.start()
        function(2)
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
    function, output = product()
    supervisor, errors = kernels.Supervisor(), []
    with supervisor.tracing():
        callback, later = kernels.stoppable(function), kernels.stoppable(compute)

    def step():
        try:
            callback(2)
        except RuntimeError as error:
            errors.append(str(error))

    with on_signal(signal.default_int_handler, 0.02), pytest.raises(KeyboardInterrupt):
        supervisor.run(step, 1)
    assert errors == ["the kernel call was interrupted"] and (output == UNWRITTEN).any()
    assert supervisor.run(lambda: later("exp", zeros(1)), 1) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_an_import_on_another_thread_and_a_handler_that_forks():
    script = """
        import os, signal, threading
        import numpy as np
        importer = threading.Thread(target=__import__, args=["nnops.kernels"])
        importer.start()
        importer.join()
        from nnops import backend as K

        def fork(*_):
            if child := os.fork():
                os.waitpid(child, 0)
                raise KeyboardInterrupt

        x = y = K.placeholder((None, None))
        for _ in range(20):
            y = y @ x
        long, short = K.function(x, y), K.function(x, x @ x @ x)
        long(np.zeros((1, 1), "f4"))
        signal.signal(signal.SIGVTALRM, fork)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
        try:
            long(np.zeros((2048, 2048), "f4"))
        except (RuntimeError, KeyboardInterrupt) as error:
            print(type(error).__name__, short(np.ones((300, 300), "f4")).min())
    """
    printed = run_python(script, NNOPS="threads=3")
    assert printed.split() == ["RuntimeError", "90000.0", "KeyboardInterrupt", "90000.0"]


def test_a_tensorflow_step_is_stopped_inside_the_kernel(monkeypatch):
    pytest.importorskip("tensorflow")
    x, calls, finished = K.placeholder((None, None, 1)), K.variable(0.0), []
    dx = K.gradients(K.sum(K.cudnn_rnn(x, 1024, "lstm")[0]), x)
    function = K.function(x, dx, updates=[(calls, calls + 1)], engine="tensorflow")
    function(zeros(1, 1, 1))
    real = kernels.native.call_until

    def watched(*arguments):
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
        finished.append(real(*arguments))

    monkeypatch.setattr(kernels.native, "call_until", watched)
    with on_signal(signal.default_int_handler, 0), pytest.raises(KeyboardInterrupt):
        function(zeros(8, 400, 1))
    assert not finished and K.get_value(calls) == 1

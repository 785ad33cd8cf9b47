"""The extension as a guest in a process: bad buffers, threads, fork and the floating-point mode."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kernel_reference import random_rnn
from support import assert_same_bits, randn, run_python

import nnops
from nnops import kernels
from nnops.kernels.runtime import native


def zeros(*shape):
    return np.zeros(shape, "f4")


def valid_calls():
    axis = (2, 1, 1, 0)
    weights = (zeros(20, 3), zeros(20, 5), zeros(20), zeros(20))
    layer = (
        "lstm",
        1,
        zeros(2, 4, 3),
        np.array([4, 1], "i4"),
        zeros(2, 5),
        zeros(2, 4, 10),
        zeros(4, 2, 80),
    )
    states, gradients = (zeros(2, 5), zeros(2, 5)), tuple(map(np.copy, weights))
    return {
        "map": ("exp", zeros(3), zeros(3), 1),
        "power": (zeros(3), zeros(3), zeros(3), 1),
        "sum": (zeros(2, 3, 4), zeros(2, 1, 4), False, 1),
        "softmax": (zeros(2, 3), zeros(2, 3), False, 1),
        "pack": (zeros(2, 3, 16), False, zeros(2, 1, 3, 16), 1),
        "matmul": (zeros(2, 4, 3), zeros(2, 1, 3, 16), zeros(2, 4, 5), zeros(5), False, 1),
        "conv": (
            zeros(1, 3, 3, 2),
            zeros(1, 1, 8, 16),
            zeros(1, 2, 2, 5),
            axis,
            axis,
            zeros(5),
            True,
            None,
            1,
        ),
        "conv_transpose": (zeros(1, 2, 2, 5), zeros(1, 1, 5, 16), zeros(1, 3, 3, 2), axis, axis, 1),
        "pool": (zeros(1, 3, 3, 2), zeros(1, 2, 2, 2), axis, axis, False, 1),
        "max_pool_gradient": (
            zeros(1, 3, 3, 2),
            zeros(1, 2, 2, 2),
            zeros(1, 2, 2, 2),
            zeros(1, 3, 3, 2),
            axis,
            axis,
            1,
        ),
        "pack_rnn": ("lstm", weights, zeros(10, 2, 16), 1),
        "rnn_forward": (layer, zeros(10, 2, 16), *states, 1),
        "rnn_backward": (layer, weights, zeros(2, 4, 10), *states, zeros(2, 4, 3), gradients, 1),
    }


def spoiled(value):
    """Copies of nested arguments, each with one array made unusable."""
    if isinstance(value, tuple):
        for i, item in enumerate(value):
            yield from ((*value[:i], bad, *value[i + 1 :]) for bad in spoiled(item))
    elif isinstance(value, np.ndarray):
        misaligned = np.ndarray(value.shape, value.dtype, bytearray(value.nbytes + 1), 1)
        strided, swapped = (
            np.repeat(value, 2, -1)[..., ::2],
            value.astype(value.dtype.newbyteorder()),
        )
        yield from (value[:-1], value[None], value.astype("f8"), value.tolist())
        yield from (misaligned, strided, swapped)


@pytest.mark.parametrize("name", valid_calls())
def test_every_buffer_is_validated_and_released(name):
    function, arguments = getattr(native, name), valid_calls()[name]
    function(*arguments)
    first = next(a for a in arguments if isinstance(a, np.ndarray))
    references = sys.getrefcount(first)
    for bad in spoiled(arguments):
        with pytest.raises((TypeError, ValueError)):
            function(*bad)
    with pytest.raises(ValueError, match="threads"):
        function(*arguments[:-1], 0)
    del bad
    assert sys.getrefcount(first) == references


def test_the_extension_checks_the_other_arguments_too():
    (mode, direction, x, lengths, h0, y, record), *rest = valid_calls()["rnn_forward"]
    frozen = np.broadcast_to(y, y.shape)
    for layer, message in [
        (("elman", direction, x, lengths, h0, y, record), "no function or mode"),
        ((mode, 2, x, lengths, h0, y, record), "no columns"),
        ((mode, direction, x, lengths, h0, zeros(2, 4, 9), record), "no columns"),
        ((mode, direction, x, lengths + 1, h0, y, record), "out of range"),
        ((mode, direction, x, lengths - 2, h0, y, record), "out of range"),
        ((mode, direction, x, lengths, h0, frozen, record), "read-only"),
    ]:
        with pytest.raises(ValueError, match=message):
            native.rnn_forward(layer, *rest)
    with pytest.raises(ValueError, match="start at 1"):
        native.pool(zeros(1, 3, 3, 2), zeros(1, 2, 2, 2), (0, 1, 1, 0), (1, 1, 1, 0), False, 1)


def test_an_empty_result_takes_no_work_however_many_rows_it_has():
    rows, where = 10**15, {"strides": (1, 1), "padding": "same"}
    flat, images = zeros(rows, 0), zeros(rows, 1, 1, 0)
    kernel = kernels.Packed(zeros(1, 0, 0, 16), (1, 1, 0, 0))
    pooling, spaced = {"window": (1, 1), **where}, {"dilation": (1, 1), **where}
    results = [
        kernels.softmax(flat),
        kernels.cumsum(flat, 1),
        kernels.sum_(zeros(rows, 3, 0), [1]),
        kernels.matmul(zeros(rows, 0, 0), kernels.pack(zeros(rows, 0, 2))),
        kernels.conv(images, kernel, **spaced),
        kernels.conv(images, kernel, pooling={"mode": "max", **pooling}, **spaced),
        kernels.conv_transpose(images, kernel, size=(1, 1), **spaced),
        kernels.pool(images, mode="avg", **pooling),
        kernels.max_pool_gradient(images, images, images, **pooling),
    ]
    assert [(len(y), y.size) for y in results] == [(rows, 0)] * len(results)
    stack = kernels.Stack("rnn_tanh", 1, 1)
    y, _ = stack.forward(zeros(0, rows, 1), stack.pack(zeros(4)), [zeros(1, 0, 1)])
    assert y.shape == (0, rows, 1)


def test_the_wrapper_takes_misaligned_arrays_and_only_float32():
    x = np.ndarray(5, "f4", bytearray(21), 1)
    assert kernels.apply("exp", x).tolist() == [1] * 5
    with pytest.raises(nnops.DTypeError, match="float32"):
        kernels.apply("exp", np.zeros(5))


def test_an_unknown_instruction_set_is_an_error():
    script = """
        import nnops
        try:
            import nnops.kernels
        except nnops.ArgumentError as error:
            print(error)
    """
    assert "generic, avx2 or avx512, got 'sse9'" in run_python(script, NNOPS_ISA="sse9")


def test_many_threads_may_call_at_once():
    nnops.configure(threads=3)
    stack = kernels.Stack("gru", 20, 70)
    x, params, states, lengths = random_rnn(np.random.default_rng(0), stack, 30, 20)
    packed = stack.pack(params)

    def run(scale):
        return stack.forward(x * scale, packed, states, lengths)[0]

    expected = [run(scale) for scale in range(40)]
    with ThreadPoolExecutor(6) as callers:
        for actual, wanted in zip(callers.map(run, range(40)), expected, strict=True):
            assert_same_bits(actual, wanted)


def test_the_gil_is_released():
    x, y, stop = np.full(2**20, 1, "f4"), zeros(2**20), threading.Event()

    def work():
        for _ in range(100):
            native.map("sin", x, y, 1)
            if stop.is_set():
                return
        y.fill(0)

    before = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so only a release lets this thread run before `work` gives up
    try:
        worker = threading.Thread(target=work)
        worker.start()
        stop.set()
        worker.join()
    finally:
        sys.setswitchinterval(before)
    assert y.all()


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
def test_a_child_forked_in_mid_call_starts_its_own_threads():
    script = """
        import os, signal, threading
        import numpy as np
        from nnops import kernels

        a = np.random.default_rng(0).random((300, 300), np.float32)
        packed = kernels.pack(a)
        expected = kernels.matmul(a, packed)

        def keep_busy():
            while True:
                kernels.matmul(a, packed)

        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(10):
            if not (child := os.fork()):
                signal.alarm(60)
                same = np.array_equal(kernels.matmul(a, packed), expected)
                os._exit(len(os.listdir("/proc/self/task")) if same else 99)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(script, NNOPS="threads=3").split() == ["3"] * 10


def test_denormals_are_kept_and_the_callers_mode_is_restored():
    nnops.configure(threads=4)
    a, identity = randn(200, 200) * 1e-40, kernels.pack(np.eye(200, dtype="f4"))
    before = native.enter_float_mode(True)
    try:
        product, afterwards = kernels.matmul(a, identity), a * 1
    finally:
        native.restore_float_mode(before)
    np.testing.assert_array_equal(product, a)
    assert a.any() and not afterwards.any()

"""The extension as a guest in a process: odd buffers, threads, fork and the floating-point mode."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kernel_calls import compute, evaluate, rnn
from kernel_reference import Stack, random_rnn
from support import assert_same_bits, flush_denormals, randn, run_python

import nnops
from nnops import backend as K
from nnops.engines.exact.encoding import encode
from nnops.engines.exact.planner.plan import planned
from nnops.graph import apply


def zeros(*shape):
    return np.zeros(shape, "f4")


def test_an_array_of_any_layout_is_read_right_and_released():
    x = K.placeholder((None, None))
    function, given = K.function(x, x @ K.ones((4, 1)) + x), randn(3, 4)
    misaligned = np.ndarray(given.shape, "f4", bytearray(given.nbytes + 1), 1)
    misaligned[...] = given
    strided, reversed_ = np.repeat(given, 2, 1)[:, ::2], given[::-1].copy()[::-1]
    read_only, swapped = np.broadcast_to(given, (3, 4)), given.astype(given.dtype.newbyteorder())
    expected = function(given)
    for array in misaligned, strided, reversed_, np.asfortranarray(given), read_only, swapped:
        references = sys.getrefcount(array)
        assert_same_bits(function(array), expected)
        assert sys.getrefcount(array) == references


def test_a_plan_checks_its_arguments_and_releases_them():
    a, b = K.placeholder((None,)), K.placeholder((None,))
    with planned(K.function([a, b], a + b).program()) as plan:
        run = encode(plan).run
    good = zeros(3)
    references = sys.getrefcount(good)
    for other, threads, error in [
        ([], 1, TypeError),
        ([(1.0, 2.0, 3.0)], 1, TypeError),
        ([zeros(1, 3)], 1, ValueError),
        ([zeros(2)], 1, nnops.ShapeError),
        ([zeros(3)], 0, ValueError),
    ]:
        with pytest.raises(error):
            run([good, *other], [], threads)
    assert sys.getrefcount(good) == references


def test_an_empty_result_takes_no_work_however_many_rows_it_has():
    rows, where = 10**15, {"strides": (1, 1), "padding": "same"}
    flat, images, kernel = zeros(rows, 0), zeros(rows, 1, 1, 0), zeros(1, 1, 1, 1)
    pooling, spaced = {"window": (1, 1), **where}, {"dilation": (1, 1), **where}
    no_pixels = zeros(rows, 0, 1, 1)

    def pooled_in_passing(x, kernel):
        return apply("pool", apply("conv", x, kernel, **spaced), mode="max", **pooling)

    results = [
        compute("exp", flat),
        compute("softmax", flat),
        compute("cumsum", flat, axis=1),
        compute("sum", zeros(rows, 3, 0), axes=(1,), keepdims=False),
        compute("take", zeros(rows, 3, 0), np.array([1]), axis=1),
        compute("matmul", zeros(rows, 0, 0), zeros(rows, 0, 2)),
        compute("conv", no_pixels, kernel, **spaced),
        evaluate(pooled_in_passing, no_pixels, kernel),
        compute("conv_transpose", no_pixels, kernel, size=(None, None), **spaced),
        compute("pool", images, mode="avg", **pooling),
        compute("pool_gradient", images, images, images, mode="max", **pooling),
    ]
    assert [(len(y), y.size) for y in results] == [(rows, 0)] * len(results)
    y, _ = rnn(Stack("rnn_tanh", 1, 1), zeros(0, rows, 1), zeros(4), [zeros(1, 0, 1)], None)
    assert y.shape == (0, rows, 1)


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
    stack = Stack("gru", 20, 70)
    x, params, states, lengths = random_rnn(np.random.default_rng(0), stack, 30, 20)

    def run(scale):
        return rnn(stack, x * scale, params, states, lengths)[0]

    expected = [run(scale) for scale in range(40)]
    with ThreadPoolExecutor(6) as callers:
        for actual, wanted in zip(callers.map(run, range(40)), expected, strict=True):
            assert_same_bits(actual, wanted)


def test_the_gil_is_released():
    x, stop, gave_up = K.placeholder((None,)), threading.Event(), []
    function, given = K.function(x, K.sin(x)), np.full(2**20, 1, "f4")
    function(given[:1])

    def work():
        for _ in range(100):
            function(given)
            if stop.is_set():
                return
        gave_up.append(True)

    before = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so only a release lets this thread run before `work` gives up
    try:
        worker = threading.Thread(target=work)
        worker.start()
        stop.set()
        worker.join()
    finally:
        sys.setswitchinterval(before)
    assert not gave_up


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_child_forked_in_mid_call_starts_its_own_threads():
    script = """
        import os, signal, threading
        import numpy as np
        from nnops import backend as K

        a = np.random.default_rng(0).random((300, 300), np.float32)
        x = K.placeholder(a.shape)
        function = K.function(x, x @ x @ x)  # which needs scratch memory
        expected = function(a)

        def keep_busy():
            while True:
                function(a)

        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(10):
            if not (child := os.fork()):
                signal.alarm(60)
                same = np.array_equal(function(a), expected)
                os._exit(len(os.listdir("/proc/self/task")) if same else 99)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(script, NNOPS="threads=3").split() == ["3"] * 10


def test_denormals_are_kept_and_the_callers_mode_is_restored(restores_float_mode):
    nnops.configure(threads=4)
    a, identity = randn(200, 200) * 1e-40, np.eye(200, dtype="f4")
    flush_denormals()
    assert_same_bits(compute("matmul", a, identity), a)
    assert a.view("u4").all() and not (a * 1).any()

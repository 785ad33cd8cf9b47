"""The memory that the exact engine takes, as the system counts it, each in a new process."""

import sys
import textwrap

import pytest
from support import require_engine, run_python

pytestmark = pytest.mark.skipif(not sys.platform.startswith("linux"), reason="reads /proc")

START = """
import re
import numpy as np
from nnops import backend as K
from nnops.graph import apply

def memory(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

def growth(function, small, large):
    function(small)
    before = memory("VmHWM")
    result = function(large)
    return (memory("VmHWM") - before) / result.nbytes
"""


def printed(script):
    require_engine("exact")
    return run_python(START + textwrap.dedent(script), NNOPS="threads=2,engine=exact")


def test_intermediate_values_are_freed_early():
    script = """
        x = y = K.placeholder((None,))
        for _ in range(50):
            y = K.tanh(y)[::-1] + 1  # the reversal keeps these from being fused
        given = np.ones(4_000_000, "f4")
        print(growth(K.function(x, y), given[:1], given))
    """
    assert float(printed(script)) < 3.5  # two in scratch memory, and the result


def test_convolution_needs_little_scratch():
    script = """
        x, kernel = K.placeholder((1, None, None, 8)), K.ones((9, 9, 8, 8))
        y = apply("conv", x, kernel, strides=(1, 1), padding="same", dilation=(1, 1))
        image = np.ones((1, 600, 600, 8), "f4")
        print(growth(K.function(x, y), image[:, :1, :1], image))
    """
    assert float(printed(script)) < 1.5  # all windows at once would be 81


def test_inference_keeps_no_gate_history():
    script = """
        x = K.placeholder((None, None, 4))
        given = np.ones((2, 100_000, 4), "f4")
        print(growth(K.function(x, K.cudnn_rnn(x, 32, "lstm")[0]), given[:, :1], given))
    """
    assert float(printed(script)) < 1.1


def test_calls_failures_and_dropped_functions_leak_nothing():
    script = """
        import contextlib, gc, sys, nnops

        def work():
            x, at = K.placeholder((None, None, 4)), K.placeholder((None,), "int32")
            w, u = K.variable(np.ones((300, 300))), K.variable(np.ones((300, 300)))
            wide = K.sum(K.cast(w[0], "float64"))
            y = K.cudnn_rnn(x, 3, "gru")[0] * K.cast(wide, "float32")
            rows = apply("take", w.T + u @ u[:, :1], at, axis=0)
            step = K.function([x, at], [K.gradients(y, x), rows], [(w, w.T)])
            for turn in range(40):
                with contextlib.suppress(nnops.ShapeError):
                    step(np.ones((2, 3, 4), "f4"), [0] * 99 + [-(turn % 4 == 3)])

        def held(rounds):
            for _ in range(rounds):
                work()
            gc.collect()
            return np.array([memory("VmRSS"), sys.getallocatedblocks()])

        before = held(5)
        print(*held(15) - before)
    """
    resident, objects = map(int, printed(script).split())
    assert resident < 3_000_000 and objects < 300  # one matrix of each round would be 5 MB

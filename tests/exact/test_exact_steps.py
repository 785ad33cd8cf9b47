"""A step assigns all or nothing, whatever stops it and whoever else is looking."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import require_engine, run_python

from nnops import backend as K


@pytest.fixture(autouse=True)
def on_exact():
    require_engine("exact")


def counters(size):
    """A step that adds 1 to variables: in place, into new memory, and of unknown size."""
    variables = [K.variable(np.zeros(size)) for _ in range(3)]
    variables += [K.variable(0), K.Variable(np.zeros(size, "f4"), K.placeholder((None,)).spec)]
    updates = [(v, (v[::-1] if v is variables[1] else v) + 1) for v in variables]
    return K.function([], [], updates), variables


def counts(arrays):
    return {float(extreme) for array in arrays for extreme in (array.min(), array.max())}


@pytest.mark.parametrize("size", [1, 100_000])
def test_ctrl_c_at_any_moment_assigns_all_or_nothing(size):
    step, variables = counters(size)
    step()
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 5e-4, 300):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    step()
            assert len(counts(map(K.get_value, variables))) == 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_threads_may_train_call_and_read_at_once():
    step, variables = counters(20_000)
    x = K.placeholder((1, 1))
    look = K.function(x, [x @ variables[0][None], *variables])  # the product's weights are cached

    def work(turn):
        if turn % 3 == 0:
            return step()
        return look([[1]]) if turn % 3 == 1 else [K.get_value(variables[0])]

    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(5) as threads:
            seen = list(threads.map(work, range(900)))
    finally:
        sys.setswitchinterval(before)
    assert all(len(counts(arrays)) <= 1 for arrays in seen)  # none mixes two steps' values
    assert counts(look([[1]])) == {300}


def test_arrays_that_were_handed_out_never_change():
    w = K.variable(given := np.zeros(4, "f4"))
    step, read = K.function([], w, [(w, w + 1)]), K.function([], w)
    arrays = [[step(), K.get_value(w) - 1, read() - 1] for _ in range(3)]
    kept = [K.get_value(w), read(), step()]
    K.set_value(w, given)
    step()
    assert [counts(each) for each in (*arrays, kept, [given])] == [{0}, {1}, {2}, {3}, {0}]


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="needs RLIMIT_AS and /proc")
def test_running_out_of_memory_assigns_nothing():
    script = """
        import re, resource, time
        import numpy as np
        from nnops import backend as K

        x, a, b = K.placeholder((None,)), K.variable(np.zeros(2**20)), K.variable(np.zeros(2**20))
        outer = K.relu(x[:, None] * x)
        step = K.function(x, outer.T + 1, [(a, a + 1), (b, b[::-1] + K.max(outer))])
        step([1])
        time.sleep(0.2)  # glibc aborts if a thread that is still starting gets no memory.
        used = 1024 * int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1])
        _, most = resource.getrlimit(resource.RLIMIT_AS)
        for megabytes in range(0, 120, 4):
            resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), most))
            try:
                done = step(np.ones(2048, "f4")).size > 0
            except MemoryError:
                done = False
            resource.setrlimit(resource.RLIMIT_AS, (most, most))
            print(int(done), *{int(f(K.get_value(v))) for v in (a, b) for f in (np.min, np.max)})
    """
    printed = run_python(script, NNOPS="engine=exact,threads=2")
    done, assigned = np.array([line.split() for line in printed.splitlines()], int).T
    assert (done[0], done[-1]) == (0, 1)
    assert assigned.tolist() == (1 + done.cumsum()).tolist()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_child_forked_while_a_thread_trains_can_use_its_variables():
    script = """
        import os, signal, threading
        import numpy as np
        from nnops import backend as K

        w = K.variable(np.zeros(2**20))
        step = K.function([], [], [(w, w + 1)])
        step()

        def train():
            while True:
                step()

        threading.Thread(target=train, daemon=True).start()
        for _ in range(5):
            if not (child := os.fork()):
                signal.alarm(60)
                step()
                os._exit(int(np.ptp(K.get_value(K.variable(K.get_value(w))))))
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(script, NNOPS="engine=exact").split() == ["0"] * 5

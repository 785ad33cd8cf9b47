"""Threads, forks, memory and growth. Work is counted in calls and bytes, never timed."""

import cProfile
import gc
import os
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same_bits, randn, run_python

from nnops import ArchiveError
from nnops import nnet as N

X = randn(4, 5, 3)


def built():
    model = N.Sequence([N.GRU(4), N.Dense(2)])
    model(X)
    return model


@pytest.mark.parametrize("has_preadv", [True, False])
def test_threads_share_a_lazy_model_from_its_first_call(tmp_path, monkeypatch, has_preadv):
    if not has_preadv:
        monkeypatch.delattr(os, "preadv", raising=False)
    model, start = built(), threading.Barrier(4)
    loaded = N.deserialize(N.serialize(model, tmp_path / "m"), force_restore_vars=False)
    inputs = [randn(1 + i, 2 + i, 3, seed=i) for i in range(4)]

    def call(x):
        start.wait()
        return [loaded(x) for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(inputs, pool.map(call, inputs), strict=True):
            assert_same_bits(results, [model(x)] * 50)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_forked_workers_share_a_lazy_model(tmp_path):
    model = built()
    N.serialize({"model": model, "x": X, "y": model(X)}, tmp_path / "m")
    code = """
        import multiprocessing, sys
        from nnops import nnet as N
        saved = N.deserialize("m", force_restore_vars=False)
        def is_right(_):
            return saved["model"](saved["x"]).tobytes() == saved["y"].tobytes()
        for _ in range(2):  # before the parent has run it, and after
            with multiprocessing.get_context("fork").Pool(3) as pool:
                print(all(pool.map(is_right, range(6), 1)), is_right(0))
        print("tensorflow" not in sys.modules)
    """
    assert run_python(code, cwd=tmp_path).split() == ["True"] * 5


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_ten_thousand_calls_and_a_thousand_loads_do_not_grow(tmp_path):
    N.serialize(built(), tmp_path / "m")
    code = """
        import gc, os, sys
        import numpy as np
        from nnops import nnet as N
        def usage():
            gc.collect()
            sys._clear_type_cache()  # it keeps up to 4,096 attribute names, by their addresses
            resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            return np.array([resident, sys.getallocatedblocks(), len(os.listdir("/proc/self/fd"))])
        model, x = N.deserialize("m"), np.ones((8, 5, 3), "float32")
        def call(i):
            model(x[: 1 + i % 8])
        def load(i):
            loaded = N.deserialize("m", force_restore_vars=i % 2)
            if i % 5 == 0:
                loaded(x)
        for step, count in ((call, 10_000), (load, 1_000)):
            for i in range(100):
                step(i)
            before = usage()
            for i in range(count):
                step(i)
            print(*usage() - before)
    """
    for line in run_python(code, cwd=tmp_path).splitlines():
        resident, blocks, descriptors = map(int, line.split())
        assert resident < 2**21 and blocks < 100 and descriptors == 0


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_file_and_the_model_go_without_waiting_for_the_collector(tmp_path):
    path = N.serialize(built(), tmp_path / "m")
    (tmp_path / "bad").write_bytes(path.read_bytes()[:-1] + b"!")
    gc.collect()
    gc.disable()
    try:
        before = len(os.listdir("/proc/self/fd"))
        forced, lazy = N.deserialize(path), N.deserialize(path, force_restore_vars=False)
        with pytest.raises(ArchiveError):
            N.deserialize(tmp_path / "bad")
        assert len(os.listdir("/proc/self/fd")) == before + 1
        N.serialize([forced, lazy])  # which reads the last value
        assert len(os.listdir("/proc/self/fd")) == before
        weight = weakref.ref(forced[1].W)
        del forced
        assert weight() is None
    finally:
        gc.enable()


def peak(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_no_tensor_is_copied_to_save_and_each_is_held_once_to_load(tmp_path):
    model, path, size = N.Dense(4096, W_init=0.5), tmp_path / "m", 2**26
    model(np.ones((1, 4096), np.float32))
    assert peak(lambda: N.serialize(model, path)) < 0.05 * size
    with path.open("wb") as file:
        assert peak(lambda: N.serialize(model, file)) < 0.05 * size
    assert peak(lambda: N.serialize(model)) < 1.05 * size
    assert peak(lambda: N.deserialize(path, force_restore_vars=False)) < 0.05 * size
    assert size < peak(lambda: N.deserialize(path)) < 1.05 * size
    with path.open("rb") as file:
        assert peak(lambda: N.deserialize(file)) < 1.3 * size


def calls_by_stage(length):
    counts = []

    def counted(action):
        profile = cProfile.Profile()
        result = profile.runcall(action)
        counts.append(sum(entry.callcount for entry in profile.getstats()))
        return result

    identity = np.eye(3, dtype=np.float32)
    model = counted(lambda: N.Sequence([N.Dense(3, identity, None) for _ in range(length)]))
    counted(lambda: model(X))
    counted(lambda: model(X[:1]))
    data = counted(lambda: N.serialize(model))
    loaded = counted(lambda: N.deserialize(data))
    assert_same_bits(counted(lambda: loaded(X)), X)
    return np.array(counts)


@pytest.mark.slow
def test_two_thousand_ops_build_run_save_and_load_in_linear_work():
    assert (calls_by_stage(2000) < 20.5 * calls_by_stage(100)).all()

"""Variables, errors and files, when the exact engine runs on a GPU."""

import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROOT, assert_same_bits, randn, run_python, script_arguments

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops import training
from nnops.errors import NNOpsError
from nnops.graph import apply

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("exact_gpu")]

FAULTS = {
    "index": (lambda n: apply("take", K.constant(randn(3)), n, axis=0), [1, 7]),
    "negative index": (lambda n: apply("take", K.constant(randn(3)), n, axis=0), [-(2**40), 0]),
    "division": (lambda n: 6 // n, [1, 0]),
    "remainder": (lambda n: 6 % n, [0, 1]),
    "lengths": (lambda n: K.cudnn_rnn(K.ones((2, 3, 4)), 5, "gru", lengths=n)[0], [1, 10**9]),
    "size": (lambda n: apply("reshape", K.ones((2,)), n[1], shape=(None,)), [1, 3]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_bad_input_gives_the_cpus_error_and_assigns_nothing(fault):
    build, bad = FAULTS[fault]
    errors = []
    for device in "cpu", "gpu":
        nnops.configure(device=device)
        n, count = K.placeholder((2,), "int64"), K.variable(np.zeros(3))
        step = K.function([n], build(n), [(count, count + 1)])
        with pytest.raises(NNOpsError) as caught:
            step(bad)
        errors.append((caught.type, str(caught.value)))
        assert K.get_value(count).tolist() == [0, 0, 0]
        step([1, 2])
        assert K.get_value(count).tolist() == [1, 1, 1]
    assert errors[0] == errors[1]


def test_a_lack_of_memory_assigns_nothing_and_leaves_the_card_usable():
    x, count = K.placeholder((None,)), K.variable(0.0)
    step = K.function([x], K.max(x[:, None] @ x[None]), [(count, count + 1)])
    assert step(np.ones(3)) == 1
    with pytest.raises(MemoryError, match="nothing was assigned"):
        step(np.ones(10**6))
    assert (step(np.full(3, 2)), K.get_value(count)) == (4, 2)


def test_a_size_from_data_that_was_too_large_does_not_fail_later_calls():
    n = K.placeholder((), "int64")
    total = K.function([n], K.sum(K.arange(n)))
    assert total(5) == 10
    with pytest.raises(MemoryError):
        total(2**40)
    assert (total(5), total(7)) == (10, 21)


def test_recordings_are_kept_while_they_fit_in_their_share_of_the_card(monkeypatch):
    from nnops.engines.exact.cuda import executable

    made, record = [], executable.Recording
    monkeypatch.setattr(executable, "Recording", lambda *given: made.append(1) or record(*given))
    for share, recorded in (1 / 8, 100), (0, 200):
        monkeypatch.setattr(executable, "_SHARE_OF_CARD", share)
        made.clear()
        double = K.function([x := K.placeholder((None,))], 2 * x)
        for n in [*range(1, 101)] * 2:
            assert double(np.ones(n)).tolist() == [2] * n
        assert len(made) == recorded


def test_auto_takes_the_card_where_no_framework_can():
    script = """
        import sys
        sys.modules.update(tensorflow=None, torch=None)
        from nnops import backend as K
        x = K.placeholder(())
        slope = K.function([x], K.gradients(x * x, x))
        print(slope(3), *slope.implementation.values())
    """
    assert run_python(script, NNOPS="gpu", PYTHONWARNINGS="error") == "6.0 exact gpu\n"


def test_sizes_that_come_from_data_are_recorded_once(monkeypatch):
    from nnops.engines.exact.cuda import executable

    made, record = [], executable.Recording
    monkeypatch.setattr(executable, "Recording", lambda *given: made.append(1) or record(*given))
    x, n, total = K.placeholder((6,)), K.placeholder((2,), "int64"), K.variable(0.0)
    spread = x * K.cast(K.arange(n[0]), "float32")[:, None]
    y = K.sum(spread, 0) * K.cast(K.arange(n[1]), "float32")[:, None]
    step = K.function([x, n], y, [(total, total + 1)])
    pairs = [(2, 3), (2, 3), (2, 5), (4, 3), (2, 3), (900, 1 << 17), (2, 5), (0, 0), (4, 3), (4, 5)]
    for seed, (a, b) in enumerate(pairs):
        values = np.arange(6, dtype=np.float32) + seed
        wanted = values * sum(range(a)) * np.arange(b, dtype=np.float32)[:, None]
        assert_same_bits(step(values, [a, b]), wanted)
    assert (len(made), K.get_value(total)) == (len(set(pairs)), len(pairs))


def test_processes_share_the_card(tmp_path):
    """Blocks wait for each other in these two RNNs, and must do so while others use the card."""
    script = """
        import hashlib, pathlib, sys, time
        import numpy as np
        from nnops import nnet as N
        model = N.Sequence([N.LSTM(512), N.GRU(100)])
        x = np.random.default_rng(0).standard_normal((24, 40, 16), np.float32)
        found, (folder, name, peers) = {model(x).tobytes()}, sys.argv[1:]
        pathlib.Path(folder, name).touch()
        while len(list(pathlib.Path(folder).iterdir())) < int(peers):
            time.sleep(0.01)
        found.update(model(x).tobytes() for _ in range(200 * bool(int(peers))))
        print([hashlib.sha256(y).hexdigest() for y in found])
    """
    run = functools.partial(run_python, script, tmp_path, NNOPS="gpu,engine=exact")
    with ThreadPoolExecutor(3) as pool:
        printed = set(pool.map(run, "abc", "333"))
    assert printed == {run("a", 0, NNOPS="engine=exact")}


def test_a_new_value_reaches_packed_weights():
    x, w = K.placeholder((None, 4)), K.variable(np.eye(4))
    apply_w, double = K.function([x], x @ w), K.function([], [], [(w, 2 * w)])
    assert_same_bits(apply_w(randn(3, 4)), randn(3, 4))
    double()
    assert_same_bits(apply_w(randn(3, 4)), 2 * randn(3, 4))
    K.set_value(w, -np.eye(4))
    assert_same_bits(apply_w(randn(3, 4)), -randn(3, 4))


def test_a_state_follows_the_size_of_the_batch():
    found = []
    for device in "cpu", "gpu":
        nnops.configure(device=device, seed=0)
        rnn = N.LSTM(7, stateful=True)
        for rows in 3, 200, 3:
            rnn.reset_states()
            found += [rnn(randn(rows, 2, 5, seed=seed)) for seed in range(3)]
    for on_cpu, on_gpu in zip(found[:9], found[9:], strict=True):
        assert_same_bits(on_gpu, on_cpu)


def test_threads_take_turns():
    x, count = K.placeholder((None,)), K.variable(0.0)
    step = K.function([x], x + 1, [(count, count + 1)])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: step(np.full(n % 5, n)).tolist(), range(200)))
    assert found == [[n + 1] * (n % 5) for n in range(200)]
    assert K.get_value(count) == 200


def test_memory_is_freed_with_its_function():
    from cuda.bindings import driver

    from nnops.kernels.cuda.device import first_device

    def free_bytes():
        gc.collect()
        with first_device():
            return driver.cuMemGetInfo()[1]

    x = K.placeholder((None,))
    function = K.function([x], K.max(K.max(x[:, None] @ x[None], 1)))
    function(np.ones(1 << 16))
    held = free_bytes()
    del function
    assert free_bytes() - held > 1 << 33


def test_a_run_moves_between_gpu_and_cpu_through_checkpoints(tmp_path):
    def train(path, devices):
        for epochs, device in enumerate(devices, 1):
            nnops.configure(device=device, seed=0)
            X, Y = K.placeholder((None, 6, 3)), K.placeholder((None, 2))
            model = N.Sequence([N.LSTM(9, return_sequences=False), N.Dropout(0.2), N.Dense(2)])
            training.train(
                *(X, Y, model(X), (randn(40, 6, 3), randn(40, 2))),
                **{"objectives": K.losses.mean_squared_error, "batch_size": 16, "verbose": 0},
                **{"epochs": epochs, "checkpoint": path, "resume": True},
            )
        return np.concatenate([K.get_value(v).ravel() for v in model.parameters])

    moved = train(tmp_path / "moved", ["gpu", "cpu", "gpu"])
    assert_same_bits(moved, train(tmp_path / "unbroken", ["cpu"] * 3))


def test_a_file_packed_on_the_gpu_unpacks_on_the_cpu(tmp_path):
    text = (ROOT / "README.md").read_bytes()[:2000]
    (tmp_path / "text").write_bytes(text)
    _, script = script_arguments(ROOT / "examples" / "compress.py")
    on_gpu = {"NNOPS": "gpu", "PYTHONWARNINGS": "error"}
    assert "(gpu)" in run_python(script, "pack", "text", "packed", cwd=tmp_path, **on_gpu)
    run_python(script, "unpack", "packed", "again", cwd=tmp_path, NNOPS="engine=exact")
    assert (tmp_path / "again").read_bytes() == text

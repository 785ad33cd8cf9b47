"""Data that draws from the global generators resumes to the same bits from any step."""

import functools
import random
import signal
import sys

import numpy as np
import pytest
from training_support import AtBatch

from nnops import backend as K
from nnops import training

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ROWS = np.arange(6, dtype=np.float32)


def numpy_noise():
    def batches():
        for rows in np.random.permutation(ROWS).reshape(3, 2):
            yield rows + np.random.rand()

    return batches


def shuffled_in_place():
    rows = ROWS.tolist()

    def batches():
        random.shuffle(rows)
        return (np.array(rows[i : i + 2]) for i in (0, 2, 4))

    return batches


def shuffle_buffer():
    def batches():
        waiting = list(ROWS.reshape(3, 2))
        while waiting:
            yield waiting.pop(np.random.randint(len(waiting)))

    return batches


def loader(**options):
    torch = pytest.importorskip("torch")
    return torch.utils.data.DataLoader(ROWS, batch_size=2, **{"shuffle": True, **options})


def draw():
    torch = sys.modules.get("torch")
    return np.random.rand() + random.random() + (float(torch.rand(())) if torch else 0)


def run(make, path=None, callbacks=(), noisy=False, valid=True, freq=0.5):
    """A digest of the order of all that training saw, and the scores."""
    data = [make() for _ in range(3)]
    np.random.seed(0)
    random.seed(0)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)
    w, X = K.variable(0.0), K.placeholder((None,))
    update = K.function([X], w + 0, [(w, w * 0.75 + X[0] - X[1] / 3)])
    loop = training.MainLoop(verbose=0, allow_rollback=False).set_checkpoint(path)
    loop.set_train_task(lambda x: update(x + (draw() if noisy else 0)), data[0], 3)
    if valid:
        loop.set_valid_task(lambda x: x[0] * loop.valid_task.batch + draw(), data[1], freq)
        loop.set_eval_task(lambda x: x[0] * loop.eval_task.batch, data[2])
    loop.set_callbacks(callbacks).run(resume=True)
    return (K.get_value(w).tobytes(), loop.history) if loop.stop_reason == "finished" else None


def interrupt(task):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("make", [numpy_noise, shuffled_in_place, shuffle_buffer, loader])
def test_interrupted_after_every_batch(tmp_path, make, noisy):
    expected = run(make, noisy=noisy)
    with pytest.raises(ZeroDivisionError):  # which leaves only the checkpoint before the first step
        run(make, tmp_path / "m", AtBatch(2, lambda task: 1 / 0), noisy)
    while True:
        stop = training.LambdaCallback(batch_end=lambda t: t.name != "eval" and interrupt(t))
        if outcome := run(make, tmp_path / "m", stop, noisy):
            break
    assert outcome == expected
    assert run(make, noisy=noisy, valid=False)[0] == expected[0]


@pytest.fixture
def persistent():
    made = []

    def make(shuffle=True):
        made.append(loader(shuffle=shuffle, num_workers=1, persistent_workers=True))
        return made[-1]

    yield make
    for data in made:  # Left to the garbage collector, each waits five seconds for its worker.
        if data._iterator is not None:
            data._iterator._shutdown_workers()


@pytest.mark.parametrize("shuffle", [False, True])
def test_persistent_workers(tmp_path, persistent, shuffle):
    make = functools.partial(persistent, shuffle)
    assert run(make, tmp_path / "m", AtBatch(19, interrupt), noisy=True) is None
    assert run(make, tmp_path / "m", noisy=True) == run(make, noisy=True)


def test_a_callback_may_read_a_persistent_validation_loader(persistent):
    loop = training.MainLoop(verbose=0).set_train_task(np.mean, ROWS)
    loop.set_valid_task(np.mean, data := persistent())
    loop.set_callbacks(training.LambdaCallback(lambda: list(data), "train")).run()
    assert loop.valid_task.samples == len(ROWS)


def test_one_loader_with_persistent_workers_for_several_tasks(persistent):
    data = persistent()
    history = run(lambda: data, freq=1.0)[1]
    assert [len(history[task]["output_0"]) for task in history] == [3, 3, 1]
    with pytest.raises(ValueError, match="a loader of its own"):
        run(lambda: data)

"""Whole uses of the torch engine, whose replays must give the bits of eager steps."""

import gc

import numpy as np
import pytest
from support import assert_same_bits, randn

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops import training

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("torch_gpu"),
    pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning"),
]

from nnops.engines.torch import executable  # noqa: E402


@pytest.fixture
def check(monkeypatch):
    """Run a generator of arrays with captures and without. All are kept until both have ended."""

    def run(scenario):
        replays, compute = [], executable.CapturedStep.compute

        def counted(step, fed):
            replays.append(None)
            return compute(step, fed)

        monkeypatch.setattr(executable.CapturedStep, "compute", counted)
        nnops.configure(seed=5)
        found = list(scenario())
        assert replays
        monkeypatch.setattr(executable.CapturingFunction, "_capture", lambda *_: None)
        nnops.configure(seed=5)
        for value, expected in zip(found, scenario(), strict=True):
            assert np.isfinite(value).all()
            assert_same_bits(value, expected)

    return run


class Scale(N.NNOps):
    def _initialize(self):
        self.config.create_params(1.0, self.input_shape[-1:], "gain", roles=K.role.Weight)

    def _apply(self, X):
        return X * self.gain / K.cast(K.shape(X)[1], X.dtype)  # a size, which a capture fixes


class Network:
    """Odd widths, so that most variables and states start at unaligned addresses."""

    def __init__(self, model=None, stateful=False):
        rnn = N.LSTM(7, num_layers=2, dropout=0.2, h0_init=0.1, stateful=stateful)
        window = 1 if stateful else 3  # a wider one would forget its steps between calls
        layers = [N.Conv(3, window, pad="same"), rnn, Scale(), N.BatchNorm(), N.Dense(5)]
        self.model = N.Sequence(layers) if model is None else model
        self.X = K.placeholder((None, None, 5))
        y = self.model(self.X)
        self.loss = K.identity(K.mean(K.square(y - self.X)), "loss")
        self.predict = K.function(self.X, y, training=False)

    def trainer(self, optimizer=None, **options):
        updates = (optimizer or K.optimizers.Adam(0.01)).minimize(self.loss)
        return K.function(self.X, self.loss, updates, **{"training": True, **options})


def calls(*functions, batch=3, time=4):
    return [run(randn(batch, time, 5, seed=seed)) for seed in range(3) for run in functions]


def test_values_set_between_replays(check):
    def scenario():
        network, optimizer = Network(), K.optimizers.Adam(0.01)
        step = network.trainer(optimizer)
        variables = [*network.model.variables, *optimizer.variables]
        start = K.get_value(variables)
        first = calls(step, network.predict)
        K.set_value(variables, start)  # while the last update may still be running
        for a, b in zip(first, calls(step, network.predict), strict=True):
            assert_same_bits(a, b)
        K.set_value(optimizer.lr, 0.1)
        yield from [*first, *calls(step, network.predict), *K.get_value(variables)]

    check(scenario)


def test_steps_on_the_cpu_between_replays(check):
    def scenario():
        network = Network()
        step = network.trainer()
        for device in "gpu", "cpu", "gpu":
            nnops.configure(device=device)
            yield from calls(step, network.predict)
            yield K.eval(network.loss, {network.X: randn(3, 4, 5)}, engine="exact")

    check(scenario)


def test_variables_that_another_function_moves(check):
    """With dropout an RNN has a buffer for each layer, and without it one for all."""

    def scenario():
        network = Network()
        functions = [network.predict]
        for drops in True, False, True:
            yield from calls(*functions)
            functions.append(network.trainer(training=drops))
            torch.cuda.empty_cache()
        yield from calls(*functions)

    with pytest.warns(RuntimeWarning, match="compiled in inference mode"):
        check(scenario)


def test_carried_state_through_resets_and_other_batch_sizes(check):
    def scenario():
        network = Network(stateful=True)
        step = network.trainer()
        for batch in 3, 5, 3, 2:
            yield from calls(step, network.predict, batch=batch)
            network.model.reset_states(rows=[1])
            yield from calls(step, batch=batch, time=2)
            yield from K.get_value(network.model[1].states)
            network.model.reset_states()

    check(scenario)


@pytest.mark.parametrize("frozen", [[1], [0, 1], [3, 4]], ids=str)
def test_a_loaded_model_with_a_traced_op_and_frozen_layers(check, frozen):
    def scenario():
        model = N.deserialize(N.serialize(Network().model))
        for position in frozen:
            model[position].trainable = False
        before = K.get_value(model[frozen[0]].parameters)
        network = Network(model)
        yield from calls(network.trainer(), network.predict)
        for a, b in zip(before, K.get_value(model[frozen[0]].parameters), strict=True):
            assert_same_bits(a, b)

    check(scenario)


def test_evicted_captures_harm_no_others(check, monkeypatch):
    monkeypatch.setattr(executable, "CAPTURES_PER_FUNCTION", 2)

    def scenario():
        network = Network()
        step = network.trainer()
        for time, rounds in (2, 1), (3, 1), (5, 6):
            for _ in range(rounds):
                yield from calls(step, network.predict, time=time)
        gc.collect()
        torch.cuda.empty_cache()
        for time in 2, 3, 5:
            yield from calls(step, network.predict, time=time)

    check(scenario)


def test_the_main_loop_stopped_resumed_and_rolled_back(check, tmp_path_factory):
    def run(path, epochs):
        nnops.configure(seed=5)
        network, loop = Network(), training.MainLoop(8, shuffle_level=2, verbose=0)
        loop.set_train_task(network.trainer(), randn(28, 4, 5), epochs)
        scores = [3, 1, 4, 2, 5]
        loop.set_valid_task(
            lambda x: {"y": network.predict(x).mean(), "score": scores[loop.valid_task.epoch]},
            randn(8, 4, 5, seed=1),
        )
        loop.set_checkpoint(path, network.model)
        loop.set_callbacks([training.EarlyStopPatience("valid", "score", patience=9, mode="min")])
        loop.run(resume=True)
        assert loop.best_step < loop.step
        return [*calls(network.predict), *K.get_value(network.model.variables)]

    def scenario():
        folder = tmp_path_factory.mktemp("runs")
        run(folder / "broken", 3)
        for a, b in zip(run(folder / "broken", 5), run(folder / "whole", 5), strict=True):
            assert_same_bits(a, b)
            yield a

    check(scenario)


@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_a_gradient_penalty_through_an_rnn(check, mode):
    def scenario():
        X = K.placeholder((None, None, 5))
        y = K.cudnn_rnn(X, 7, mode, 2, is_bidirectional=True)[0]
        loss = K.mean(K.square(K.gradients(y, X) - 1))
        step = K.function(X, loss, K.optimizers.SGD(0.1).minimize(loss))
        yield from calls(step)
        assert step.implementation["rnn"] == "cudnn, loop"

    check(scenario)


def test_no_gradient_waits_for_the_device(check):
    """One that did would fail its capture, with a warning."""
    names = "exp expm1 log log1p sqrt tanh sigmoid erf sin cos floor round abs sign relu softmax"

    def scenario():
        X = K.placeholder((None, None, 5))
        a, b = K.exp(X), K.sigmoid(X[::-1]) + 1
        terms = [
            *(getattr(K, name)(a) for name in [*names.split(), "log_softmax"]),
            *(a**b, a % b, a // b, a / b, K.maximum(a, b), K.minimum(a, b), K.where(a > b, a, b)),
            *(K.max(a, 1), K.min(a), K.cumsum(a, axis=1), K.take(a, K.argmax(b[0], 1), axis=2)),
            *(N.Pool(mode=mode)(a) for mode in ("max", "avg")),
            *(N.TransposeConv(3, 3, 2)(a), K.reverse_sequence(a, [4, 0, 2])),
            a * K.random_normal(K.shape(a)),
        ]
        yield from calls(K.function(X, K.gradients(sum(map(K.sum, terms)), X)))

    check(scenario)


def test_updates_of_every_dtype_and_layout():
    starts = [np.array([[2**53 + 1, 0], [3, 2**31 + 7]]).astype(t) for t in ("?", "u1", "i4", "i8")]
    starts += [randn(2, 2).astype(t) / 3 for t in ("f2", "f4", "f8")] + [randn(0, 0)]
    kept, turned = ([K.variable(x, x.dtype) for x in starts] for _ in range(2))
    pairs = list(zip(kept, turned, strict=True))
    step = K.function([], [], [[(a, b), (b, a.T)] for a, b in pairs])
    for _ in range(6):
        step()
    assert step.implementation["step"] == "captured"
    for variable, start in zip([*kept, *turned], starts * 2, strict=True):
        assert_same_bits(K.get_value(variable), start.T)

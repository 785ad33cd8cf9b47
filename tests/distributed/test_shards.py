"""`shards=` in one process. test_distributed_training.py shows that workers get the same bits."""

import loop_scenarios
import numpy as np
import pytest
import shard_scenarios
import step_scenarios
from support import assert_same_bits, randn, require_engine

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops import training as T
from nnops.graph.traversal import leaves


@pytest.fixture(autouse=True)
def alone(monkeypatch, tmp_path):
    require_engine("exact")
    monkeypatch.delenv("TF_CONFIG", raising=False)
    monkeypatch.chdir(tmp_path)
    nnops.configure(engine="exact")


def sharded(function, shards=3):
    return T.join_cluster().function(function, shards)


def assert_like_the_whole(build):
    split, whole = step_scenarios.run(build, sharded), step_scenarios.run(build)
    for key in ("outputs", "values"):
        for one, other in zip(leaves(split[key]), leaves(whole[key]), strict=True):
            np.testing.assert_allclose(one, other, rtol=0, atol=1e-5, strict=True)
    return split


@pytest.mark.parametrize("name", [n for n in step_scenarios.SCENARIOS if "tensorflow" not in n])
def test_a_sharded_step_equals_the_whole_one(name):
    assert_like_the_whole(step_scenarios.SCENARIOS[name])


@pytest.mark.parametrize(
    "name", ["scan_with_a_counter", "branches_in_a_while_loop", "scan_that_mixes_rows"]
)
def test_a_loop_is_gathered_only_if_its_body_mixes_rows(name):
    warnings = assert_like_the_whole(getattr(step_scenarios, name))["warnings"]
    assert ["scan may mix the rows" in warning for warning in warnings] == [True] * ("mix" in name)


@pytest.mark.parametrize("engine", ["tensorflow", "torch"])
def test_the_other_engines_take_shards(engine):
    require_engine(engine)
    nnops.configure(engine=engine)
    found = assert_like_the_whole(step_scenarios.stateful_rnn)
    assert found["implementation"]["engine"] == engine


def test_raw_tensorflow_functions_take_shards():
    require_engine("tensorflow")
    assert_like_the_whole(step_scenarios.tensorflow_functions)


def test_shards_do_not_change_which_engine_auto_takes():
    require_engine("tensorflow")
    nnops.configure(engine="auto")
    x = K.placeholder((None, 2))
    assert sharded(K.function([x], K.gradients(K.sum(x * x), x))).engine == "tensorflow"
    assert sharded(K.function([x], K.sum(x))).engine == "exact"


@pytest.mark.parametrize("rows", [0, 2, 5, 23])
def test_shards_are_added_one_by_one_from_the_first(rows):
    x, w = K.placeholder((None, 64)), K.variable(randn(64))
    whole = K.function([x], [K.sum(x, axis=0), K.gradients(K.sum(K.tanh(x * w)), w)])
    batch = randn(rows, 64) * 3
    parts = [whole(batch[rows * i // 4 : rows * (i + 1) // 4]) for i in range(4)]
    for found, (a, b, c, d) in zip(sharded(whole, 4)(batch), zip(*parts, strict=True), strict=True):
        assert_same_bits(found, ((a + b) + c) + d)


def test_rows_come_back_bit_for_bit():
    x = K.placeholder((None, 2))
    batch = np.array([[0, 1e-42], [-0.0, np.inf], [2, -3]], np.float32)
    negated, signs = sharded(K.function([x], [-x, x > 0]), 5)(batch)
    assert_same_bits(negated, -batch)
    assert_same_bits(signs, batch > 0)


def test_each_shard_has_its_own_draws():
    (per_row, shared, steps), later = step_scenarios.run(step_scenarios.dropout, sharded)["outputs"]
    assert len(np.unique([*per_row, *later[0]], axis=0)) == 8
    assert len(np.unique(np.reshape([steps, later[2]], (16, -1)), axis=0)) == 16
    assert len(np.unique(shared, axis=0)) == 1 and 0 < np.mean(shared == 0) < 1


def stopped(name, **options):
    stop = loop_scenarios.at_step(3, T.MainLoop.stop)
    return shard_scenarios.noisy(0, name, stop, epochs=1, **options)


def test_one_shard_is_the_whole_batch():
    assert stopped("one", shards=1)["file"] == stopped("none")["file"]
    assert shard_scenarios.noisy(0, "none", epochs=1, shards=1)["started"] == 3


def test_a_resumed_run_keeps_its_shards():
    unbroken = shard_scenarios.noisy(0, "unbroken", epochs=1, shards=2)
    stopped("run", shards=2)
    for other in (1, 3):
        refusal = shard_scenarios.refusal(0, "run", shards=other)
        assert f"written with shards=2, and this run has shards={other}" in refusal
    resumed = shard_scenarios.noisy(0, "run", epochs=1)
    assert resumed["started"] == 3 and resumed["file"] == unbroken["file"]
    assert shard_scenarios.noisy(0, "whole", epochs=1)["file"] != unbroken["file"]
    assert "written without shards" in shard_scenarios.refusal(0, "whole", shards=2)


def fitted(loss, targets, shards):
    nnops.configure(seed=1)
    rows = [randn(4 + i % 3, 3, seed=i) for i in range(12)]
    rate = K.schedules.warmup_cosine(0.1, 1, 4)
    optimizer = K.optimizers.EMA(K.optimizers.SGD(rate, accumulate=2, clipnorm=1.0), 0.5)
    model = N.Sequence([N.RNN(N.GRUCell(2)), N.Dense(3)])
    options = {"metrics": [] if loss == "ctc" else ["f1", "auc"], "batch_size": 4, "valid": 0.25}
    y = list(map(targets, rows))
    loop = T.fit(model, rows, y, loss=loss, optimizer=optimizer, shards=shards, **options)
    return leaves([loop.history, [K.get_value(variable) for variable in model.variables]])


@pytest.mark.filterwarnings("error::nnops.FallbackWarning")
@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        ("cross_entropy", lambda x: np.arange(len(x)) % 3),
        ("ctc", lambda x: np.arange(3, len(x) + 1) % 2 + 1),
    ],
    ids=["cross_entropy", "ctc"],
)
def test_fit_on_ragged_rows_with_accumulation(loss, targets):
    for one, other in zip(fitted(loss, targets, 3), fitted(loss, targets, None), strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=1e-5)


def python_loop(is_wrapped, **options):
    nnops.configure(seed=1)
    x = K.placeholder((None, 3))
    loss = K.mean(N.Dense(2)(x) ** 2)
    step = K.function([x], loss, K.optimizers.SGD(0.1).minimize(loss))
    loop = T.MainLoop(4, verbose=0, **options)
    step = loop.cluster.function(step) if is_wrapped else step
    return loop.set_train_task(lambda x: step(x), randn(8, 3)).set_checkpoint("run")


def test_python_code_must_shard_its_own_step():
    with pytest.warns(nnops.FallbackWarning, match="shards= has no effect"):
        python_loop(False, shards=2).run()
    python_loop(True, shards=2).run()
    with pytest.raises(nnops.ArgumentError, match="pass shards=2 to the loop"):
        python_loop(True).run(resume=True)
    assert python_loop(True, shards=2).run(resume=True).step == 2


@pytest.mark.parametrize("shards", [0, -1, 2.5, True, "2"])
def test_shards_are_counted_from_one(shards):
    with pytest.raises(nnops.NNOpsError, match="shards must be"):
        T.MainLoop(shards=shards)


def test_inputs_that_cannot_be_cut_are_refused():
    x, y, fixed = K.placeholder((None,)), K.placeholder((None,)), K.placeholder((4,))
    with pytest.raises(nnops.ShapeError, match="equally many rows"):
        sharded(K.function([x, y], K.sum(x) + K.sum(y)))(np.ones(3), np.ones(4))
    with pytest.raises(nnops.ShapeError, match="first axis is None"):
        sharded(K.function([fixed], K.sum(fixed)))(np.ones(4))

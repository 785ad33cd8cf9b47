"""Running graphs: feeds, updates, the training flag, variables and randomness."""

import copy
import gc
import weakref

import numpy as np
import pytest
from support import assert_same_bits, randn, require_engine, run_python

import nnops
from nnops import backend as K


def test_outputs_keep_their_structure(engine):
    x = K.placeholder((None,), name="x")
    assert isinstance(K.function(x, K.sum(x))([1, 2]), np.ndarray)
    assert K.function([x], [K.sum(x)])(x=[1, 2]) == [3]
    assert K.function([x], {"total": K.sum(x)})([1, 2]) == {"total": 3}


def test_reads_see_the_values_from_before_the_step(engine):
    a, b = K.variable(1.0), K.variable(2.0)
    swap = K.function([], [a, b], updates={a: b, b: a})
    assert [swap(), swap(), swap()] == [[1, 2], [2, 1], [1, 2]]
    assert K.get_value([a, b]) == [2, 1]


def test_eval_updates_before_and_after(engine):
    v = K.variable(1.0)
    assert K.eval(v, update_before=[(v, v * 10)], update_after=(v, v + 1)) == 10
    assert K.get_value(v) == 11


def test_results_and_values_are_the_callers_own(engine):
    source = np.ones(3, np.float32)
    v, x = K.variable(source), K.placeholder((3,))
    source += 1
    for result in [*K.function(x, [v, x, v[:2]], updates={v: x})(source), K.get_value(v)]:
        result += 5
    assert source.tolist() == [2, 2, 2]
    source += 1
    assert K.get_value(v).tolist() == [2, 2, 2]


def test_engines_see_each_others_writes():
    v = K.variable(0.0)
    steps = [
        K.function([], v, {v: v + 1}, engine=require_engine(e))
        for e in ("tensorflow", "torch", "exact")
    ]
    assert [step() for step in steps * 2] == [0, 1, 2, 3, 4, 5]
    K.set_value(v, 50)
    assert [step() for step in steps] == [50, 51, 52]


def test_a_failed_step_assigns_nothing(engine):
    v, index = K.variable(0.0), K.placeholder((), "int64")
    step = K.function(index, K.take(np.ones(2), index), {v: v + 1})
    with pytest.raises(IndexError):
        step(7)
    assert K.get_value(v) == 0


def test_an_update_of_the_wrong_size_assigns_nothing(engine):
    count, v, x = K.variable(0.0), K.variable(np.zeros(3)), K.placeholder((None,))
    with pytest.raises(nnops.ShapeError, match=r"update of .* has shape \(2,\)"):
        K.function(x, [], zip([count, v], [count + 1, x], strict=True))([1, 2])
    assert K.get_value(count) == 0


def test_an_update_never_drops_a_fraction():
    count = K.variable(0)
    with pytest.raises(nnops.DTypeError, match="K.cast"):
        K.function([], [], {count: count + 0.5})


def test_values_may_be_given_as_tensors():
    v = K.variable(K.ones((2,)) * 3)
    K.set_value(v, v * 2)
    assert K.get_value(v).tolist() == [6, 6]


def test_a_used_function_can_be_copied(engine):
    v = K.variable(1.0)
    step = K.function([], v, {v: v + 1})
    step()
    twin = copy.deepcopy(step)
    assert [twin(), twin(), step()] == [2, 3, 2]


def test_the_training_flag(engine):
    y = K.in_training(K.constant(1.0), 2.0)
    following, pinned = K.function([], y), K.function([], y, training=False)
    assert following() == 2
    K.set_training(True)
    assert (following(), pinned(), K.eval(y), K.eval(y, training=False)) == (1, 2, 1, 2)


def test_state_changes_happen_once_and_only_in_the_live_branch(engine):
    count = K.variable(0)
    y = K.in_training(K.with_updates(1.0, {count: count + 1}), 0.0)
    K.eval([y, y * 2], training=True)
    K.eval(y, training=False)
    assert K.get_value(count) == 1


def test_random_streams_advance_and_roll_back(engine):
    noise = K.random_normal((20000,), mean=1.0, std=2.0)
    (stream,) = K.ComputationGraph(noise).variables
    first, start, second = K.eval(noise), K.get_value(stream), K.eval(noise)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
    assert (first.mean(), first.std()) == pytest.approx((1, 2), abs=0.05)
    K.set_value(stream, start)
    assert_same_bits(K.eval(noise), second)


def test_dropout_keeps_the_mean(engine):
    y = K.eval(K.dropout(K.ones((200, 100)), 0.25), training=True)
    assert np.unique(y).tolist() == pytest.approx([0, 4 / 3])
    assert y.mean() == pytest.approx(1, abs=0.02)


def test_gradients(training_engine):
    w, unused, x = K.variable([1.0, 2.0]), K.variable([3.0]), K.placeholder((2,))
    hidden = w * x
    alias = K.in_training(hidden * 5, hidden)
    loss = K.sum(K.square(hidden) + alias + K.stop_gradient(w))
    found = K.eval(K.gradients(loss, [w, unused, hidden, alias]), {x: [3, 4]})
    assert [g.tolist() for g in found] == [[21, 68], [0], [7, 17], [1, 1]]


def test_any_tensor_can_be_fed():
    x = K.placeholder(())
    middle = x + 1
    assert K.eval(middle * 2, {middle: 10}) == 20


def test_a_ragged_feed_names_the_remedy():
    x = K.placeholder((None, None))
    with pytest.raises(nnops.ShapeError, match=r"not a rectangular array.*pad_sequences"):
        K.function(x, x + 1)([[1, 2], [3]])


def test_bad_feeds(engine):
    x, n = K.placeholder((None, 3), name="x"), K.placeholder((None,), "int32", name="n")
    with pytest.raises(nnops.ArgumentError, match="placeholder 'n' .* not fed"):
        K.function(x, [x, n])
    run = K.function([x, n], x * n[:, None])
    with pytest.raises(nnops.ArgumentError, match="takes 2 inputs"):
        run(randn(2, 3))
    with pytest.raises(nnops.ShapeError, match=r"'x' \(None, 3\).*shape \(2, 4\)"):
        run(randn(2, 4), [1, 2])
    with pytest.raises(nnops.DTypeError, match="must fit int32"):
        run(randn(2, 3), [1.5, 2])
    with pytest.raises(nnops.ShapeError, match=r"broadcast shapes \(2, 3\) and \(3, 1\)"):
        run(randn(2, 3), [1, 2, 3])


def test_set_value_checks_everything_first():
    a, b = K.variable([1.0]), K.variable([2.0])
    with pytest.raises(nnops.ShapeError):
        K.set_value([a, b], [[5.0], [5.0, 5.0]])
    assert K.get_value(a) == 1


def test_variables_are_found_by_scope_while_alive():
    with K.variable_scope("outer"), K.variable_scope("inner"):
        kept, dropped = K.variable(1.0, name="w"), K.variable(2.0, name="b")
    assert K.get_all_variables(scope="outer") == [kept, dropped]
    assert K.get_all_variables(scope="inner", name="w") == [kept]
    assert K.get_all_variables(scope="out") == []
    del dropped
    assert K.get_all_variables(scope="outer") == [kept]


def test_a_dropped_graph_is_freed(engine):
    v = K.variable(randn(3))
    K.eval(v * 2)
    reference = weakref.ref(v)
    del v
    gc.collect()
    assert reference() is None


def test_eval_leaves_no_cycle_that_would_hold_its_data():
    require_engine("exact")
    gc.disable()
    try:
        data = K.constant(randn(3))
        K.eval(K.cudnn_rnn(data[None, None], 2, "gru"))
        reference = weakref.ref(data)
        del data
        assert reference() is None
    finally:
        gc.enable()


def test_tensorflow_frees_the_graph_of_a_dropped_rnn():
    tf = pytest.importorskip("tensorflow")

    def graphs():
        gc.collect()
        return sum(issubclass(type(thing), tf.Graph) for thing in gc.get_objects())

    def train():
        loss = K.sum(K.cudnn_rnn(randn(1, 2, 3), 2, "gru")[0])
        K.eval(K.optimizers.SGD().minimize(loss), engine="tensorflow")

    train()
    before = graphs()
    train()
    assert graphs() <= before


def test_a_failure_in_tensorflow_is_told_in_one_line():
    n = K.placeholder((), "int64")
    with pytest.raises(nnops.EngineError, match=r"^TensorFlow failed in \w+: .*by zero$"):
        K.eval(1 // n, {n: 0}, engine=require_engine("tensorflow"))


def test_tensorflow_starts_quietly():
    """Its log is off while it loads. What it prints regardless varies with the CPU and release."""
    pytest.importorskip("tensorflow")
    code = """
        import os, sys
        del os.environ["TF_CPP_MIN_LOG_LEVEL"]
        levels = []

        def note_level(event, arguments):
            if event == "import" and arguments[0].startswith("tensorflow."):
                levels.append(os.getenv("TF_CPP_MIN_LOG_LEVEL"))

        sys.addaudithook(note_level)
        from nnops import backend as K
        result = K.eval(K.constant(1.0) + 1, engine="tensorflow")
        print(levels[0], result, os.getenv("TF_CPP_MIN_LOG_LEVEL"))
    """
    assert run_python(code, quick_start=True, TF_ENABLE_ONEDNN_OPTS="1") == "3 2.0 None\n"


def test_without_tensorflow():
    require_engine("exact")
    code = """
        import sys
        sys.modules["tensorflow"] = sys.modules["torch"] = None
        import nnops
        from nnops import backend as K
        w = K.variable(3.0, "float64")
        print(K.eval(w * w))
        print(K.eval(K.gradients(w * w, w)))
        try:
            K.eval(K.gradients(w * w, w), engine="tensorflow")
        except nnops.MissingPackageError as error:
            print("pip install tensorflow" in str(error))
    """
    assert run_python(code).split() == ["9.0", "6.0", "True"]


def test_a_deep_graph_needs_no_recursion():
    y = x = K.placeholder(())
    for _ in range(20000):
        y = y + 1
    assert K.eval(y, {x: 0}) == 20000


def test_auto_picks_the_engine():
    require_engine("exact"), require_engine("tensorflow"), nnops.configure(engine="auto")
    x, wide = K.placeholder((1, 2, 3)), K.placeholder((1, 2, 3), "float64")
    y = K.cudnn_rnn(x, 2, "gru")[0]
    assert K.function(x, y).engine == "exact"
    assert K.function(x, K.gradients(y, x)).implementation["rnn"] == "kernel"
    assert K.function(wide, K.cudnn_rnn(wide, 2, "gru")[0]).implementation == {
        "engine": "tensorflow",
        "device": "cpu",
        "rnn": "loop",
    }


def test_a_missing_gpu_warns_once():
    pytest.importorskip("torch")
    code = """
        import warnings
        from nnops import backend as K
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            values = [K.eval(K.constant(1.0) + i).item() for i in range(2)]
        print(values, sum("GPU" in str(w.message) for w in seen))
    """
    printed = run_python(code, NNOPS="gpu,engine=torch", CUDA_VISIBLE_DEVICES="")
    assert printed.strip() == "[1.0, 2.0] 1"

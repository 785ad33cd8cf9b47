"""Users' subclasses, lambdas and activations, saved as traces and loaded without their code."""

import copy
import functools
import inspect
import pickle
from importlib.util import find_spec

import numpy as np
import pytest
from support import assert_same_bits, randn, run_python
from users_ops import CLASSES, USES, Attention, Bilinear, Highway, Running

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops.graph.traversal import leaves, map_leaves
from nnops.module import structure

X, OTHER = randn(4, 6, 3), randn(3, 9, 3, seed=1)
every_use = pytest.mark.parametrize("use", USES)


def call(op, arguments, training=False):
    return leaves(op(*arguments[0], **arguments[1], training=training))


def after_three_calls(use):
    make, arguments = USES[use]
    op = make()
    for seed in range(3):
        call(op, arguments(randn(*X.shape, seed=seed)), training=True)
    return op, arguments


def later_results(op, same, other):
    """The fourth and fifth calls, then both modes at another batch size and length."""
    results = [call(op, same, True), call(op, same)]
    op.reset_states()
    return leaves([results, call(op, other), call(op, other, True)])


def assert_all_same_bits(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert_same_bits(a, b)


def reloaded(op, **options):
    return N.deserialize(N.serialize(op), **options)


COPIERS = {
    "trace": reloaded,
    "trace_saved_again": lambda op: reloaded(reloaded(op)),
    "trace_pickled": lambda op: pickle.loads(pickle.dumps(reloaded(op))),
    "classes": lambda op: reloaded(op, classes=CLASSES),
    "classes_after_trace": lambda op: reloaded(reloaded(op), classes=CLASSES),
    "trace_after_classes": lambda op: reloaded(reloaded(op, classes=CLASSES)),
    "deepcopy": copy.deepcopy,
    "dill": lambda op: pytest.importorskip("dill").copy(op),
}


@functools.cache
def copies_and_original(use):
    """Each copy of one op, the op, and the results that it went on to give."""
    op, arguments = after_three_calls(use)
    usable = [name for name in COPIERS if name != "dill" or find_spec("dill")]
    twins = {name: COPIERS[name](op) for name in usable}
    return twins, op, later_results(op, arguments(X), arguments(OTHER))


@every_use
@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_goes_on_as_the_original_does(use, copier):
    if copier == "dill":
        pytest.importorskip("dill")
    twins, op, expected = copies_and_original(use)
    twin, arguments = twins[copier], USES[use][1]
    assert set(twin.variables).isdisjoint(op.variables)
    assert [(v.spec, v.roles) for v in twin.variables] == [(v.spec, v.roles) for v in op.variables]
    if copier in ("classes", "classes_after_trace", "deepcopy"):
        assert list(map(type, structure.walk(twin))) == list(map(type, structure.walk(op)))
    assert_all_same_bits(later_results(twin, arguments(X), arguments(OTHER)), expected)


def train(ops, calls, engine):
    """One step of all `ops` at once. The new process runs this function's source too."""
    outputs = []
    for op, (args, keywords) in zip(ops, calls, strict=True):
        op.reset_states()
        outputs += leaves(op(*map_leaves(K.constant, args), **keywords))
    loss = sum(K.sum(K.sin(y)) for y in outputs)
    K.function([], loss, K.optimizers.SGD(0.01).minimize(loss), training=True, engine=engine)()


def test_a_process_without_the_code_runs_trains_and_saves_them(tmp_path):
    engine = "torch" if find_spec("torch") else "tensorflow"  # The first compiles much sooner.
    pytest.importorskip(engine)
    ops, makers = map(list, zip(*map(after_three_calls, USES), strict=True))
    calls = [[arguments(x) for arguments in makers] for x in (X, OTHER)]
    N.serialize([ops, calls], tmp_path / "before")
    code = [
        "import sys",
        "from nnops import backend as K, nnet as N",
        "from nnops.graph.traversal import leaves, map_leaves",
        *map(inspect.getsource, (call, later_results, train)),
        "ops, calls = N.deserialize('before')",
        "results = list(map(later_results, ops, *calls))",
        "assert 'tensorflow' not in sys.modules",
        f"train(ops, calls[1], {engine!r})",
        "N.serialize([ops, results], 'after')",
    ]
    run_python("\n".join(code), cwd=tmp_path, NNOPS="seed=1")
    trained, results = N.deserialize(tmp_path / "after", classes=CLASSES)
    assert_all_same_bits(leaves(results), leaves(list(map(later_results, ops, *calls))))
    before = [K.get_value(op.parameters) for op in ops]
    train(ops, calls[1], engine)
    for op, twin, old in zip(ops, trained, before, strict=True):
        assert type(twin) is type(op)
        assert not all(map(np.array_equal, K.get_value(twin.parameters), old))
        for a, b in zip(K.get_value(twin.parameters), K.get_value(op.parameters), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


def test_a_trace_shows_its_parameters_children_and_arguments():
    attention = Attention(4, name="look")
    model = N.Sequence([attention, Highway(), Running()])
    model(X)
    look, highway, running = twin = reloaded(model)
    assert repr(look) == "Attention(width=4, name='look')" and look.width == 4
    assert_same_bits(look.maps["k"](X), attention.maps["k"](X))
    assert highway.steps[1][0].W is highway.parameters[4] and running.gain.shape == (4,)
    assert twin.summary() == model.summary()


def test_a_trace_leaves_every_attribute_name_to_the_user():
    class Named(N.NNOps):
        def __init__(self):
            self.function, self.slots, self.type_name = N.Dense(2), N.Dense(3), N.Dense(4)

        def _apply(self, X):
            return self.type_name(self.slots(self.function(X)))

    op = Named()
    y = op(X)
    twin = reloaded(op)
    assert [child.num_units for child in (twin.function, twin.slots, twin.type_name)] == [2, 3, 4]
    assert_same_bits(reloaded(twin, classes=[Named])(X), y)


def test_users_state_is_reset_to_where_it_started():
    running = Running()
    first = running(X)
    for op in (reloaded(running), running):
        assert not np.allclose(op(X), first)
        op.reset_states()
        assert_same_bits(op(X), first)


def test_freezing_reaches_children_made_later_and_untagged_variables():
    highway, loose = Highway(), K.variable(2.0)
    model = N.Sequence([highway, lambda x: x * loose])
    highway.trainable = False
    model(X)
    assert len(highway.parameters) == 8 and not highway.trainable_parameters
    model.trainable = False
    assert not K.is_trainable_variable(loose)


@pytest.mark.parametrize(
    "body",
    [
        {"_apply": lambda self, X: X * self.gain + self.total},
        {"_initialize": lambda self: self.config.create_params(1.0, 5, "gain")},
        {"__init__": lambda self, needed: None},
    ],
)
def test_a_changed_class_is_refused(body):
    op = Running()
    op(X)
    with pytest.raises(nnops.ArchiveError, match="Running is not the one that was saved.*without"):
        reloaded(op, classes=[type("Running", (Running,), body)])


def test_a_class_whose_function_argument_was_lost_is_refused():
    class Apply(N.NNOps):
        def __init__(self, function=K.tanh):
            self.function = function

        def _apply(self, X):
            return self.function(X)

    op = Apply(lambda x: x * 3)
    y = op(X)
    assert_same_bits(reloaded(op)(X), y)
    with pytest.raises(nnops.ArchiveError, match="could not keep its argument 'function'"):
        reloaded(op, classes=[Apply])


@pytest.mark.parametrize(
    "code",
    [
        lambda x: sum(x[:, t] for t in range(x.shape[1])),
        lambda x: x / (x.shape[1] or 1),
        lambda x: x * 2 if x.shape[1] == 6 else x,
        lambda x: x + np.arange(6)[:, None],
    ],
)
def test_sizes_that_the_code_needs_are_pinned(code):
    op = N.Lambda(code)
    op(X)
    twin = reloaded(op)
    assert_same_bits(twin(X[:1]), op(X[:1]))
    with pytest.raises(nnops.ShapeError, match=r"Lambda.*\(3, 9, 3\)|Lambda.*\[3, 9, 3\]"):
        twin(OTHER)


@pytest.mark.parametrize(
    "code", [lambda x: x / (x.shape[1] or 1), lambda x: x * 2 if x.shape[1] == 6 else x]
)
def test_array_calls_never_hide_a_size_that_changes_the_meaning(code):
    op = N.Lambda(code)
    for x in (X, OTHER, X[:, :2], X[:1], OTHER[:1]):
        assert_same_bits(op(x), K.eval(code(K.constant(x))))


def test_every_way_of_calling_before_the_save_is_kept_and_no_other():
    op = Bilinear()
    expected = [call(op, [[[X, X], X], keywords]) for keywords in ({}, {"squash": True})]
    twin = reloaded(op)
    assert_all_same_bits(call(twin, [[[X, X], X], {}]), expected[0])
    assert_all_same_bits(call(twin, [[[X, X], X], {"squash": True}]), expected[1])
    with pytest.raises(nnops.ArgumentError, match="Bilinear was saved as a trace for .*classes="):
        twin([X, X], X, squash=2)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (lambda x: x + np.random.default_rng().random(3), "another graph each time"),
        (lambda x, outside=K.placeholder(()): x * outside, "not among its inputs"),  # noqa: B008
    ],
)
def test_untraceable_code_fails_at_the_save(tmp_path, code, reason):
    model = N.Sequence([N.Dense(3), N.Lambda(code, name="odd")])
    model(K.constant(X))
    with pytest.raises(nnops.ArchiveError, match=f"ops/1 .*'odd'.*{reason}.*allow_pickle=True"):
        N.serialize(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_code_that_was_never_called_cannot_be_traced():
    with pytest.raises(nnops.ArchiveError, match="Highway.*call it once first"):
        N.serialize(Highway())


def test_a_tensorflow_function_needs_allow_pickle_on_both_sides(monkeypatch):
    tf = pytest.importorskip("tensorflow")
    pytest.importorskip("dill")
    dense = N.Dense(3)
    model = N.Sequence([dense, lambda x: tf.math.bessel_i0(dense(x))])
    y = model(X)
    with pytest.raises(nnops.ArchiveError, match=r"ops/1 \(Lambda\).*bessel_i0.*allow_pickle"):
        N.serialize(model)
    data = N.serialize(model, allow_pickle=True)
    with pytest.raises(nnops.ArchiveError, match="allow_pickle=True"):
        N.deserialize(data)
    twin = N.deserialize(data, allow_pickle=True)
    assert len(twin.variables) == 2 and set(twin.variables).isdisjoint(model.variables)
    assert_same_bits(twin(X), y)
    assert_same_bits(N.deserialize(N.serialize(twin, allow_pickle=True), allow_pickle=True)(X), y)

    with monkeypatch.context() as patch:
        patch.setattr("nnops.archive.pickled.interpreter", lambda: "CPython 3.99")
        foreign = N.serialize(model, allow_pickle=True)
    with pytest.raises(nnops.ArchiveError, match="pickled by CPython 3.99"):
        N.deserialize(foreign, allow_pickle=True)


def test_saving_changes_nothing():
    op, arguments = after_three_calls("random")
    twin = copy.deepcopy(op)
    before = repr(K.get_rng().get_state())
    assert N.serialize(op) == N.serialize(op) and repr(K.get_rng().get_state()) == before
    assert_all_same_bits(call(op, arguments(X), True), call(twin, arguments(X), True))

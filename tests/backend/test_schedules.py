"""Schedules and the optimizers' options, against PyTorch and Keras."""

import pickle

import numpy as np
import pytest
from support import assert_same_bits, randn, require_engine

import nnops
from nnops import backend as K
from nnops import nnet as N

STEPS = np.arange(60)
X, Y = randn(32, 4), randn(32, 2, seed=1)


@pytest.mark.parametrize(
    ("ours", "name", "arguments"),
    [
        (lambda: K.schedules.warmup_cosine(0.1, 10, 50), "CosineDecay", (0.0, 40, 0, "", 0.1, 10)),
        (lambda: K.schedules.warmup_cosine(0.1, 0, 50, end=0.01), "CosineDecay", (0.1, 50, 0.1)),
        (lambda: K.schedules.exponential(0.1, 7, 0.5), "ExponentialDecay", (0.1, 7, 0.5)),
        (lambda: K.schedules.exponential(1, 7, 0.5, True), "ExponentialDecay", (1.0, 7, 0.5, True)),
        (
            lambda: K.schedules.piecewise([5, 20], [1, 0.5, 0.1]),
            "PiecewiseConstantDecay",
            ([5, 20], [1.0, 0.5, 0.1]),
        ),
    ],
)
def test_schedules_match_keras(ours, name, arguments):
    theirs = getattr(pytest.importorskip("keras").optimizers.schedules, name)(*arguments)
    expected = [float(theirs(step)) for step in STEPS]
    np.testing.assert_allclose(ours()(STEPS).numpy(), expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("options", [{}, {"pct_start": 0.01}, {"pct_start": 0.5, "div_factor": 3}])
def test_one_cycle_matches_pytorch(engine, options):
    torch = pytest.importorskip("torch")
    sgd, expected = torch.optim.SGD([torch.zeros(1)]), []
    theirs = torch.optim.lr_scheduler.OneCycleLR(sgd, 0.1, 50, cycle_momentum=False, **options)
    for _ in range(50):
        expected += theirs.get_last_lr()
        sgd.step()
        theirs.step()
    found = K.schedules.one_cycle(0.1, 50, **options)(STEPS).numpy()
    np.testing.assert_allclose(found, expected + expected[-1:] * 10, rtol=2e-6)


def model_and_step(make_optimizer, weights=1.0):
    nnops.configure(seed=1)
    model = N.Sequence([N.Dense(3, b_init=0.5, activation="tanh"), N.Dense(2, b_init=0.5)])
    optimizer = make_optimizer(model)
    return model, optimizer, step_of(model, optimizer, weights)


def step_of(model, optimizer, weights=1.0):
    x, y = K.placeholder((None, 4)), K.placeholder((None, 2))
    weights = weights(y) if callable(weights) else weights
    loss = K.losses.mean_squared_error(y, model(x), weights) + 0.1 * K.sum(model[0].W ** 2)
    return K.function([x, y], loss, optimizer.minimize(loss))


def every_option(model):
    adam = K.optimizers.AdamW(
        K.schedules.exponential(0.05, 1, 0.8),
        weight_decay=0.3,
        clipnorm=0.5,
        accumulate=2,
        lr_scales={model[0]: 0.1, K.role.Bias: 2},
        decay_roles=K.role.Weight,
    )
    return K.optimizers.EMA(adam, 0.7)


def test_options_match_pytorch(training_engine):
    torch = pytest.importorskip("torch")
    model, ema, step = model_and_step(every_option)
    theirs = [torch.tensor(v.numpy(), requires_grad=True) for v in model.parameters]
    groups = [
        {"params": [p], "lr": 0.05 * scale, "weight_decay": 0.3 * (p.ndim > 1)}
        for p, scale in zip(theirs, [0.1, 0.2, 1, 2], strict=True)
    ]
    schedule = torch.optim.lr_scheduler.ExponentialLR(adam := torch.optim.AdamW(groups), 0.8)
    averaged = torch.optim.swa_utils.AveragedModel(
        holder := torch.nn.ParameterList(theirs), avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.7)
    )
    for group, p in zip(adam.param_groups, holder, strict=True):
        group["params"] = [p]
    for i in range(11):
        x, y = X[i % 4 :: 4], Y[i % 4 :: 4]
        step(x, y)
        w, b, v, c = holder
        errors = torch.tanh(torch.tensor(x) @ w + b) @ v + c - torch.tensor(y)
        (((errors**2).mean() + 0.1 * (w**2).sum()) / 2).backward()
        if i % 2:
            torch.nn.utils.clip_grad_norm_(holder, 0.5)
            adam.step()
            adam.zero_grad()
            schedule.step()
            averaged.update_parameters(holder)
    assert ema.step.item() == 5
    with ema.applied():
        found = K.get_value(model.parameters)
    found += K.get_value(model.parameters)
    for a, b in zip(found, [*averaged.parameters(), *holder], strict=True):
        np.testing.assert_allclose(a, b.detach(), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("name", ["SGD", "RMSProp", "Adam", "AdamW", "Adagrad", "Adadelta"])
@pytest.mark.parametrize(("ends", "weights"), [([8, 16, 24], 1.0), ([3, 16, 30], lambda y: y > 0)])
def test_four_accumulated_batches_equal_one(name, ends, weights):
    require_engine("exact")
    kind = getattr(K.optimizers, name)
    whole, _, step = model_and_step(lambda _: kind(0.1, clipnorm=0.5), weights)
    parts, _, small_step = model_and_step(lambda _: kind(0.1, clipnorm=0.5, accumulate=4), weights)
    for _ in range(3):
        step(X, Y)
        for batch in zip(np.split(X, ends), np.split(Y, ends), strict=True):
            small_step(*batch)
    for a, b in zip(whole.parameters, parts.parameters, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-5, atol=1e-6)


COPIERS = {
    "file": lambda value: N.deserialize(N.serialize(value)),
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
}


@pytest.mark.parametrize("copier", COPIERS)
def test_a_saved_optimizer_goes_on_to_the_same_bits(copier):
    require_engine("exact")
    model, ema, step = model_and_step(every_option)
    for _ in range(3):
        step(X, Y)
    twin, twin_ema = COPIERS[copier]([model, ema])
    for each in [step, step_of(twin, twin_ema)] * 4:
        each(X[:5], Y[:5])
    pairs = zip(
        [*model.variables, *ema.variables], [*twin.variables, *twin_ema.variables], strict=True
    )
    for a, b in pairs:
        assert_same_bits(a.numpy(), b.numpy())
    assert twin_ema.lr.item() == pytest.approx(0.05 * 0.8**3)


def test_apply_gradients_takes_tensors_and_arrays():
    require_engine("exact")
    w, b = K.variable([1.0, 2.0], roles=K.role.Weight), K.variable(1.0, roles=K.role.Bias)
    sgd = K.optimizers.SGD(lambda step: 0.5 / (step + 1), lr_scales={b: 2})
    step = K.function([], [], sgd.apply_gradients([(K.gradients(K.sum(w * w) / 2, w), w), (1, b)]))
    step()
    step()
    assert w.numpy().tolist() == [0.375, 0.75] and b.item() == -0.5
    with pytest.raises(nnops.ShapeError, match="has shape"):
        sgd.apply_gradients([([1, 2, 3], w)])
    with pytest.warns(RuntimeWarning, match="covers no parameter"):
        sgd.apply_gradients([([1, 2], w)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: K.schedules.warmup_cosine(0.1, 10, 10), "includes the warm-up"),
        (lambda: K.schedules.piecewise([5], [1]), "one more value"),
        (lambda: K.schedules.piecewise([5, 5], [1, 2, 3]), "must rise"),
        (lambda: K.optimizers.SGD(lambda step: 0.1), "scalar tensor"),
        (lambda: K.optimizers.SGD(accumulate=0), "accumulate"),
        (lambda: K.optimizers.SGD(lr_scales={"bias": 2}), "roles, ops or variables"),
        (lambda: K.optimizers.AdamW(decay_roles="weights"), "role class"),
        (lambda: K.optimizers.EMA(0.99), "wraps an optimizer"),
    ],
)
def test_bad_options_are_refused(make, message):
    with pytest.raises(nnops.NNOpsError, match=message):
        make()

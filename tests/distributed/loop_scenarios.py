"""Runs of `MainLoop` and `train`, for workers and for one process alike."""

import os
import signal
import warnings

import numpy as np
from support import randn

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops import training as T

# In batches of 8, the last training batch has one row, so one worker's shard is empty.
X, Y = randn(33, 5, 3), np.arange(33) % 3
VALID = randn(11, 5, 3, seed=1), np.arange(11) % 3
SCENARIOS = {}


def scenario(run):
    SCENARIOS[run.__name__] = run
    return run


def build(rank, noisy=False, data=(X, Y), epochs=3, **options):
    """Each rank has its own seed, so workers agree only if the chief's values reach them all."""
    nnops.configure(seed=1 + rank)
    x, y = K.placeholder((None, 5, 3)), K.placeholder((None,), "int64")
    first = [N.LSTM(6, return_sequences=False), N.BatchNorm(), N.Dropout(0.3)]
    model = N.Sequence([*(first if noisy else [N.Flatten()]), N.Dense(3)])
    logits = model(x)
    loss = K.losses.sparse_softmax_cross_entropy(y, logits)
    updates = K.optimizers.RMSProp(0.01, epsilon=1e-3, clipnorm=1.0).minimize(loss)
    score = K.function([x, y], [loss, K.metrics.confusion_matrix(y, logits, 3)], training=False)
    loop = T.MainLoop(8, shuffle_level=2, distributed=True, **{"verbose": 0, **options})
    loop.set_train_task(K.function([x, y], loss, updates, training=True), data, epochs)
    loop.set_valid_task(score, VALID).set_eval_task(loop.valid_task.func, VALID)
    return loop, model


def outcome(loop, model):
    values = [K.get_value(variable) for variable in model.variables]
    return {"values": values, "history": loop.history, "step": loop.step, "why": loop.stop_reason}


def at_step(step, action, where=True):
    def hook(task):
        if where and task.step == step:
            action(task.loop)

    return T.LambdaCallback(batch_end=hook, task_name="train")


@scenario
def arrays(rank):
    loop, model = build(rank, verbose=2)
    loop.set_checkpoint("saved/arrays", model, save_history=True)
    loop.set_callbacks(T.EpochSummary())
    return outcome(loop.run(), model)


@scenario
def dataset(rank):
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(33, seed=3).batch(8)
    loop, model = build(rank, data=data)
    return outcome(loop.run(), model)


@scenario
def recipe(rank):
    nnops.configure(seed=1 + rank)
    x, y = K.placeholder((None, 5, 3)), K.placeholder((None,), "int64")
    model = N.Sequence([N.GRU(6, return_sequences=False), N.Dense(3)])
    predict = T.train(
        *(x, y, model(x), (X, Y), VALID),
        metrics=[0, K.metrics.categorical_accuracy],
        l2_regu=0.01,
        prior_weights=[1.0, 0.0, 2.0],
        sample_weights=np.arange(33) % 4,
        batch_size=8,
        epochs=3,
        optimizer="sgd",
        optz_kwargs={"lr": 0.1},
        labels=3,
        verbose=0,
        distributed=True,
    )
    return {**outcome(predict.loop, model), "predictions": predict(VALID[0])}


@scenario
def masked_and_stateful(rank):
    nnops.configure(seed=1 + rank)
    x, mask = K.placeholder((None, 5, 3)), K.placeholder((None, 5))
    model = N.GRU(3, stateful=True)
    loss = K.losses.mean_squared_error(x, model(x), mask)
    data = X, np.arange(5) <= np.arange(33)[:, None] % 4
    loop = T.MainLoop(8, verbose=0, distributed=True)
    step = K.function([x, mask], loss, K.optimizers.SGD(0.1).minimize(loss))
    loop.set_train_task(step, tuple(column[:16] for column in data))
    loop.set_valid_task(K.function([x, mask], loss), tuple(column[16:] for column in data), 0.5)
    return outcome(loop.run(), model)


@scenario
def nan_in_one_row(rank):
    poisoned = X.copy()
    poisoned[7] = np.nan
    loop, model = build(rank, data=(poisoned, Y), epochs=2)
    return outcome(loop.run(), model)


# In the rest something happens to the last worker alone, which for one process is the only one.


def is_last(loop):
    return loop.cluster.rank == loop.cluster.size - 1


@scenario
def nan_in_one_workers_weights(rank):
    loop, model = build(rank, epochs=2)
    bias = model.parameters[-1]
    poison = at_step(5, lambda _: K.set_value(bias, np.full(3, np.nan)), is_last(loop))
    return outcome(loop.set_callbacks(poison).run(), model)


@scenario
def last_nan_is_found_by_a_save(rank):
    loop, model = build(rank, allow_rollback=False)

    def poison(loop):
        K.set_value(model.parameters[-1], np.full(3, np.nan))
        loop.save()

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return outcome(loop.set_callbacks(at_step(2, poison, is_last(loop))).run(), model)


@scenario
def one_worker_asks(rank):
    loop, model = build(rank)
    back = at_step(7, T.MainLoop.rollback, is_last(loop))
    stop = at_step(9, lambda loop: loop.stop("out of budget"), is_last(loop))
    return outcome(loop.set_callbacks(back, stop).run(), model)


@scenario
def one_worker_is_signalled(rank):
    loop, model = build(rank)
    term = at_step(7, lambda _: os.kill(os.getpid(), signal.SIGTERM), is_last(loop))
    loop.set_checkpoint("saved/signalled", model).set_callbacks(term).run()
    stopped = loop.stop_reason, loop.step
    loop, model = build(rank)
    loop.set_checkpoint("saved/signalled", model).run(resume=True)
    return {**outcome(loop, model), "stopped": stopped}


def noisy(rank, *callbacks):
    """The run that is killed and resumed, with dropout, batch norm and a checkpoint mid-epoch."""
    loop, model = build(rank, noisy=True)
    started = []
    start = T.LambdaCallback(task_start=lambda task: started.append(task.step), task_name="train")
    loop.set_callbacks([T.CheckpointEpoch(freq=T.Timer(batch=2)), start, *callbacks])
    loop.set_checkpoint("saved/noisy", model).run(resume=True)
    return {**outcome(loop, model), "started": started[0]}


def drift(rank):
    loop, model = build(rank, epochs=1)
    nudge = at_step(5, lambda _: K.set_value(model.parameters[-1], np.ones(3)), rank == 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loop.set_callbacks(nudge).run()
    return {**outcome(loop, model), "warnings": [str(warning.message) for warning in caught]}


def plain_function(rank, is_wrapped):
    loop, _ = build(rank, epochs=1)
    whole = K.function(loop.train_task.func.inputs, loop.train_task.func.outputs)
    step = loop.cluster.function(whole) if is_wrapped else whole
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loop.set_train_task(lambda x, y: step(x, y), (X, Y)).run()
    return [str(w.message) for w in caught if w.category is nnops.FallbackWarning]


def disagreements(rank):
    """The error that each way of falling out of step gives."""
    batches = [(X[:8], Y[:8])] * (2 + rank)
    loops = {
        "order": build(rank, data=(np.roll(X, rank, axis=0), Y))[0],
        "length": build(rank, data=batches)[0],
        "model": build(rank, noisy=rank == 1)[0],
    }
    x = K.placeholder((None, 5, 3))
    outputs = {
        "axis": K.cumsum(x, axis=1 + rank),
        "constant": x * randn(3, seed=rank),
        "rounding": x * (randn(3) + 1e-7 * rank),
    }
    for name, output in outputs.items():
        loops[name] = T.MainLoop(64, verbose=0, distributed=True)
        loops[name].set_train_task(K.function([x], output), X)
    errors = {}
    for name, loop in loops.items():
        try:
            loop.run()
        except nnops.ClusterError as error:
            errors[name] = str(error)
    return errors

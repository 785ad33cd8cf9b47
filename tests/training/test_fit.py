"""`fit` and `evaluate`: against a loop written by hand, on every kind of data, and resumed."""

import functools

import numpy as np
import pytest
from support import assert_same_bits, randn
from training_support import AtBatch, blobs

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops import training

pytestmark = [
    pytest.mark.usefixtures("quick_engine"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]

X, CLASSES = blobs(70)
Y = X[:, :1] * 2 - X[:, 1:2]
LENGTHS = np.resize([5, 1, 3, 7, 2], 22)
SEQUENCES = [randn(n, 3, seed=i) for i, n in enumerate(LENGTHS)]
TAGS = [(sequence[:, 0] > 0).astype(int) for sequence in SEQUENCES]
PADDED = training.pad_sequences(SEQUENCES, np.nan)[0]

fit = functools.partial(training.fit, verbose=0, seed=1, batch_size=16)


def mlp(units=1, **options):
    nnops.configure(seed=3)
    return N.Sequence([N.Dense(8, activation="tanh", **options), N.Dense(units)])


def tagger():
    nnops.configure(seed=3)
    return N.Sequence([N.Conv(4, 3, pad="same"), N.Bidirectional(N.GRU(4)), N.Dense(2)])


def bits(model):
    return [value.tobytes() for value in K.get_value(model.variables)]


def test_fit_is_the_loop_that_one_would_write(training_engine):
    model = mlp(3, W_regularizer=K.regularizers.l2(0.1))
    loop = fit(model, X, CLASSES, loss="cross_entropy", epochs=2, engine=training_engine)
    assert loop.train_task.func.engine == training_engine

    twin = mlp(3, W_regularizer=K.regularizers.l2(0.1))
    x, y = K.placeholder((None, 4)), K.placeholder((None,), "int64")
    loss = K.losses.sparse_softmax_cross_entropy(y, twin(x)) + twin.losses[0]
    step = K.function([x, y], loss, K.optimizers.Adam().minimize(loss), training=True)
    by_hand = training.MainLoop(16, 1, 2, verbose=0).set_train_task(step, (X, CLASSES), 2).run()
    assert bits(model) == bits(twin)
    assert loop.history["train"]["loss"] == by_hand.history["train"]["output_0"]


def on_disk(path):
    np.save(path / "x.npy", X)
    return np.load(path / "x.npy", mmap_mode="r"), Y


def in_hdf5(path):
    file = pytest.importorskip("h5py").File(path / "x.h5", "w")
    return file.create_dataset("x", data=X), file.create_dataset("y", data=Y)


def in_frames(path):
    pandas = pytest.importorskip("pandas")
    return pandas.DataFrame(X, columns=[*"abca"]).astype("Float64"), pandas.Series(Y[:, 0])


ARRAYS = {
    "memmap": on_disk,
    "hdf5": in_hdf5,
    "frames": in_frames,
    "lists": lambda path: (X.tolist(), Y.tolist()),
    "pair": lambda path: ((X, Y),),
    "dict": lambda path: ({"x": X, "y": Y},),
    "extra axes": lambda path: (X, Y[..., None]),
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_arrays_of_any_kind_train_alike_and_the_last_rows_validate(kind, tmp_path):
    expected, model = mlp(), mlp()
    found = fit(model, *ARRAYS[kind](tmp_path), loss="mse", valid=0.2)
    nnops.configure(seed=3)
    loop = fit(expected, X[:56], Y[:56], loss="mse", valid=(X[56:], Y[56:]))
    assert bits(model) == bits(expected) and found.history == loop.history


BATCHES = [(X[i : i + 16], Y[i : i + 16]) for i in range(0, 70, 16)]


def loader():
    torch = pytest.importorskip("torch")
    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return torch.utils.data.DataLoader(rows, 16)


STREAMS = {
    "tf.data": lambda: (
        pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, Y)).batch(16)
    ),
    "loader": loader,
    "list": lambda: BATCHES,
    "lists": lambda: list(map(list, BATCHES)),
    "dicts": lambda: [{"features": x, "target": y} for x, y in BATCHES],
    "function": lambda: lambda: iter(BATCHES),
    "iterator": lambda: iter(BATCHES),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_batches_of_any_kind_train_alike(kind):
    fit(model := mlp(), STREAMS[kind](), loss="mse")
    fit(expected := mlp(), X, Y, loss="mse", shuffle=False)
    assert bits(model) == bits(expected)
    scores = training.evaluate(model, STREAMS[kind](), loss="mse")
    assert scores["loss"] == pytest.approx(np.mean((model(X) - Y) ** 2))
    if kind != "lists":
        assert_same_bits(training.predict(model, STREAMS[kind]()), model(X))


def test_padding_reaches_neither_model_nor_loss_nor_metrics():
    def own(y_true, y_pred):
        return K.cast(K.equal(y_true, K.argmax(y_pred, -1)), "float32")

    options = {"loss": "cross_entropy", "metrics": ["accuracy", "f1", own]}
    fit(model := tagger(), SEQUENCES, TAGS, **options)
    tags = training.pad_sequences(TAGS, -100)[0]
    for x, y, lengths in [
        (PADDED, tags, LENGTHS),
        (SEQUENCES, tags, None),
        (PADDED, TAGS, LENGTHS),
    ]:
        fit(twin := tagger(), x, y, lengths=lengths, **options)
        for a, b in zip(model.parameters, twin.parameters, strict=True):
            np.testing.assert_allclose(a.numpy(), b.numpy(), atol=1e-6)

    logits = np.concatenate([model(sequence[None])[0] for sequence in SEQUENCES])
    truth, guess = np.concatenate(TAGS), logits.argmax(1)
    accuracy = np.mean(truth == guess)
    expected = {
        "loss": K.losses.sparse_softmax_cross_entropy(truth, logits).item(),
        "accuracy": accuracy,
        "f1": 2 * (truth & guess).sum() / (truth.sum() + guess.sum()),
        "own": accuracy,
    }
    for data in (SEQUENCES, TAGS), (training.bucket_batches(SEQUENCES, TAGS, 4),):
        assert training.evaluate(model, *data, **options, batch_size=5) == pytest.approx(expected)


def test_the_models_own_mask_counts_after_a_stride():
    model = N.Sequence([N.Masking(np.nan), N.Conv(2, 3, strides=2, pad="same")])
    targets = [np.ones((-(-n // 2), 2)) for n in LENGTHS]
    found = training.evaluate(model, PADDED, training.pad_sequences(targets, np.nan)[0], loss="mse")
    alone = np.concatenate([model(sequence[None])[0] for sequence in SEQUENCES])
    assert found["loss"] == pytest.approx(np.mean((alone - 1) ** 2))
    assert training.evaluate(model, SEQUENCES, targets, loss="mse") == pytest.approx(found)


class TakesLengths(N.NNOps):
    def __init__(self):
        super().__init__()
        self.gru = N.GRU(7, return_sequences=False)

    def _apply(self, X, lengths=None):
        return (self.gru(X[0], lengths=lengths) + X[1]).sum(1) / K.cast(lengths, "float32")


def test_users_code_gets_lengths_and_its_other_input_no_mask():
    model, x, y = TakesLengths(), (np.nan_to_num(PADDED), randn(22, 7)), randn(22, 1)
    expected = np.mean((model(list(x), lengths=LENGTHS) - y[:, 0]) ** 2)
    for op in model, N.deserialize(N.serialize(model)):
        found = training.evaluate(op, x, y, lengths=LENGTHS, loss=lambda a, b: (a - b) ** 2)
        assert found["loss"] == pytest.approx(expected)


def test_lists_of_tokens_are_classified():
    texts = [[*range(1, 2 + i % 3), 4 + i % 2] for i in range(30)]
    model = N.Sequence([N.Embedding(6, 4), N.GRU(4, return_sequences=False), N.Dense(1)])
    options = {"loss": "binary_cross_entropy", "metrics": "accuracy", "epochs": 8, "valid": 0.2}
    loop = fit(
        model, texts, [i % 2 for i in range(30)], optimizer=K.optimizers.Adam(0.1), **options
    )
    assert loop.history["valid"]["accuracy"][-1] == 1


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_crf_trains_on_its_scores(is_inside):
    body, crf = N.Dense(2), N.CRF(2)
    model, loss = (N.Sequence([body, crf]), "crf") if is_inside else (body, crf.loss)
    fit(model, SEQUENCES, TAGS, loss=loss, optimizer=K.optimizers.Adam(0.2), epochs=8)
    found = training.evaluate(model, SEQUENCES, TAGS, loss=loss, metrics=["accuracy"])
    pairs = [(body(x[None]), y[None]) for x, y in zip(SEQUENCES, TAGS, strict=True)]
    is_right = np.concatenate([crf(scores) == tags for scores, tags in pairs], 1)
    assert found["accuracy"] == pytest.approx(is_right.mean()) and is_right.mean() > 0.9
    padded = training.pad_sequences(SEQUENCES)[0], training.pad_sequences(TAGS)[0]
    whole = crf.loss(body(padded[0]), padded[1], K.sequence_mask(LENGTHS, 7))
    assert found["loss"] == pytest.approx(whole.item(), rel=1e-5)


def test_ctc_counts_each_rows_steps_and_labels():
    model, labels = N.Dense(3), [[1, 2, 1][: n // 2] for n in LENGTHS]
    padded, counts = training.pad_sequences(labels)
    expected = K.losses.ctc(padded, model(np.nan_to_num(PADDED)), counts, LENGTHS).item()
    found = training.evaluate(model, SEQUENCES, labels, loss="ctc", batch_size=5)
    assert found["loss"] == pytest.approx(expected)
    with pytest.raises(IndexError, match="from 1 to 2, got 0"):
        fit(model, SEQUENCES, TAGS, loss="ctc")


def test_several_inputs_and_outputs():
    a, b = K.placeholder((None, 4)), K.placeholder((None, 1))
    outputs = {"kind": N.Dense(3)(a), "size": N.Dense(1)(K.concatenate([a, b], 1))}
    model, losses = N.Model({"a": a, "b": b}, outputs), {"kind": "cross_entropy", "size": "mse"}
    x, y = {"b": Y, "a": X}, {"size": Y, "kind": CLASSES}
    fit(model, x, y, loss=losses)
    found = model(x)
    expected = K.losses.sparse_softmax_cross_entropy(CLASSES, found["kind"]).item()
    expected += np.mean((found["size"] - Y) ** 2)
    assert training.evaluate(model, x, y, loss=losses)["loss"] == pytest.approx(expected)
    in_order = training.evaluate(model, [X, Y], (CLASSES, Y), loss=["cross_entropy", "mse"])
    assert in_order["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("one_hot", [False, True])
def test_a_final_softmax_is_not_applied_twice(one_hot):
    model, y = mlp(3), np.eye(3)[CLASSES] if one_hot else CLASSES
    options = {"loss": "cross_entropy", "metrics": ["accuracy", "auc", "confusion_matrix"]}
    expected = training.evaluate(model, X, CLASSES, **options)
    found = training.evaluate(N.Sequence([model, K.softmax]), X, y, **options)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-6)


def test_a_softmax_is_seen_under_a_mask():
    model = N.Sequence([tagger(), K.softmax])
    expected = training.evaluate(model[0], SEQUENCES, TAGS, loss="cross_entropy")
    assert training.evaluate(model, SEQUENCES, TAGS, loss="cross_entropy") == expected
    with pytest.warns(RuntimeWarning, match="takes logits"):
        training.evaluate(model, SEQUENCES, TAGS, loss=K.losses.softmax_cross_entropy)


def test_weights_of_rows_and_classes_multiply():
    model, rows = mlp(3), np.linspace(0.5, 2, 70)
    weights = {"sample_weights": rows, "class_weights": {2: 3}}
    loop = fit(model, X, CLASSES, loss="cross_entropy", optimizer=K.optimizers.SGD(0), **weights)
    each = rows * np.where(CLASSES == 2, 3, 1)
    expected = K.losses.sparse_softmax_cross_entropy(CLASSES, model(X), each).item()
    assert loop.history["train"]["loss"] == [pytest.approx(expected)]


@pytest.mark.parametrize("class_weights", [None, [1, 3]])
def test_accumulated_batches_of_unequal_sequences_equal_one_batch(class_weights):
    def trained(size, accumulate):
        model, sgd = N.Dense(2, W_init=0.1), K.optimizers.SGD(0.5, accumulate=accumulate)
        options = {"optimizer": sgd, "batch_size": size, "class_weights": class_weights}
        fit(model, SEQUENCES, TAGS, loss="cross_entropy", **options)
        return model.W.numpy()

    np.testing.assert_allclose(trained(6, 4), trained(22, 1), atol=1e-6)


def test_rmse_is_that_of_all_the_rows():
    model = mlp()
    found = training.evaluate(model, X, Y, loss="mae", metrics=["rmse"], batch_size=3)
    assert found["rmse"] == pytest.approx(np.sqrt(np.mean((model(X) - Y) ** 2)), rel=1e-6)


def test_it_stops_early_only_with_patience():
    options = {"loss": "mse", "valid": (X, -Y), "epochs": 6}  # which only gets worse
    loop = fit(model := mlp(), X, Y, **options, optimizer="sgd")
    losses = loop.history["valid"]["loss"]
    assert loop.stop_reason == "finished" and len(losses) == 6
    assert training.evaluate(model, X, -Y, loss="mse", batch_size=16)["loss"] == losses[-1]

    loop = fit(model := mlp(), X, Y, **options, optimizer="sgd", patience=2)
    assert loop.stop_reason == "early" and loop.history["valid"]["loss"] == losses[:3]
    assert training.evaluate(model, X, -Y, loss="mse", batch_size=16)["loss"] == losses[0]

    loop = fit(mlp(), X, Y, **options, optimizer="sgd", patience=2, metrics=["mae"], mode="max")
    assert loop.stop_reason == "finished" and loop.best_step == loop.step


def test_fit_shows_progress(capsys):
    training.fit(mlp(), X, Y, loss="mse", metrics=["rmse"], epochs=2, valid=0.1)
    assert capsys.readouterr().out.count("rmse") > 4


def averaged_run(path, *callbacks):
    nnops.configure(seed=3)
    model = N.Sequence([N.Dense(8), N.BatchNorm(), N.Dropout(0.2), N.Dense(1)])
    adam = K.optimizers.AdamW(K.schedules.warmup_cosine(0.1, 2, 6), accumulate=3)
    options = {"loss": "binary_cross_entropy", "metrics": ["auc"], "epochs": 4, "valid": 0.3}
    saving = {"checkpoint": path, "resume": bool(path), "callbacks": callbacks}
    loop = fit(model, X, CLASSES > 0, optimizer=K.optimizers.EMA(adam, 0.8), **options, **saving)
    return model, loop


@pytest.mark.parametrize("batch", [2, 5, 14])
def test_a_broken_run_resumes_to_the_same_bits(batch, tmp_path):
    def crash(task):
        raise MemoryError

    expected, unbroken = averaged_run(None)
    often = training.CheckpointEpoch(freq=training.Timer(batch=1))
    with pytest.raises(MemoryError):
        averaged_run(tmp_path / "run", often, AtBatch(batch, crash))
    model, loop = averaged_run(tmp_path / "run")
    assert bits(model) == bits(expected) and loop.history == unbroken.history


def test_the_average_is_what_is_validated_and_kept(tmp_path):
    model, loop = averaged_run(tmp_path / "run")
    assert bits(N.deserialize(loop.checkpoint)) == bits(model)
    found = training.evaluate(model, X[49:], CLASSES[49:] > 0, loss="binary_cross_entropy")
    assert found["loss"] == pytest.approx(loop.history["valid"]["loss"][-1], rel=1e-6)


def test_evaluate_changes_nothing():
    model = N.Sequence([N.GRU(2, stateful=True), N.BatchNorm(), N.Dropout(0.5)])
    model(randn(3, 5, 3))
    before = bits(model)
    training.evaluate(model, randn(7, 5, 3), randn(7, 5, 2), loss="mse", batch_size=4)
    assert bits(model) == before


def with_nan(array, *at):
    array = np.array(array, float)
    array[at] = np.nan
    return array


def frame(**columns):
    return pytest.importorskip("pandas").DataFrame(X, columns=[*"abcd"]).assign(**columns)


BAD = [
    (lambda: {"loss": None}, "pass loss=.*mse, mae, huber, cross_entropy"),
    (lambda: {"loss": "msee"}, "no loss 'msee'.*mse, mae, huber, cross_entropy"),
    (lambda: {"metrics": ["acc"]}, "no metric 'acc'.*accuracy"),
    (lambda: {"optimizer": "adm"}, "unknown optimizer 'adm'.*adam"),
    (lambda: {"y": None}, "no targets; pass y"),
    (lambda: {"y": Y[:-1]}, "x has 70 rows, and y has 69"),
    (lambda: {"y": X}, r"y has shape \(None, 4\).*output \(None, 1\).*last op"),
    (lambda: {"model": mlp(3), "y": CLASSES}, 'use loss="cross_entropy"'),
    (lambda: {"model": mlp(2), "y": CLASSES, "loss": "cross_entropy"}, "from 0 to 1, got 2"),
    (lambda: {"model": N.GRU(1), "x": randn(70, 5, 3)}, "return_sequences=False"),
    (lambda: {"x": frame(city="Oslo")}, "column 'city' of x must hold numbers, got 'Oslo'; drop"),
    (lambda: {"x": frame(city="Oslo").to_numpy()}, "column 4 of x must hold numbers"),
    (lambda: {"y": ["cat"] * 70}, "y must hold numbers, got 'cat'"),
    (lambda: {"x": frame(c=with_nan(X[:, 2], 9))}, "NaN in row 9, column 'c'; fill"),
    (lambda: {"x": with_nan(X, 68, 1), "valid": 0.1}, "NaN in row 68, column 1"),
    (lambda: {"y": with_nan(Y, 3)}, "y has NaN in row 3"),
    (lambda: {"x": frame(), "valid": (frame()[[*"dcba"]], Y)}, "in the same order"),
    (lambda: {"valid": (X, Y, CLASSES + 1)}, "validation takes no weights"),
    (lambda: {"x": PADDED, "y": Y[:22], "lengths": LENGTHS.clip(2)}, "row 1, step 1, column 0"),
    (lambda: {"x": PADDED, "y": Y[:22], "lengths": LENGTHS + 1}, "from 0 to the 7 steps"),
    (lambda: {"x": SEQUENCES, "y": TAGS[::-1]}, "row 0 has 5 steps, and 1 targets"),
    (lambda: {"x": SEQUENCES, "y": TAGS, "loss": lambda y, p: K.mean(p)}, "ignore the padding"),
    (lambda: {"x": BATCHES, "y": None, "valid": 0.2}, "give valid= data of its own"),
    (lambda: {"x": [(X, Y, Y[:, 0])], "y": None}, r"\(x, y, lengths\)"),
    (lambda: {"x": lambda: zip(X, Y[:, 0], strict=True), "y": None}, "single examples"),
    (lambda: {"x": X[:0], "y": Y[:0]}, "x is empty"),
    (lambda: {"x": "data.csv"}, "must be an array, a DataFrame or a list"),
    (lambda: {"y": CLASSES, "loss": "cross_entropy"}, "from 0 to 1 for one score a label, got 2"),
    (lambda: {"y": frame(a=np.nan)[["a"]]}, "y has NaN in row 0, column 'a'"),
    (lambda: {"valid": 0.001}, "leaves none"),
    (lambda: {"patience": 2}, "pass valid="),
    (lambda: {"resume": True}, "needs checkpoint="),
]


@pytest.mark.parametrize(("change", "message"), BAD)
def test_bad_input_is_refused_before_the_first_step(change, message):
    steps = training.LambdaCallback(batch_start=lambda: pytest.fail("it took a step"))
    with pytest.raises(nnops.NNOpsError, match=message):
        fit(**{"model": mlp(), "x": X, "y": Y, "loss": "mse", "callbacks": [steps]} | change())


def test_the_fitted_columns_are_refused_in_another_order():
    model, other = mlp(), frame()[[*"dcba"]]
    fit(model, frame(), Y, loss="mse")
    assert_same_bits(training.predict(model, frame()), model(X))
    with pytest.raises(nnops.errors.ArgumentError, match=r"fitted on \['a', 'b', 'c', 'd'\]"):
        training.predict(model, other)
    with pytest.raises(nnops.errors.ArgumentError, match="in that order"):
        training.evaluate(model, other, Y, loss="mse")


def test_a_scale_that_was_never_adapted_is_noticed():
    with pytest.warns(RuntimeWarning, match="adapt"):
        fit(N.Sequence([N.Normalize(), N.Dense(1)]), X, Y, loss="mse")

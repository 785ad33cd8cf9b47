"""`run` gives what the op gives on the whole input, and `convert` what `interop` does."""

import os
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from cases import CASES
from support import assert_same_bits, randn

from nnops import backend as K
from nnops import interop
from nnops import nnet as N
from nnops.cli.arrays import ArrayFile

X = randn(7, 5, 3)


def save(op, x=X):
    y = op(x)
    N.serialize(op, "m", override=True)
    np.save("x.npy", x)
    return y


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_batches_give_the_bits_of_one_call(nnops_command, case):
    op = case.build()
    x = case.input(shape=[7 if i == case.batch_axis else n for i, n in enumerate(case.shape)])
    N.serialize(op, "m")
    np.save("x.npy", x)
    if case.ragged:
        np.save("lengths.npy", case.keywords(x)["lengths"])
    line = "run m x.npy -o y.npz --batch-size 3 --json" + " --lengths lengths.npy" * case.ragged
    assert nnops_command(line).json["batches"] == 3
    with np.load("y.npz") as found:
        for ours, expected in zip(found.values(), case.run(op, x), strict=True):
            assert_same_bits(ours, expected)


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("convert", [np.asfortranarray, np.float64, lambda x: x.astype(">f4")])
def test_any_layout_of_input(nnops_command, time_major, convert):
    op = N.Sequence([N.Dense(2), N.GRU(2, time_major=time_major, return_states=True)])
    save(op)
    lengths = np.arange(X.shape[time_major]) % 4
    np.save("x.npy", convert(X)), np.save("n.npy", lengths)
    text = nnops_command("run m x.npy --lengths n.npy -o y.npy -o out/h.npy --batch-size 2").out
    assert text.startswith("Wrote y.npy: float32 (7, 5, 2)\n")
    for name, expected in zip(("y.npy", "out/h.npy"), op(X, lengths=lengths), strict=True):
        assert_same_bits(np.load(name), expected)


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float64])
def test_a_step_mask_is_cut_with_its_rows(nnops_command, time_major, dtype):
    op = N.GRU(2, time_major=time_major, return_states=True)
    save(op)
    rows, steps = X.shape[time_major], X.shape[1 - time_major]
    mask = np.arange(rows * steps).reshape(rows, steps) % 3 > 0  # with gaps, unlike any lengths
    lengths = np.arange(rows) % 4 + 1
    np.save("mask.npy", mask.astype(dtype)), np.save("n.npy", lengths)
    line = "run m x.npy --step-mask mask.npy -o y.npy -o h.npy --batch-size 2 --json"
    for option, more in ("", {}), (" --lengths n.npy", {"lengths": lengths}):
        assert nnops_command(line + option).json["batches"] == (rows + 1) // 2
        for name, expected in zip(("y.npy", "h.npy"), op(X, step_mask=mask, **more), strict=True):
            assert_same_bits(np.load(name), expected)


@pytest.mark.parametrize("batch_size", [0, 2])
@pytest.mark.parametrize("shape", [(8, 5), (7, 4), (7,), ()])
def test_a_step_mask_of_another_shape_is_refused(nnops_command, shape, batch_size):
    save(N.GRU(2))
    np.save("mask.npy", np.ones(shape, bool))
    line = f"run m x.npy --step-mask mask.npy --batch-size {batch_size} -o"
    assert "step_mask" in nnops_command(f"{line} y.npy", status=2).err
    assert "given twice" in nnops_command(f"{line} mask.npy", status=2).err


def test_an_empty_input(nnops_command):
    y = save(N.GRU(2), X[:0])
    assert not nnops_command("run m x.npy -o y.npy -q").out
    assert_same_bits(np.load("y.npy"), y)


def test_several_inputs_named_outputs_and_several_ops(nnops_command):
    a, b = K.placeholder((None, 5, 3)), K.placeholder((None,), "int32")
    outputs = {"total": K.sum(a, 1) + N.Embedding(7, 3)(b), "first": a[:, 0]}
    model = N.Model({"a": a, "b": b}, outputs)
    N.serialize({"models": [model, N.Dense(1)], "optimizer": K.optimizers.Adam()}, "m")
    np.save("a.npy", X), np.save("b.npy", ids := np.arange(7))
    for line, message in (
        ("a.npy b.npy -o y.npz", "--op takes 'models/0' (Model), 'models/1' (Dense)"),
        ("a.npy -o y.npz --op models/1", "never called"),
        ("a.npy -o y.npz --op models/0", "takes 2 inputs (a: float32[None, 5, 3], b: int32[None])"),
        ("a.npy b.npy -o y.npy --op models/0", "2 outputs (total, first)"),
    ):
        assert message in nnops_command(f"run m {line}", status=2).err
    nnops_command("run m a.npy b.npy -o y.npz --op models/0 --batch-size 2")
    with np.load("y.npz") as found:
        for name, expected in model({"a": X, "b": ids}).items():
            assert_same_bits(found[name], expected)


def test_a_saved_state_is_continued_or_reset(nnops_command):
    op = N.LSTM(2, stateful=True)
    fresh = save(op)
    nnops_command("run m x.npy -o y.npy --batch-size 2")
    assert_same_bits(np.load("y.npy"), op(X))
    np.save("x.npy", X[:6])
    assert "--reset-states" in nnops_command("run m x.npy -o y.npy", status=2).err
    nnops_command("run m x.npy -o y.npy --batch-size 2 --reset-states")
    assert_same_bits(np.load("y.npy"), fresh[:6])


@pytest.mark.parametrize(
    "function", [lambda x: x - K.mean(x), lambda x: K.cumsum(x, 0)[:, ::-1], lambda x: x[::-1].T[0]]
)
def test_rows_that_depend_on_each_other_are_not_cut(nnops_command, function):
    y = save(N.Lambda(function), X[:, 0])
    assert "--batch-size 0" in nnops_command("run m x.npy -o y.npy --batch-size 2", status=2).err
    nnops_command("run m x.npy -o y.npy --batch-size 0")
    assert_same_bits(np.load("y.npy"), y)


def count(x):
    return K.cast(K.shape(x)[0], "float32")


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x / count(x), "its size uses the number of rows"),
        (lambda x: x + K.cast(K.arange(K.shape(x)[0]), "float32")[:, None], "numbers the rows"),
        (lambda x: K.reshape(x.T, K.shape(x)), "its reshape combines"),
        (lambda x: x[K.cast(x[:, 0] > 0, "int64")], "axis 0"),
        (
            lambda x: K.take(K.flatten(x), K.arange(K.shape(x)[0]) * 3 - 1)[:, None] + x,
            "its take reads from other rows",
        ),
    ],
)
def test_batches_never_change_a_result_in_silence(nnops_command, function, reason):
    x = K.placeholder((None, 3))
    save(N.Model(x, K.softmax(function(x))), X[:, 0])
    assert reason in nnops_command("run m x.npy -o y.npy --batch-size 2", status=2).err
    assert not Path("y.npy").exists()


def test_a_tensorflow_function_that_may_combine_rows_gets_them_all(nnops_command):
    tf = pytest.importorskip("tensorflow")
    y = (op := N.Lambda(lambda x: tf.roll(x, 1, 0)))(X)
    N.serialize(op, "m", allow_pickle=True)
    np.save("x.npy", X)
    note = nnops_command("run m x.npy -o y.npy --batch-size 2 --allow-pickle").err
    assert "all rows at once: its tf.roll may combine" in note
    assert_same_bits(np.load("y.npy"), y)


def test_an_op_that_takes_one_batch_size(nnops_command):
    x = K.placeholder((2, 5, 3))
    N.serialize(N.Model(x, x * 2), "m")
    np.save("x.npy", X[:6])
    nnops_command("run m x.npy -o y.npy --batch-size 2")
    assert_same_bits(np.load("y.npy"), X[:6] * 2)


def test_a_large_input_is_never_held_whole(nnops_command):
    save(N.Lambda(lambda x: x + 1), x := np.zeros((4096, 1024), np.float32))
    nnops_command("run m x.npy -o y.npy")  # so that imports are not counted
    for output in ("y.npy", "y.npz"):
        tracemalloc.start()
        nnops_command(f"run m x.npy -o {output} --batch-size 64")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < x.nbytes / 8
    assert_same_bits(np.load("y.npy"), x + 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m absent.npy -o y.npy", "absent.npy: No such file"),
        ("m m -o y.npy", "not a .npy file"),
        ("m cut.npy -o y.npy", "cut short"),
        ("m objects.npy -o y.npy", "real numbers"),
        ("m floats.npy -o y.npy --batch-size 2", "integer ids"),
        ("m late.npy -o y.npy --batch-size 2", "9"),
        ("m x.npy -o y.npy --lengths x.npy", "takes no keyword 'lengths'"),
        ("m x.npy -o y.npy --batch-axis 3", "axis 3"),
        ("m x.npy -o x.npy", "given twice"),
        ("m x.npy -o m", "given twice"),
        ("m x.npy -o .", "not a regular file"),
        ("m x.npy -o m/y.npy", "cannot write"),
        ("m x.npy -o y.csv", "y.csv ends in .csv, but would hold the npy format"),
        ("m x.npy -o y.NPY.GZ", "ends in .GZ"),
        ("m x.npy -o y.npy -o z.npz", "z.npz ends in .npz"),
        ("m x.npy -o -", "standard output"),
        ("bare x.npy -o y.npy", "structure only"),
        ("data x.npy -o y.npy", "holds no op"),
    ],
)
def test_a_failed_run_changes_no_file(nnops_command, line, message):
    save(op := N.Embedding(7, 2), np.arange(7))
    N.serialize(op, "bare", save_variables=False), N.serialize([1], "data")
    np.save("y.npy", 0), np.save("floats.npy", X), np.save("objects.npy", np.array([None]))
    np.save("late.npy", [0, 1, 2, 3, 9])
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in nnops_command(f"run {line}", status=2).err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing(nnops_command, monkeypatch, number):
    save(N.Dense(2))
    monkeypatch.setattr(ArrayFile, "write", lambda *_: signal.raise_signal(number))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        nnops_command("run m x.npy -o y.npy --batch-size 2", status=128 + number)
    finally:
        signal.signal(signal.SIGINT, before)
    assert sorted(os.listdir()) == ["m", "x.npy"]


def test_an_outputs_suffix_may_be_in_capitals_or_name_no_format(nnops_command):
    y = save(N.Dense(2))
    for name in ("y.NPZ", "y", "y.v2"):
        nnops_command(f"run m x.npy -o {name}")
    with np.load("y.NPZ") as members:
        assert_same_bits([members["y"], np.load("y"), np.load("y.v2")], [y] * 3)


def test_progress_is_shown_on_a_terminal(nnops_command, monkeypatch):
    save(N.Dense(2))
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert "7/7" in nnops_command("run m x.npy -o y.npy --batch-size 2").err


def test_convert_to_torchs_layout_and_back(nnops_command):
    y = save(N.LSTM(4, num_layers=2, b_init=K.initializers.normal))
    assert nnops_command("convert m w.safetensors --json").json["to"] == "torch"
    nnops_command("convert w.safetensors back.nnops")
    assert_same_bits(N.deserialize("back.nnops")(X), y)
    assert "--override" in nnops_command("convert m back.nnops", status=2).err
    nnops_command("convert m back.nnops --override")


def test_convert_takes_hints(nnops_command):
    y = save(N.CudnnRNN(4, rnn_mode="rnn_relu"))
    nnops_command("convert m flat.npy")
    np.load("flat.npy").tofile("raw")
    for line, message in (
        ("flat.npy b.nnops", "--hint NAME=VALUE"),
        ("raw b.nnops", "--from FRAMEWORK"),
        ("flat.npy b.nnops --hint units", "NAME=VALUE"),
        ("flat.npy b.nnops --hint source=x", "unknown hint"),
        ("m b.nnops --hint units=4", "needs no --hint"),
        ("m b.txt", "--to takes"),
        ("m b.npy --lengths", "onnx and saved_model"),
        ("m - --to nnops", "standard output"),
        ("m b.pt --to onnx", "would hold the onnx format; end it in .onnx"),
        ("m b.npz --to cudnn", "end it in .npy"),
        ("m b.h5 --to torch", "ends in .h5"),
        ("m b.onnx --to saved_model", "drop the suffix"),
        ("absent b.nnops", "no file"),
    ):
        assert message in nnops_command(f"convert {line}", status=2).err
    hints = "--hint rnn_mode=rnn_relu --hint units=4 --hint input_dim=3 --hint bidirectional=False"
    nnops_command(f"convert flat.npy b.nnops --from cudnn {hints} --hint num_layers=1")
    assert_same_bits(N.deserialize("b.nnops")(X), y)


def test_convert_joins_repeated_prefixes_and_refuses_other_repeats(nnops_command):
    stack = N.Sequence([N.GRU(3), N.GRU(3)])
    y = stack(X)
    states = [interop.export_rnn(rnn, "torch") for rnn in stack]
    np.savez(
        "w.npz", **{f"{n}.{k}": a for n, s in zip("10", states, strict=True) for k, a in s.items()}
    )
    line = "convert w.npz m.nnops --hint prefix=1 --hint prefix=0 --hint stacked=true"
    assert "twice" in nnops_command(f"{line} --hint stacked=false", status=2).err
    assert "RNN alone, a 2-layer gru" in nnops_command(line).out
    np.testing.assert_array_equal(N.deserialize("m.nnops")(X), y)


def test_convert_says_what_it_left_out_and_spares_its_source(nnops_command):
    model = N.Sequence([N.GRU(3), N.Dense(2)])
    y = model(X)
    N.serialize(model, "m")
    assert "only the RNN weights" in nnops_command("convert m w.npy").out
    for destination in ("./m --to cudnn", ". --to cudnn", ". --to nnops", ".. --to cudnn"):
        nnops_command(f"convert m {destination} --override", status=2)
    np.testing.assert_array_equal(N.deserialize("m")(X), y)


def test_convert_a_whole_model_to_onnx(nnops_command):
    runtime = pytest.importorskip("onnxruntime")
    model, lengths = N.Sequence([N.GRU(4), N.Dense(2)]), np.arange(7, dtype=np.int32) % 6
    y = model(X, lengths=lengths)
    N.serialize({"model": model, "epoch": 3}, "m")
    nnops_command("convert m m.onnx --lengths")
    (found,) = runtime.InferenceSession("m.onnx").run(None, {"x": X, "lengths": lengths})
    np.testing.assert_allclose(found, y, atol=1e-5)

    mask = X[..., 0] > 0
    nnops_command("convert m masked.onnx --step-mask")
    (found,) = runtime.InferenceSession("masked.onnx").run(None, {"x": X, "step_mask": mask})
    np.testing.assert_allclose(found, model(X, step_mask=mask), atol=1e-5)

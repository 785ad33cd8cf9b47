"""Checkpoints of TensorFlow 1's own cells, which TensorFlow 2 still carries privately."""

import numpy as np
import pytest
from foreign import X, assert_close, assuming, fixture_path, imported, noise, refused

from nnops import interop
from nnops import nnet as N

tf = pytest.importorskip("tensorflow")
cells = pytest.importorskip("tensorflow.python.keras.layers.legacy_rnn.rnn_cell_impl")
v1 = tf.compat.v1
pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")


def stack(make, depth=2):
    return cells.MultiRNNCell([make() for _ in range(depth)])


def one_way(cell, **settings):
    return lambda x: v1.nn.dynamic_rnn(cell(), x, dtype=tf.float32, **settings)[0]


def both_ways(cell):
    return lambda x: tf.concat(
        v1.nn.bidirectional_dynamic_rnn(cell(), cell(), x, dtype=tf.float32)[0], 2
    )


def save(network, folder):
    """Write a training checkpoint of `network`, and give its prefix and its outputs."""
    with tf.Graph().as_default(), v1.Session() as session:
        y = network(tf.constant(X))
        parameters = v1.trainable_variables()
        v1.train.ExponentialMovingAverage(0.9).apply(parameters)
        v1.train.RMSPropOptimizer(0.1).apply_gradients([(p, p) for p in parameters])
        session.run(v1.global_variables_initializer())
        session.run([p.assign(noise(*p.shape, seed=i)) for i, p in enumerate(parameters)])
        return v1.train.Saver().save(session, str(folder / "model"), 7), session.run(y)


def test_any_part_of_a_checkpoint_names_it_and_forget_bias_is_assumed(tmp_path):
    prefix, y = save(one_way(lambda: stack(lambda: cells.LSTMCell(3), 11), scope="a/b"), tmp_path)
    for path in (
        prefix,
        f"{prefix}.index",
        f"{prefix}.meta",
        f"{prefix}.data-00000-of-00001",
        tmp_path,
    ):
        assert_close(assuming("forget_bias=1.0", path)(X), y)


@pytest.mark.parametrize("name", ["bob's", 'a "b"\tc', "modèle 模型", "inner/model"])
def test_the_checkpoint_file_may_escape_a_name(name, tmp_path):
    rnn, folder = N.GRU(3), tmp_path / "run"
    y = rnn(X)
    interop.export_rnn(rnn, "tf1", folder / name)
    recorded = name if "/" in name else str(folder / name)
    v1.train.update_checkpoint_state(str(folder), recorded)
    if "/" in name:
        (folder / "checkpoint").write_text(f"model_checkpoint_path:'{name}' # by hand")
    moved = folder.rename(tmp_path / "moved")
    for path in (moved, moved / "checkpoint"):
        assert_close(imported(path)(X), y)


def test_a_checkpoint_file_that_leads_nowhere_is_named(tmp_path):
    for cause, text in (
        ("'.*gone', which is not", 'model_checkpoint_path: "gone"'),
        ("not T", "?"),
    ):
        (tmp_path / "checkpoint").write_text(text)
        refused(f"file 'checkpoint'.* {cause}", tmp_path)


def test_a_path_that_tensorflow_takes_for_a_pattern_is_named(tmp_path):
    rnn = N.GRU(3)
    rnn(X)
    interop.export_rnn(rnn, "tf1", tmp_path / "run[1]" / "model")
    refused("for a pattern. Rename", tmp_path / "run[1]")
    imported((tmp_path / "run[1]").rename(tmp_path / "run"))


def test_a_gru_with_a_variable_more_is_refused():
    rnn = N.GRU(3)
    rnn(X)
    arrays = interop.export_rnn(rnn, "tf1")
    gain = next(iter(arrays)).replace("kernel", "gamma")
    refused(f"also holds '{gain}'", {**arrays, gain: noise(6)})


def test_a_cell_that_may_have_been_used_twice_is_reported(tmp_path):
    prefix, _ = save(one_way(lambda: cells.MultiRNNCell([cells.LSTMCell(4)] * 2)), tmp_path)
    assuming("one cell repeated", prefix, forget_bias=1)
    imported(prefix, forget_bias=1, num_layers=1)
    cell = {"kernel": noise(7, 12), "bias": noise(12)}
    forward = {f"bidirectional_rnn/fw/lstm_cell/{name}": array for name, array in cell.items()}
    assuming("both fw and bw", forward, forget_bias=1)


@pytest.mark.parametrize(
    ("wrapper", "variable"), [("", "carry_w"), ("output_projection_wrapper/", "kernel")]
)
def test_a_wrapper_with_variables_parts_a_stack(wrapper, variable):
    arrays = {
        f"rnn/multi_rnn_cell/cell_{depth}/{wrapper}{name}": noise(*shape)
        for depth in (0, 1)
        for name, shape in (
            ("lstm_cell/kernel", (8, 16)),
            ("lstm_cell/bias", (16,)),
            (variable, (4, 4)),
        )
    }
    refused("2 RNNs", arrays)
    assuming(f"wrapper that holds .*{variable}", arrays, prefix="cell_0", forget_bias=1)


def test_a_renamed_cell_needs_its_mode(tmp_path):
    prefix, y = save(
        both_ways(lambda: cells.BasicLSTMCell(3, forget_bias=2.5, name="enc")), tmp_path
    )
    refused("pass rnn_mode", prefix)
    assert_close(imported(prefix, rnn_mode="lstm", forget_bias=2.5)(X), y)


def test_a_stack_in_each_direction_is_two_rnns(tmp_path):
    prefix, y = save(both_ways(lambda: stack(lambda: cells.BasicRNNCell(3, tf.nn.relu))), tmp_path)
    refused("tanh or ReLU", prefix)
    refused("2 RNNs", prefix, rnn_mode="rnn_relu")
    assert_close(imported(prefix, rnn_mode="rnn_relu", prefix="fw")(X), y[..., :3])
    backward = assuming("reverse the outputs", prefix, rnn_mode="rnn_relu", prefix="bw")
    assert_close(backward(X)[:, ::-1], y[..., 3:])
    both = N.Bidirectional(N.CudnnRNN(3, rnn_mode="rnn_relu", num_layers=2))
    with pytest.warns(interop.ConversionWarning):
        interop.load_rnn_weights(both, prefix, prefix=["fw", "bw"])
    assert_close(both(X), y)


@pytest.mark.parametrize(
    ("cause", "cell"),
    [
        ("peephole", lambda: cells.LSTMCell(3, use_peepholes=True)),
        ("projection", lambda: cells.LSTMCell(3, num_proj=2)),
        ("reset gate", lambda: cells.GRUCell(3, name="renamed")),
    ],
)
def test_other_cells_are_refused(cause, cell, tmp_path):
    refused(cause, save(one_way(cell), tmp_path)[0])


def test_layers_of_unequal_width_are_separate_rnns(tmp_path):
    network = one_way(lambda: cells.MultiRNNCell([cells.LSTMCell(3), cells.LSTMCell(2)]))
    prefix, y = save(network, tmp_path)
    refused("2 RNNs", prefix)
    lower, upper = (imported(prefix, prefix=f"cell_{i}", forget_bias=1) for i in (0, 1))
    assert_close(upper(lower(X)), y)


def test_the_block_cell_has_the_same_layout():
    kernel, bias, zeros = noise(7, 12), noise(12), np.zeros((3, 3), np.float32)
    *_, h = tf.raw_ops.BlockLSTM(
        **{"seq_len_max": np.int64(5), "x": X.swapaxes(0, 1), "w": kernel, "b": bias},
        **{"cs_prev": zeros, "h_prev": zeros, "wci": zeros[0], "wcf": zeros[0], "wco": zeros[0]},
        cell_clip=-1,
    )
    arrays = {"rnn/lstm_fused_cell/weights:0": kernel, "rnn/lstm_fused_cell/biases:0": bias}
    arrays |= {"rnn/logits/weights:0": noise(3, 2), "rnn/logits/biases:0": noise(2)}
    assert_close(imported(arrays, forget_bias=1)(X), h.numpy().swapaxes(0, 1))


def test_a_cudnn_compatible_cell_has_no_forget_bias():
    refused("contradicts", fixture_path("tf1_cudnn_lstm_2uni_h9"), forget_bias=1)


def test_a_size_beyond_the_data_file_is_refused(tmp_path):
    prefix, _ = save(one_way(lambda: cells.LSTMCell(3)), tmp_path)
    next(tmp_path.glob("*.data-*")).write_bytes(bytes(16))
    refused("declares a size", prefix)

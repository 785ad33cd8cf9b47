"""What can be tested of the tensorflow engine's GPU path without a GPU.

The real op is traced. To run the graph around it, a stand-in built on PyTorch's RNN modules takes
its place, with the op's conventions and the worst behaviour that it is allowed.
"""

import numpy as np
import pytest
from cudnn_checks import check_awkward_batches, check_case, check_two_losses
from support import cudnn_cases, randn

import nnops
from nnops import backend as K
from nnops.graph import lower
from nnops.graph.traversal import post_order

tf = pytest.importorskip("tensorflow")
torch = pytest.importorskip("torch")

from nnops.engines import tensorflow as engine  # noqa: E402
from nnops.engines.tensorflow import executable, rnn_cudnn, storage, table  # noqa: E402


def cudnn(mode, bidirectional, lengths, x, params, *states):
    assert x.numel() and lengths.shape == x.shape[:1] and lengths.min() >= 1
    batch, slots, units = states[0].shape
    options = {"nonlinearity": mode[4:]} if mode.startswith("rnn") else {}
    layers = slots // (1 + bidirectional)
    module = getattr(torch.nn, mode.partition("_")[0].upper())(
        x.shape[2], units, layers, bidirectional=bidirectional, **options
    )
    named = sorted(module.named_parameters(), key=lambda item: item[0].startswith("bias"))
    pieces = params.split([parameter.numel() for _, parameter in named])
    weights = {name: piece.view_as(p) for (name, p), piece in zip(named, pieces, strict=True)}
    first = tuple(state.reshape(slots, batch, units) for state in states)  # the same memory
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
    arguments = (packed, first if mode == "lstm" else first[0])
    y, last = torch.func.functional_call(module, weights, arguments)
    y, _ = torch.nn.utils.rnn.pad_packed_sequence(y, True, np.nan, x.shape[1])
    finals = [state.reshape(batch, slots, units) for state in (last if mode == "lstm" else [last])]
    return [y + 0 * x.sum(), *finals]  # NaN in the padding spoils everything


def stand_in(*, input, input_h, input_c, params, sequence_lengths, rnn_mode, direction, **attrs):
    assert (attrs["input_mode"], attrs["time_major"]) == ("linear_input", False)
    states = [input_h, input_c] if rnn_mode == "lstm" else [input_h]

    def forward(lengths, *arrays):
        tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
        return tensors, cudnn(
            rnn_mode, direction == "bidirectional", torch.tensor(lengths), *tensors
        )

    def values(*arrays):
        return [output.detach().numpy() for output in forward(*arrays)[1]]

    def slopes(*arrays):
        tensors, outputs = forward(*arrays[: 3 + len(states)])
        upstream = list(map(torch.tensor, arrays[3 + len(states) :]))
        return [gradient.numpy() for gradient in torch.autograd.grad(outputs, tensors, upstream)]

    @tf.custom_gradient
    def op(*inputs):
        tapes = [True] if attrs["is_training"] else []

        def gradient(*upstream):
            assert tapes and tapes.pop()  # A backward pass overwrites what the forward one kept.
            arguments = [sequence_lengths, *inputs, *upstream]
            return tf.numpy_function(slopes, arguments, [tf.float32] * len(inputs))

        types = [tf.float32] * (1 + len(states))
        return tf.numpy_function(values, [sequence_lengths, *inputs], types), gradient

    return op(input, params, *states)


@pytest.fixture
def pretend_gpu(monkeypatch):
    monkeypatch.setattr(executable, "has_gpu", lambda: True)
    monkeypatch.setitem(storage.DEVICES, "gpu", "/CPU:0")
    nnops.configure(engine="tensorflow", device="gpu")
    rnn_cudnn.passes_self_check.cache_clear()
    yield lambda op: monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", op)
    rnn_cudnn.passes_self_check.cache_clear()


@pytest.mark.parametrize("mode", ["lstm", "gru", "rnn_tanh", "rnn_relu"])
def test_recorded_cases_through_the_stand_in(pretend_gpu, mode):
    pretend_gpu(stand_in)
    names = sorted(name for name in cudnn_cases() if name.startswith(mode))
    for name in names[0], names[-3], names[-1]:
        check_case(name)


@pytest.mark.parametrize("mode", ["lstm", "gru"])
def test_the_precautions(pretend_gpu, mode):
    pretend_gpu(stand_in)
    check_awkward_batches(mode)


def test_two_losses_share_no_tape(pretend_gpu):
    pretend_gpu(stand_in)
    check_two_losses("lstm")


@pytest.mark.parametrize(("mode", "losses"), [("lstm", 0), ("lstm", 1), ("gru", 0), ("gru", 2)])
def test_the_real_op_is_traced_with_its_gradient(mode, losses):
    X, lengths = K.placeholder((None, None, 3)), K.placeholder((None,), "int64")
    outputs = K.cudnn_rnn(X, 5, mode, 2, lengths=lengths, is_bidirectional=True)
    wrt = [X, *K.ComputationGraph(outputs).parameters]
    slopes = [slope for output in outputs[:losses] for slope in K.gradients(output, wrt)]
    program = lower([X, lengths], [*outputs, *slopes], training=False)
    rows = table.TABLE | rnn_cudnn.ROWS

    @tf.function(autograph=False)
    def run(*inputs):
        return engine.evaluate(program, inputs, lambda v: tf.constant(v.read()), rows)[0]

    traced = run.get_concrete_function(*(tf.TensorSpec(x.shape, x.dtype) for x in program.inputs))
    operations = traced.graph.get_operations()
    op, *repeats = (op for op in operations if op.type == "CudnnRNNV3")
    attrs = ("rnn_mode", "input_mode", "direction", "is_training", "time_major", "dropout")
    expected = [mode.encode(), b"linear_input", b"bidirectional", losses > 0, False, 0]
    assert list(map(op.get_attr, attrs)) == expected
    assert op.inputs[3].shape == [K.cudnn_params_size(3, 5, 2, mode, is_bidirectional=True)]
    assert op.inputs[2].shape.rank == (3 if mode == "lstm" else 0)
    assert op.op_def.is_stateful  # or Grappler would merge the repeats
    reserves = [op.inputs[11].op for op in operations if op.type == "CudnnRNNBackpropV3"]
    assert reserves == ([op, *repeats] if losses else repeats) and len(reserves) == losses
    # Each gradient comes from that op, so none was filled in with zeros.
    for slope in traced.outputs[len(outputs) :]:
        sources = post_order([slope.op], lambda op: [tensor.op for tensor in op.inputs])
        assert any(op.type == "CudnnRNNBackpropV3" for op in sources)


def scrambling(**arguments):
    y, h = stand_in(**arguments)
    return y, tf.transpose(h, [1, 0, 2])


@pytest.mark.parametrize(("op", "problem"), [(scrambling, "differs"), (None, "failed")])
def test_a_failed_self_check_warns_and_uses_the_loop(pretend_gpu, op, problem):
    if op:
        pretend_gpu(op)
    elif tf.config.list_physical_devices("GPU"):
        pytest.skip("the real op can run here")
    y = K.cudnn_rnn(randn(2, 3, 4), 5, "gru")[0]
    run = K.function([], y)
    with pytest.warns(nnops.FallbackWarning, match=f"cuDNN gru {problem}"):
        found = run()
    assert run.implementation["rnn"] == "loop"
    nnops.configure(device="cpu")
    np.testing.assert_allclose(found, K.eval(y, engine="exact"), atol=1e-6)


@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_holds_during_a_step_alone(pretend_gpu, monkeypatch, tf32):
    enabled = tf.config.experimental.tensor_float_32_execution_enabled
    monkeypatch.setitem(table.TABLE, "not", lambda x: tf.numpy_function(enabled, [], tf.bool))
    nnops.configure(tf32=tf32)
    before = enabled()
    assert K.eval(~K.constant(True)) == tf32
    assert enabled() == before


def test_a_bad_index_is_an_error_where_gather_accepts_it(pretend_gpu, monkeypatch):
    gather = tf.gather

    def forgiving(x, indices, axis):
        with tf.device("/GPU:0"):  # which soft placement turns into the CPU
            return gather(x, tf.clip_by_value(indices, 0, 2), axis=axis)

    monkeypatch.setattr(tf, "gather", forgiving)
    indices, count = K.placeholder((None,), "int64"), K.variable(0)
    step = K.function(indices, K.take(np.arange(3.0), indices), {count: count + 1})
    assert (step([2, 0]).tolist(), step([]).tolist()) == ([2, 0], [])
    with pytest.raises(IndexError, match="3 is out of range for an axis of size 3"):
        step([0, 3])
    assert K.get_value(count) == 2

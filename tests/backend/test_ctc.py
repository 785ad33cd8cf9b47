"""The CTC loss against PyTorch, its errors, and the greedy decoder."""

import itertools

import numpy as np
import pytest
from support import assert_same_bits, randn, require_engine

from nnops import backend as K
from nnops import interop
from nnops import nnet as N
from nnops.errors import ArgumentError, DTypeError, ShapeError

LABELS = np.array([[1, 1, 2, 3], [3, 2, -1, -1], [9, 9, 9, 9], [2, 2, 2, 0], [0, 0, 0, 0]])
LOGITS = randn(5, 9, 5) * 3
LABEL_LENGTHS, LOGIT_LENGTHS = np.array([4, 2, 0, 3, 0]), np.array([9, 6, 4, 5, 0])
BATCH = LABELS, LOGITS, LABEL_LENGTHS, LOGIT_LENGTHS


def placeholders():
    return [K.placeholder([None] * a.ndim, a.dtype) for a in BATCH]


def with_gradient(blank=0, engine="exact"):
    require_engine(engine)
    loss = K.losses.ctc(*(inputs := placeholders()), blank)
    return K.function(inputs, [loss, K.gradients(loss, inputs[1])], engine=engine)


def from_pytorch(labels, logits, label_lengths, logit_lengths, blank):
    torch = pytest.importorskip("torch")
    x = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    given = map(torch.tensor, (labels.clip(0, logits.shape[2] - 1), logit_lengths, label_lengths))
    logs = x.log_softmax(2).transpose(0, 1)
    (loss := torch.nn.functional.ctc_loss(logs, *given, blank, "none").mean()).backward()
    return loss.item(), x.grad.numpy()


def test_it_is_pytorchs_whatever_the_padding_holds(engine):
    real = np.arange(9) < LOGIT_LENGTHS[:, None]
    padded = np.where(real[..., None], LOGITS, np.nan)
    run = with_gradient(engine=engine)
    found = run(LABELS, padded, LABEL_LENGTHS, LOGIT_LENGTHS)
    for ours, theirs in zip(found, from_pytorch(*BATCH, 0), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6)
    with pytest.raises(ShapeError, match="ctc: a label is longer than its logits allow"):
        run(LABELS, LOGITS, LABEL_LENGTHS, [9, 6, 4, 4, 0])  # 2 2 2 needs five steps


@pytest.mark.parametrize("scale", [0, 8])
def test_a_long_row_with_the_blank_last(scale):
    labels = np.random.default_rng(0).integers(0, 5, (2, 150))
    batch = labels, randn(2, 600, 6) * scale, np.array([150, 90]), np.array([600, 500])
    (loss, slope), (wanted, wanted_slope) = with_gradient(-1)(*batch), from_pytorch(*batch, 5)
    assert loss == pytest.approx(wanted, rel=1e-5)
    np.testing.assert_allclose(slope, wanted_slope, atol=2e-4)


def test_a_class_may_be_forbidden_and_labels_may_all_be_empty():
    run, logits = with_gradient(), np.array([[[0, 0, -np.inf]] * 2], "f4")
    loss, slope = run([[1]], logits, [1], [2])
    assert loss == pytest.approx(-np.log(3 / 4)) and np.isfinite(slope).all()
    assert run([[2]], logits, [1], [2])[0] == np.inf
    assert run(np.zeros((1, 0), int), logits, [0], [2])[0] == pytest.approx(np.log(4))


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, LABELS + 2, "a class other than the blank"),
        (0, LABELS - 1, "a class other than the blank"),
        (2, [5, 2, 0, 3, 0], "label_lengths must be from 0 to the padded length"),
        (3, [9, 6, 4, 5, -1], "logit_lengths must be from 0 to the padded length"),
        (3, [9], "shape"),
    ],
)
def test_bad_data_is_refused(position, value, message):
    with pytest.raises(ShapeError, match=message):
        with_gradient()(*BATCH[:position], value, *BATCH[position + 1 :])


def test_bad_arguments_are_refused():
    with pytest.raises(ArgumentError, match="blank must be one of the 5 classes"):
        K.losses.ctc(*BATCH, blank=5)
    with pytest.raises(DTypeError, match="integer labels"):
        K.losses.ctc(LABELS * 1.0, *BATCH[1:])
    with pytest.raises(ShapeError, match=r"logits of shape \[batch, time, classes\]"):
        K.losses.ctc(LABELS, LOGITS[0], None, None)


def test_greedy_decoding(engine):
    labels, lengths = K.eval(K.ctc_greedy_decode(LOGITS[..., :3], LOGIT_LENGTHS, blank=1))
    for row, steps, found, length in zip(LOGITS, LOGIT_LENGTHS, labels, lengths, strict=True):
        wanted = [c for c, _ in itertools.groupby(row[:steps, :3].argmax(1)) if c != 1]
        assert length == len(wanted) and found.tolist() == wanted + [-1] * (9 - length)


def test_both_go_into_a_file_and_through_onnx():
    require_engine("exact")
    runtime = pytest.importorskip("onnxruntime")
    inputs = placeholders()
    model = N.Model(inputs, [K.losses.ctc(*inputs), *K.ctc_greedy_decode(inputs[1], inputs[3])])
    wanted = model(list(BATCH))
    session = runtime.InferenceSession(interop.export_onnx(model).SerializeToString())
    exported = session.run(
        None, {p.name: a for p, a in zip(session.get_inputs(), BATCH, strict=True)}
    )
    loaded = N.deserialize(N.serialize(model))(list(BATCH))
    for ours, from_file, from_onnx in zip(wanted, loaded, exported, strict=True):
        assert_same_bits(from_file, ours)
        np.testing.assert_allclose(from_onnx, ours, 1e-5)

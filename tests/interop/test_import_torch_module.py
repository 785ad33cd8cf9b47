"""Live PyTorch modules, against their own outputs at other sizes than the example's."""

import copy

import numpy as np
import pytest
from support import randn, require_engine

from nnops import interop
from nnops import nnet as N
from nnops.errors import ArgumentError, IncompatibleWeightsError
from nnops.graph.traversal import leaves

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn = torch.nn


@pytest.fixture(autouse=True)
def exact():
    require_engine("exact")
    torch.manual_seed(0)


def assert_same_outputs(found, expected):
    for a, b in zip(leaves(found), leaves(expected), strict=True):
        np.testing.assert_allclose(a, b.detach().numpy(), rtol=1e-4, atol=1e-5, strict=True)


def test_a_module_keeps_its_names_its_open_sizes_and_its_mode():
    module = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GLU(1), nn.Dropout()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 2)),
    )
    model = interop.import_model(module, example=randn(1, 3, 8, 8))
    assert module.training
    assert model.input_shape == (None, 3, None, None)
    assert {p.name for p in model.parameters} == dict(module.named_parameters()).keys()
    x = randn(3, 3, 5, 11)
    assert_same_outputs(model(x), module.eval()(torch.tensor(x)))


def test_a_recurrent_module_with_nested_inputs_and_outputs():
    module = nn.LSTM(3, 4, num_layers=2, batch_first=True)
    states = torch.zeros(2, 5, 4)
    model = interop.import_model(module, example=(torch.zeros(5, 6, 3), (states, states)))
    assert [type(child) for child in model.children] == [N.CudnnRNN] * 2
    x, h, c = map(torch.tensor, (randn(3, 9, 3), randn(2, 3, 4), randn(2, 3, 4, seed=1)))
    assert_same_outputs(model(x.numpy(), h.numpy(), c.numpy()), module(x, (h, c)))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(2, 3, batch_first=True, bidirectional=True)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]


def test_packed_sequences_keep_their_time_axis_open():
    example = torch.ones(3, 5, 2), torch.tensor([4, 5, 2])
    model = interop.import_model(module := Packed(), example=example)
    x, lengths = randn(2, 8, 2), np.array([3, 8])
    assert_same_outputs(model(x, lengths), module(torch.tensor(x), torch.tensor(lengths)))


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(2, 2, batch_first=True)

    def forward(self, x, scale):
        return self.rnn(x)[0] * scale / int(x.shape[1])


def test_a_size_that_the_exporter_keeps_is_fixed():
    example = {"x": torch.ones(2, 5, 2), "scale": torch.tensor(1.0)}
    with pytest.warns(interop.ConversionWarning, match="axis 1 of x"):
        model = interop.import_model(module := Unrolled(), example=example, constants={"scale": 3})
    assert model.input_shape == (None, 5, 2)
    assert_same_outputs(model(x := randn(4, 5, 2)), module(torch.tensor(x), 3))


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.frozen = nn.GRU(2, 2), nn.Linear(2, 2, bias=False).requires_grad_(False)
        self.temperature = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("offset", torch.tensor([1.0, 2.0]))

    def forward(self, a, b):
        return self.frozen(self.rnn(a + self.offset)[0] - self.rnn(b)[0]) / self.temperature


def test_what_the_module_shares_freezes_or_buffers_stays_so():
    model = interop.import_model(Siamese(), example=(torch.ones(3, 4, 2), torch.ones(3, 4, 2)))
    (rnn,) = model.children
    own = {p.name: p.trainable for p in model.parameters if p not in rnn.parameters}
    assert own == {"temperature": True, "frozen.weight": False}


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.GRU(2, 2, bidirectional=True)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.student.weight_hh_l0_reverse.requires_grad_(False)

    def forward(self, x):
        return self.student(x)[0] - self.teacher(x)[0]


def test_rnns_with_equal_weights_stay_apart_and_frozen():
    student, teacher = interop.import_model(Towers(), example=torch.ones(3, 4, 2)).children
    assert (student.name, teacher.name) == ("student.GRU", "teacher.GRU")
    assert not teacher.trainable_parameters
    frozen = [p.name for p in student.parameters if not p.trainable]
    assert len(frozen) == 3 and all("bw_R" in name for name in frozen)


class Before(nn.Module):
    def __init__(self, function, layer):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.layer(self.function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x / x.max().item(),
        lambda x: torch.from_numpy(np.tanh(np.asarray(x))),
        lambda x: sum(x for _ in range(x.long().max())),
    ],
)
def test_values_that_a_trace_would_keep_are_refused(function):
    with pytest.raises(IncompatibleWeightsError, match=rf"py:{function.__code__.co_firstlineno},"):
        interop.import_model(Before(function, nn.GRU(2, 2)), example=torch.ones(3, 4, 2))


def test_an_input_that_a_trace_keeps_is_noticed():
    module = Before(lambda x: x + x.data.mean(), nn.GRU(2, 2))
    with pytest.raises(IncompatibleWeightsError, match="on other values"):
        interop.import_model(module, example=torch.ones(3, 2), input_shapes={"x": (3, 2)})


def test_a_branch_on_a_size_is_not_dropped_silently():
    def function(x):
        return -x if x.shape[0] > 20 else x

    with pytest.warns(interop.ConversionWarning, match="the path that the example's sizes take"):
        interop.import_model(Before(function, nn.GRU(2, 2)), example=torch.ones(3, 2))
    with pytest.warns(interop.ConversionWarning, match="axis 0 of x"):
        model = interop.import_model(Before(function, nn.Linear(2, 2)), example=torch.ones(3, 2))
    assert model.input_shape == (3, 2)


def test_what_cannot_be_traced_or_run_is_explained():
    with pytest.raises(ArgumentError, match="needs example="):
        interop.import_model(nn.GRU(2, 2))
    with pytest.raises(ArgumentError, match="does not run on the example"):
        interop.import_model(nn.GRU(2, 2), example=torch.ones(1, 1, 3))
    with pytest.raises(IncompatibleWeightsError, match="PyTorch cannot export it"):
        interop.import_model(nn.LSTM(2, 3, proj_size=2), example=torch.ones(1, 1, 2))

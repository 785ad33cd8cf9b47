"""Modules that the installed PyTorch builds, saves and runs."""

import zipfile

import numpy as np
import pytest
from foreign import X, assert_close, assuming, imported, refused

torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")
prune = pytest.importorskip("torch.nn.utils.prune")
nn = torch.nn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def run(module, x=X):
    with torch.no_grad():
        return module(torch.as_tensor(x).transpose(0, 1))[0].transpose(0, 1).numpy()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_every_container_and_precision(dtype, tmp_path):
    module = nn.GRU(4, 3, num_layers=11, bidirectional=True).to(getattr(torch, dtype))
    state = module.state_dict()
    # The suffixes mislead on purpose.
    torch.save(state, tmp_path / "zip.h5")
    torch.save(state, tmp_path / "legacy.onnx", _use_new_zipfile_serialization=False)
    safetensors_torch.save_file(state, tmp_path / "safetensors.pt")
    rnns = [imported(source) for source in (module, state, *tmp_path.iterdir())]
    for rnn in rnns:
        assert_close(rnn(X), run(module.float()))


def test_a_training_checkpoint_with_an_averaged_copy_needs_a_prefix(tmp_path):
    model, average = (nn.ModuleDict({"rnn": nn.LSTM(4, 3), "rnn2": nn.GRU(3, 3)}) for _ in "ab")
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model.rnn(torch.as_tensor(X))[0].sum().backward()
    optimizer.step()
    parts = {"model": model, "ema": average, "optimizer": optimizer}
    path = tmp_path / "checkpoint.pt"
    torch.save({"epoch": 3, **{name: part.state_dict() for name, part in parts.items()}}, path)
    refused("4 RNNs.*\n.*'model.rnn'(.|\n)*'ema.rnn2'(.|\n)*prefix", path)
    refused("2 RNNs", path, prefix="rnn")
    refused("no RNN has the prefix 'mod'", path, prefix="mod")
    assert_close(imported(path, prefix="model.rnn")(X), run(model.rnn))
    assert_close(imported(path, prefix="ema.rnn.")(X), run(average.rnn))


def test_separate_modules_are_stacked_only_on_request():
    layers = nn.ModuleList([nn.LSTM(4, 3), nn.LSTM(3, 3)])
    refused("2 RNNs", layers.state_dict())
    assert_close(imported(layers.state_dict(), stacked=True)(X), run(layers[1], run(layers[0])))


def test_stacking_is_advised_only_where_it_works():
    refused("2 RNNs(.|\n)*stacked=True", nn.ModuleList([nn.GRU(4, 3), nn.GRU(3, 3)]))
    refused("2 RNNs(.|\n)*load_rnn_weights.$", nn.ModuleList([nn.GRU(4, 3), nn.GRU(3, 2)]))


def test_only_a_live_module_knows_its_nonlinearity():
    module = nn.RNN(4, 3, nonlinearity="relu")
    assert_close(imported(module)(X), run(module))
    refused("tanh or ReLU.*rnn_mode", module.state_dict())
    refused("contradicts", module, rnn_mode="rnn_tanh")


def test_a_cell_becomes_a_one_layer_rnn():
    cell, state = nn.LSTMCell(4, 3), None
    for step in torch.as_tensor(X).transpose(0, 1):
        state = cell(step, state)
    for source in (cell, cell.state_dict()):
        assert_close(imported(source)(X)[:, -1], state[0].detach().numpy())
    cell.norm = nn.LayerNorm(12)
    refused("custom cell", cell.state_dict())


def test_a_reparametrized_weight_is_read_only_from_the_live_module():
    module = nn.utils.parametrizations.weight_norm(nn.GRU(4, 3), "weight_hh_l0")
    assert_close(imported(module)(X), run(module))
    refused("weight_hh_l0 is missing", module.state_dict())


def pruned(module, name):
    prune.l1_unstructured(module, name, 0.3)
    prune.random_unstructured(module, name, 0.2)


HOOKS = {
    "pruned": pruned,
    "weight norm": nn.utils.weight_norm,
    "norm of the whole": lambda module, name: nn.utils.weight_norm(module, name, None),
    "norm of columns": lambda module, name: nn.utils.weight_norm(module, name, int("ih" in name)),
    "spectral norm": nn.utils.spectral_norm,
    "normed and pruned": lambda m, name: pruned(nn.utils.weight_norm(m, name, None), f"{name}_v"),
}


def trained(wrap, names):
    """An LSTM whose wrapped parameters have changed since its last call."""
    module = nn.LSTM(4, 3, num_layers=2)
    for name in names.split():
        wrap(module, name)
    run(module)
    for parameter in module.parameters():
        parameter.data += 0.2 * torch.rand_like(parameter)
    return module


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("hook", HOOKS)
def test_a_weight_that_a_hook_computes_is_computed_afresh(hook):
    module = trained(HOOKS[hook], "weight_ih_l1 weight_hh_l1 bias_hh_l0 bias_hh_l1")
    rnns = imported(module), imported(nn.ModuleDict({"rnn": module}).state_dict())
    run(module.eval())  # a hook that feeds an earlier one takes effect at the second call
    for rnn in rnns:
        assert_close(rnn(X), run(module))


@pytest.mark.parametrize("kind", ["weight_norm", "spectral_norm", "orthogonal"])
def test_a_parametrized_layer_is_not_dropped_nor_advanced(kind):
    module = trained(getattr(nn.utils.parametrizations, kind), "weight_ih_l1 weight_hh_l1")
    state = {name: value.clone() for name, value in module.state_dict().items()}
    rnn = imported(module)
    assert module.training and all(map(torch.equal, state.values(), module.state_dict().values()))
    assert_close(rnn(X), run(module.eval()))
    refused("weight_ih_l1 is missing.*Load the state", state)


def test_the_axis_of_a_square_spectral_norm_is_known_only_to_its_hook():
    module = nn.utils.spectral_norm(nn.RNN(4, 3), "weight_hh_l0", dim=1).eval()
    module.weight_hh_l0_u.copy_(module.weight_hh_l0_orig.detach().T @ module.weight_hh_l0_v)
    assert_close(imported(module)(X), run(module))
    refused("does not say how", module.state_dict(), rnn_mode="rnn_tanh")


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_that_only_observes_is_passed_over(register):
    module = trained(HOOKS["weight norm"], "weight_hh_l1")
    getattr(module, register)(lambda *arguments: None)
    assert_close(assuming("hook <lambda> only observes", module)(X), run(module))


@pytest.mark.parametrize(
    ("register", "hook"),
    [
        ("register_forward_hook", lambda module, inputs, y: (y[0].relu(), y[1])),
        ("register_forward_hook", lambda module, inputs, y: y[0]),
        ("register_forward_pre_hook", lambda module, inputs: inputs[0].clamp(-5, 5)),
        ("register_forward_pre_hook", lambda module, _: [module.bias_ih_l0.data.zero_(), None][1]),
    ],
)
def test_a_hook_that_changes_the_result_is_refused(register, hook):
    module = nn.GRU(4, 3)
    expected = run(module)
    getattr(module, register)(hook)
    refused("forward hook <lambda>.*state_dict", module)
    assert_close(imported(module.state_dict())(X), expected)


def test_another_layers_tensors_beside_a_bare_rnn_are_named_and_passed_over():
    module = nn.GRU(4, 3)
    module.head = nn.Linear(3, 2)
    for source in (module, module.state_dict()):
        assert_close(assuming("'head' is no part of the RNN", source)(X), run(module))
    refused("also holds 'rnn.head.weight'", module.state_dict(prefix="rnn."))
    refused("also holds 'lora.A'", {**module.state_dict(), "lora.A": torch.ones(2, 4)})


def test_what_a_subclass_adds_is_reported():
    class Primed(nn.GRU):
        def forward(self, x):
            return super().forward(x, self.h0.expand(1, x.shape[1], 3))

    module = Primed(4, 3)
    assuming("Primed.forward", module)
    module.h0 = nn.Parameter(torch.ones(3))
    for source in (module, module.state_dict(), module.state_dict(prefix="rnn.")):
        refused("also holds '(rnn.)?h0'", source)
    refused("its OwnLSTM is a custom", type("OwnLSTM", (nn.Module,), {})())


@pytest.mark.filterwarnings("ignore:.*is deprecated", "ignore:Converting a tensor")
def test_a_scripted_module_is_read_once_loaded(tmp_path):
    module = nn.GRU(4, 3)
    torch.jit.trace(module, torch.as_tensor(X)).save(tmp_path / "model.pt")
    refused("TorchScript.*load it yourself", tmp_path / "model.pt")
    assert_close(imported(torch.jit.load(tmp_path / "model.pt"))(X), run(module))


def test_a_live_wrapper_gives_its_raw_weight():
    wrapper = nn.ModuleDict({"module": nn.LSTM(4, 3)})
    expected = run(wrapper.module)
    wrapper.weight_hh_l0_raw = nn.Parameter(wrapper.module.weight_hh_l0.detach().clone())
    wrapper.module.weight_hh_l0.data[::2] = 0
    assert_close(imported(wrapper)(X), expected)


@pytest.mark.parametrize("core", [b"numpy.core", b"numpy._core"])
def test_numpy_values_in_a_checkpoint(core, tmp_path):
    module = nn.GRU(4, 3)
    notes = {
        "loss": np.mean([0.5]),
        "others": [np.int64(3), np.bool_(True), np.str_("a"), np.dtype("f2"), np.zeros((0, 2))],
        "generator": np.random.get_state(),
        "objects": np.array([{}, None]),
    }
    arrays = {k: np.asfortranarray(v.numpy(), ">f8") for k, v in module.state_dict().items()}
    for content in ({**module.state_dict(), **notes}, {"model": arrays, **notes}):
        torch.save(content, new := tmp_path / "new.pt")
        with zipfile.ZipFile(new) as source, zipfile.ZipFile(tmp_path / "model.pt", "w") as file:
            for name in source.namelist():
                file.writestr(name, source.read(name).replace(b"numpy._core", core))
        with torch.serialization.safe_globals([np.dtype]):
            allowed = set(torch.serialization.get_safe_globals())
            assert_close(imported(tmp_path / "model.pt")(X), run(module))
            assert set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.parametrize("holder", ["rnn", "rnn.module"])
def test_the_raw_weight_wins_over_its_dropped_copy(holder):
    module = nn.LSTM(4, 3)
    state = module.state_dict(prefix="rnn.module.")
    state[f"{holder}.weight_hh_l0_raw"] = module.weight_hh_l0
    state["rnn.module.weight_hh_l0"] = nn.functional.dropout(module.weight_hh_l0)
    assert_close(imported(state)(X), run(module))


@pytest.mark.parametrize("lost", ["bias_hh_l0", "weight_ih_l1_reverse", "_l1"])
def test_an_incomplete_state_dict_is_refused(lost):
    state = nn.LSTM(4, 3, num_layers=3, bidirectional=True).state_dict()
    refused("is missing", {name: value for name, value in state.items() if lost not in name})


def test_a_pickled_object_is_never_built(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return type(tmp_path).mkdir, (tmp_path / "ran",)

    for extra in (MakesFolder(), np.array([MakesFolder()])):
        torch.save({**nn.GRU(4, 3).state_dict(), "extra": extra}, tmp_path / "model.pt")
        refused("could run code", tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_a_huge_view_of_one_value_is_not_expanded(tmp_path):
    huge = torch.zeros(1).expand(4 * 10**6, 10**6)
    torch.save({"weight_ih_l0": huge, "weight_hh_l0": huge}, tmp_path / "model.pt")
    refused("declares a size", tmp_path / "model.pt")

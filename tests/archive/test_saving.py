"""The main job: save in one process, and get the same bits in another."""

import json
import os
import sys

import numpy as np
import pytest
import safetensors.numpy
from support import assert_same_bits, randn, run_python

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops.archive import manifest

X = randn(3, 5, 4)


def built():
    model = N.Sequence(
        [N.CudnnRNN(6, rnn_mode="gru"), N.Flatten(), N.Dense(2, activation=K.softmax)]
    )
    model(X)
    return model


def test_another_process_reproduces_the_output(tmp_path):
    x = K.variable(np.random.rand(25, 12, 8))
    weights, biases = K.init_rnn(
        8, 18, num_layers=2, num_gates="lstm", b_init=K.initializers.normal
    )
    rnn = N.CudnnRNN(num_units=18, W_init=weights, b_init=biases, rnn_mode="lstm", num_layers=2)
    y = K.eval(rnn(x))
    N.serialize(nnops=rnn, path=tmp_path / "rnn.nnops", binary_output=True, override=True)
    np.save(tmp_path / "x.npy", K.get_value(x))
    code = """
        import sys
        import numpy as np
        from nnops import backend as K, nnet as N
        rnn = N.deserialize("rnn.nnops", force_restore_vars=True)
        out = rnn(K.variable(np.load("x.npy")))
        K.initialize_all_variables()
        roles = K.role.Weight, K.role.Bias
        by_role = [v for role in roles for v in rnn.variables if K.role.has_roles(v, role)]
        np.savez("out.npz", K.eval(out), *K.get_value(by_role))
        print(len(rnn.variables), "tensorflow" in sys.modules)
    """
    assert run_python(code, cwd=tmp_path, NNOPS="seed=1,threads=1").split() == ["32", "False"]
    with np.load(tmp_path / "out.npz") as found:
        for theirs, ours in zip(found.values(), [y, *K.get_value(weights + biases)], strict=True):
            assert_same_bits(theirs, ours)


@pytest.mark.parametrize("forced", [True, False])
@pytest.mark.parametrize("form", ["file", "bytes", "folder"])
def test_every_form_round_trips_to_equal_bytes(tmp_path, form, forced):
    model = built()
    saved = N.serialize(
        model, None if form == "bytes" else tmp_path / "m", binary_output=form != "folder"
    )
    loaded = N.deserialize(saved, force_restore_vars=forced)
    assert [v.is_loaded for v in loaded.variables] == [forced] * len(model.variables)
    assert_same_bits(loaded[0](X), model[0](X))
    assert_same_bits(loaded(X), model(X))
    assert N.serialize(loaded) == N.serialize(model)
    if form == "folder":
        assert json.loads((saved / "manifest.json").read_text())["format"] == 1


def test_any_safetensors_reader_opens_the_weights():
    model = built()
    assert_same_bits(safetensors.numpy.load(N.serialize(model))["ops/2/W"], K.get_value(model[2].W))


def test_equal_models_give_equal_bytes():
    first = N.serialize(built())
    built()
    nnops.configure(seed=nnops.settings.Settings().seed)
    assert N.serialize(built()) == first


def test_sharing_survives_and_two_loads_are_independent():
    inner = N.Dense(4)
    inner(X)
    model = N.Sequence([inner, N.Sequence([inner, N.Dense(4, W_init=inner.W), inner.T])])
    y, data = model(X), N.serialize(model)
    a, b = N.deserialize(data), N.deserialize(data)
    assert a[0] is a[1][0] and a[1][1].W is a[0].W and len(a.variables) == 4
    assert_same_bits(N.Sequence([a, b])(X), model(y))
    assert len(N.deserialize(N.serialize(N.Sequence([a, b]))).variables) == 8
    K.set_value(a[0].W, np.zeros((4, 4)))
    assert not a[1][2](X).any()
    assert_same_bits(b(X), y)


def test_plain_data_keeps_its_types():
    data = {
        1: (float("inf"), -0.0, 2**70),
        ("a", None): {"$dict": [b"\0", {3}]},
        "n": np.float32(0.1),
    }
    arrays = [randn(4, 3).T[::2], np.array(["é", "bc"]), np.array(True), np.zeros((0, 2), ">u2")]
    loaded, loaded_arrays, nan = N.deserialize(N.serialize([data, arrays, float("nan")]))
    assert repr(loaded) == repr(data) and nan != nan
    assert [a.tolist() for a in loaded_arrays] == [a.tolist() for a in arrays]


def test_unbuilt_ops_structure_only_and_extras():
    assert N.deserialize(N.serialize(N.Dense(3, W_init=1.0)))(X).shape == (3, 5, 3)
    model, extra = built(), K.variable([7.0], name="threshold")
    K.set_value(model[2].b, [5, 5])
    data = N.serialize(model, save_variables=False, variables=[extra])
    fresh = N.deserialize(data)
    assert list(safetensors.numpy.load(data)) == ["extras/0"]
    assert [v.shape for v in fresh.variables] == [v.shape for v in model.variables]
    assert K.get_value(fresh[2].W).any() and not K.get_value(fresh[2].b).any()
    del extra
    assert K.get_value(K.get_all_variables(name="threshold")) == [7]


def test_training_continues_with_a_saved_optimizer(training_engine):
    def stepper(model, optimizer):
        loss = K.sum(model(K.constant(X))[:, 0])
        return K.function([], loss, optimizer.minimize(loss))

    pair = [built(), K.optimizers.Adam(0.01, clipnorm=1.0)]
    step = stepper(*pair)
    step(), step()
    resumed = stepper(*N.deserialize(N.serialize(pair)))
    assert [resumed(), resumed(), resumed()] == [step(), step(), step()]


def test_users_roles_survive_without_their_class(tmp_path):
    class Gate(K.role.Weight):
        pass

    N.serialize(K.variable(1.0, roles=Gate), tmp_path / "v")
    assert N.deserialize(tmp_path / "v").roles == (Gate,)
    code = """
        import pickle
        from nnops import backend as K, nnet as N
        v = pickle.loads(pickle.dumps(N.deserialize("v")))
        class Gate(K.role.Weight): pass
        print(K.role.has_roles(v, [Gate, K.role.Weight], match_all=True))
    """
    assert run_python(code, cwd=tmp_path).strip() == "True"


def newer(data):
    arrays = safetensors.numpy.load(data)
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    future = {**json.loads(header["__metadata__"]["nnops"]), "format": 2}
    return safetensors.numpy.save(arrays, {"nnops": manifest.dumps(future).decode()})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:50], "cut short"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "tensor .* does not match its checksum"),
        (lambda data: data.replace(b"softmax", b"sigmoid"), "manifest does not match its checksum"),
        (lambda data: b"\x80\x04pickle and more", "not an nnops file"),
        (lambda data: safetensors.numpy.save({"w": X}), "not one of nnops's"),
        (newer, "format 2, newer"),
    ],
)
def test_bad_files_are_refused(tmp_path, spoil, message):
    data = spoil(N.serialize(built()))
    (tmp_path / "bad").write_bytes(data)
    for source in (data, tmp_path / "bad"):
        with pytest.raises(nnops.ArchiveError, match=message):
            N.deserialize(source)


def test_a_missing_file(tmp_path):
    with pytest.raises(nnops.ArchiveError, match="no such file") as caught:
        N.deserialize(tmp_path / "absent")
    assert isinstance(caught.value, FileNotFoundError)


def test_a_lazy_value_is_checked_at_first_use():
    data = N.serialize(built())
    model = N.deserialize(data[:-1] + bytes([data[-1] ^ 1]), force_restore_vars=False)
    with pytest.raises(nnops.ArchiveError, match="checksum"):
        model(X)


def test_what_exists_is_kept(tmp_path):
    model, path, folder = built(), tmp_path / "m", tmp_path / "photos"
    N.serialize(model, path)
    before = path.read_bytes()
    folder.mkdir()
    (folder / "cat.jpg").write_text("meow")
    with pytest.raises(FileExistsError, match="override=True"):
        N.serialize(built(), path)
    for binary_output in (True, False):
        with pytest.raises(nnops.ArchiveError, match="did not write"):
            N.serialize(model, folder, override=True, binary_output=binary_output)
    with pytest.raises(nnops.ArchiveError, match=r"1 \(object\).*allow_pickle"):
        N.serialize([model, object()], path, override=True)
    assert path.read_bytes() == before
    assert sorted(os.listdir(tmp_path)) == ["m", "photos"] and os.listdir(folder) == ["cat.jpg"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux swaps them atomically")
def test_a_file_and_our_own_folder_replace_each_other(tmp_path):
    path = tmp_path / "m"
    for number, as_file in enumerate([True, False, True, False]):
        N.serialize(number, path, binary_output=as_file, override=True)
        assert (N.deserialize(path), path.is_file(), os.listdir(tmp_path)) == (
            number,
            as_file,
            ["m"],
        )
    (path / "notes.txt").write_text("mine")
    with pytest.raises(nnops.ArchiveError, match="did not write"):
        N.serialize(9, path, override=True)
    assert (path / "notes.txt").read_text() == "mine" and N.deserialize(path) == 3


def test_pickled_code_may_use_the_backend_wherever_nnops_is_installed():
    pytest.importorskip("dill")
    function = N.deserialize(N.serialize(lambda: K, allow_pickle=True), allow_pickle=True)
    assert function() is K

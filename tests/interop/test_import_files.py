"""Files that real frameworks wrote, and damaged or hostile versions of them."""

import io
import shutil
import zipfile

import numpy as np
import pytest
from foreign import CASES, FOREIGN, assert_close, fixture_path, imported, noise, refused
from support import ROOT, cudnn_cases, require_engine, run_python

import nnops
from nnops import interop
from nnops import nnet as N

BIAS = "model_weights/cu_dnnlstm_1/cu_dnnlstm_1/bias:0"


def test_no_case_is_missing():
    assert len(CASES) == 32


@pytest.mark.parametrize("name", sorted(CASES))
def test_each_case_matches_or_is_refused(name):
    case, path = CASES[name], fixture_path(name)
    if case["expect"] == "refuse":
        cause = case["why"].split()[2 if "sigmoid" in case["why"] else 0]
        return refused(cause.rstrip(";"), path, **case["hints"])
    data = np.load(FOREIGN / name / "io.npz")
    rnn = imported(path, return_states=True, **case["hints"])
    sizes = (rnn.rnn_mode, rnn.num_layers, rnn.is_bidirectional, rnn.num_units)
    assert sizes == tuple(case[key] for key in ("mode", "num_layers", "bidirectional", "units"))
    for key, value in zip("yhc", rnn(data["x"], lengths=data.get("lengths")), strict=False):
        if key in data:
            assert_close(value, data[key])


@pytest.mark.parametrize("name", [name for name in cudnn_cases() if name.endswith("ragged")])
def test_cudnns_own_buffer_comes_in_and_goes_out(name):
    case, (mode, layers, kind, _) = cudnn_cases()[name], name.split("-")
    sizes = {"units": case["h0"].shape[2], "input_dim": case["x"].shape[2]}
    rnn = imported(
        case["params"], rnn_mode=mode, num_layers=int(layers), bidirectional=kind == "bi", **sizes
    )
    y = rnn(case["x"], h0=case["h0"], c0=case.get("c0"), lengths=case["lengths"])
    np.testing.assert_allclose(y, case["y"], atol=3e-5)
    np.testing.assert_array_equal(interop.export_rnn(rnn, "cudnn"), case["params"])


def test_a_raw_dump_of_the_buffer_is_read_on_request(tmp_path):
    params, hints = noise(81), {"rnn_mode": "gru", "units": 3, "input_dim": 4}
    params.view(np.uint8)[:2] = 8  # as an ONNX file starts
    params.tofile(tmp_path / "dump")
    refused("Cannot import", tmp_path / "dump", **hints)
    rnn = imported(tmp_path / "dump", source="cudnn", **hints)
    np.testing.assert_array_equal(interop.export_rnn(rnn, "cudnn"), params)
    (tmp_path / "dump").write_bytes(params.tobytes() + b"\n")
    refused("whole number", tmp_path / "dump", source="cudnn", **hints)


def test_a_flat_buffer_needs_hints_that_fit():
    path = fixture_path("cntk_rnnstack_2bi_h7")
    refused("Pass rnn_mode, units and input_dim", path)
    refused("but the buffer has 2016", path, rnn_mode="lstm", units=10**9, input_dim=4)


@pytest.mark.parametrize(
    ("cause", "extra"),
    [
        *(("peephole", "fw_Ci"), ("projection", "fw_P"), ("reset gate", "fw_H1")),
        *(("also holds 'fw_h0'", "fw_h0"), ("also holds 'fw_b'", "forward_b")),
    ],
)
def test_cntk_variants_are_refused(cause, extra):
    refused(cause, {**np.load(fixture_path("cntk_lstm_1uni_h3")), extra: noise(3)})


def test_a_file_without_weights_is_called_what_it_is(tmp_path):
    (tmp_path / "model.json").write_text('{"class_name": "Sequential"}\n')
    refused("it is JSON", tmp_path / "model.json")
    for member, cause in (("config.json", "sharded"), ("model.h5", "Unpack it")):
        with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
            archive.writestr(member, "")
        refused(cause, tmp_path / "model.zip")


def test_bad_arguments_are_named(tmp_path):
    path = fixture_path("torch_nobias_1uni_h8")
    imported(path, source="torch", num_units=8)
    refused("no cntk LSTM.*one from torch", path, source="cntk")
    refused("units=9 contradicts", path, units=9)
    refused(
        "int64, not floats", {"weight_ih_l0": np.ones((4, 1), int), "weight_hh_l0": noise(4, 1)}
    )
    for wrong in ({"source": "caffe"}, {"mode": "lstm"}, {"rnn_mode": "relu"}, {"units": 0}):
        with pytest.raises(nnops.ArgumentError, match=next(iter(wrong))):
            interop.import_rnn(path, **wrong)
    with pytest.raises(FileNotFoundError):
        interop.import_rnn(tmp_path / "absent.h5")
    with pytest.raises(TypeError, match="got int"):
        interop.import_rnn(3)
    N.serialize(imported(path), tmp_path / "own")
    refused("N.deserialize", tmp_path / "own")


@pytest.mark.parametrize(
    "name",
    [
        *("torch_lstm_2bi_h6", "torch_gru_3uni_h5", "keras2_gru_1uni_h9", "keras3_gru_2bi_h7"),
        *("onnx_gru_1uni_h9", "cntk_lstm_1uni_h3", "cntk_rnnstack_2bi_h7"),
    ],
)
def test_a_truncated_file_is_refused(name, tmp_path):
    content = fixture_path(name).read_bytes()
    for size in (0, 12, len(content) // 2):
        (tmp_path / "cut").write_bytes(content[:size])
        refused("Cannot import .*cut", tmp_path / "cut", **CASES[name]["hints"])


@pytest.mark.parametrize("trick", ["link", "storage", "virtual", "empty", "compressed"])
def test_hdf5_stays_inside_its_file_and_its_size(trick, tmp_path):
    h5py = pytest.importorskip("h5py")
    path = shutil.copy(fixture_path("keras2_cudnn_lstm_2uni_h7"), tmp_path)
    other = tmp_path / "other.h5"
    with h5py.File(other, "w") as file:
        file["bias"] = noise(56)
    with h5py.File(path, "r+") as file:
        del file[BIAS]
        if trick == "link":
            file[BIAS] = h5py.ExternalLink(str(other), "bias")
        elif trick == "storage":
            file.create_dataset(BIAS, (56,), "f4", external=[(str(other), 0, 224)])
        elif trick == "virtual":
            virtual = h5py.VirtualLayout((56,), "f4")
            virtual[:] = h5py.VirtualSource(str(other), "bias", (56,))
            file.create_virtual_dataset(BIAS, virtual)
        elif trick == "empty":
            file.create_dataset(BIAS, (10**12,), "f4")
        else:
            file.create_dataset(BIAS, (10**12,), "f4", chunks=(64,), compression="gzip")[0] = 1
    refused("declares a size" if trick in ("empty", "compressed") else "external", path)


def test_numpy_files_are_measured_and_never_unpickled(tmp_path):
    hints = {"rnn_mode": "rnn_tanh", "units": 10**6, "input_dim": 10**6}
    header = io.BytesIO()
    description = {"descr": "<f4", "fortran_order": False, "shape": (2 * 10**6, 10**6 + 1)}
    np.lib.format.write_array_header_1_0(header, description)
    (tmp_path / "huge.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("params.npy", header.getvalue())
    for name in ("huge.npy", "huge.npz"):
        refused("declares a size", tmp_path / name, **hints)
    np.save(tmp_path / "objects.npy", np.array([{}] * 4))
    refused("could run code", tmp_path / "objects.npy", rnn_mode="rnn_tanh", units=1, input_dim=1)


def test_without_the_optional_packages_safetensors_works_and_the_rest_name_their_extra():
    names = ("torch_lstm_2bi_h6", "torch_gru_3uni_h5", "keras3_gru_2bi_h7", "onnx_gru_1uni_h9")
    script = """
        import sys
        sys.modules.update(dict.fromkeys(["torch", "h5py", "onnx", "keras", "tensorflow"]))
        from nnops import MissingPackageError, interop
        for path in sys.argv[1:]:
            try:
                print(interop.import_rnn(path).num_units)
            except MissingPackageError as error:
                print(error)
    """
    lines = run_python(script, *(FOREIGN / n / CASES[n]["file"] for n in names)).splitlines()
    assert lines[0] == "6"
    for line, extra in zip(lines[1:], ("torch", "hdf5", "onnx"), strict=True):
        assert f"`{extra}` extra" in line


def test_the_example_reaches_onnx_without_keras_or_tensorflow(tmp_path):
    pytest.importorskip("h5py"), pytest.importorskip("onnxruntime")
    require_engine("exact")
    script = """
        import runpy, sys
        sys.modules.update(dict.fromkeys(["torch", "keras", "tensorflow"]))
        runpy.run_path(sys.argv.pop(), run_name="__main__")
    """
    printed = run_python(script, ROOT / "examples" / "convert_cudnn_lstm.py", cwd=tmp_path)
    assert printed.count("the outputs match") == 2
    assert {file.name for file in tmp_path.iterdir()} == {"lstm.nnops", "lstm.onnx"}

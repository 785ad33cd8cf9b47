"""The two examples that show training to the same bits: the demo and the compressor."""

import re
import runpy
import sys
import zlib

import numpy as np
import pytest
from support import ROOT, require_engine, run_python

SCRIPT = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
COMPRESS = ROOT / "examples" / "compress.py"


@pytest.fixture(autouse=True)
def exact(fresh_settings):
    require_engine("exact")


@pytest.fixture(scope="module")
def compress():
    return runpy.run_path(str(COMPRESS))


def test_the_demo_learns_and_another_process_trains_the_same_file(tmp_path):
    pytest.importorskip("sklearn")
    printed = run_python(SCRIPT, ROOT / "examples" / "digits.py", "--epochs", 4, cwd=tmp_path)
    assert float(re.search(r"held-out images: ([\d.]+)%", printed)[1]) >= 95
    assert "outputs are identical" in printed
    assert "file is identical" in printed


def test_what_vector_code_packs_on_two_threads_plain_c_unpacks_on_one(tmp_path):
    text = b"".join(b"%d bottles of beer on the wall\n" % n for n in range(99, 75, -1))
    (tmp_path / "text").write_bytes(text)
    fast = {"NNOPS": "threads=2", "NNOPS_ISA": "avx2"}
    plain = {"NNOPS": "threads=1,seed=9,float64", "NNOPS_ISA": "generic"}
    assert "xz" in run_python(SCRIPT, COMPRESS, "pack", "text", "packed", cwd=tmp_path, **fast)
    run_python(SCRIPT, COMPRESS, "unpack", "packed", "again", cwd=tmp_path, **plain)
    assert (tmp_path / "again").read_bytes() == text
    assert (tmp_path / "packed").stat().st_size < 0.6 * len(text)


@pytest.mark.parametrize(
    "data",
    [b"", b"\xff" * 17, bytes(600), np.random.RandomState(0).bytes(1001)],
    ids=["empty", "short", "zeros", "noise"],
)
def test_any_bytes_come_back(compress, data):
    assert compress["unpack"](compress["pack"](data)) == data


def test_damage_and_other_versions_are_refused(compress):
    packed, unpack = compress["pack"](b"some text to pack"), compress["unpack"]
    for i in range(len(packed)):
        for damaged in packed[:i], packed[:i] + bytes([packed[i] ^ 1]) + packed[i + 1 :]:
            with pytest.raises(ValueError, match="damaged" if i >= 4 else "not packed by"):
                unpack(damaged)
    for i, problem in (10, "use the release of nnops that packed it"), (23, "other bytes"):
        body = packed[8:i] + bytes([packed[i] ^ 128]) + packed[i + 1 :]
        with pytest.raises(ValueError, match=problem):
            unpack(packed[:4] + zlib.crc32(body).to_bytes(4) + body)


def test_the_compressor_overwrites_nothing(compress, tmp_path, monkeypatch, capsys):
    (file := tmp_path / "text").write_text("precious")
    monkeypatch.setattr(sys, "argv", ["compress.py", "pack", str(file), str(file)])
    with pytest.raises(SystemExit):
        compress["main"]()
    assert "must be a new file" in capsys.readouterr().err
    assert file.read_text() == "precious"

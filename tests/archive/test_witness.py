"""A witness holds a whole call, and what it may ask of `nnops verify` is bounded."""

import numpy as np
import pytest
from fuzz_manifest import forge, split
from support import randn

import nnops
from nnops import backend as K
from nnops import cli
from nnops import nnet as N
from nnops.archive.manifest import tensor_checksum
from nnops.archive.witness import digest

X, LENGTHS = randn(2, 3, 2), [3, 1]


def built(op, *args):
    op(*args)
    return op


def keyed():
    return N.Lambda(lambda x, scale=1: (x["X"] - x["lengths"]) * scale)


BOTH = {"X": X, "lengths": X * X}
CALLS = [
    (lambda: N.GRU(2), {"X": X, "lengths": LENGTHS, "h0": None}, X, {"lengths": LENGTHS}),
    (lambda: built(N.Sequence([N.LSTM(2)]), X), {"X": X, "h0": X[:, 0]}, X, {"h0": X[:, 0]}),
    (lambda: N.Sequence([lambda x, by: x * by]), {"by": 3, "X": X}, X, {"by": 3}),
    (keyed, BOTH, BOTH, {}),
    (lambda: built(keyed(), BOTH), BOTH, BOTH, {}),
    (lambda: built(keyed(), BOTH), {"X": BOTH, "scale": 2}, BOTH, {"scale": 2}),
]


@pytest.mark.parametrize(("make", "witness", "x", "keywords"), CALLS)
def test_a_witness_carries_keywords(tmp_path, make, witness, x, keywords):
    path = N.serialize(op := make(), tmp_path / "m", witness=witness)
    assert split(path.read_bytes())[0]["witness"]["digest"] == digest([op(x, **keywords)])
    assert cli.main(["verify", str(path)]) == 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"length": LENGTHS}, "takes no keyword 'length'"),
        ({"training": True}, "outside training"),
        ({"lengths": K.constant(LENGTHS)}, "NumPy arrays"),
    ],
)
def test_a_keyword_that_cannot_be_kept_is_refused(keywords, message):
    with pytest.raises(nnops.ArgumentError, match=message):
        N.serialize(N.GRU(2), witness={"X": X, **keywords})


@pytest.mark.parametrize(
    ("op", "small", "huge"),
    [
        (N.Lambda("softmax"), (1, 0), (10**15, 0)),
        (N.GRU(2), (0, 1, 2), (0, 10**15, 2)),
        (N.Lambda(lambda x: K.softmax(x[:, None] + x)), (1, 0), (10**8, 0)),
    ],
)
def test_an_empty_witness_cannot_ask_for_endless_work(tmp_path, capsys, op, small, huge):
    manifest, tensors = split(N.serialize(op, witness=np.zeros(small, np.float32)))
    key = manifest["witness"]["arguments"][0][0]["$array"]
    tensors[key] = np.zeros(huge, np.float32)
    manifest["tensors"][key] = tensor_checksum(key, tensors[key])
    (tmp_path / "m").write_bytes(forge(manifest, tensors))
    assert cli.main(["verify", str(tmp_path / "m")]) == 1
    assert "empty tensor" in capsys.readouterr().err
    with pytest.raises(nnops.ArchiveError, match="empty tensor"):
        N.serialize(op, witness=tensors[key])

"""The limits: a file past one is refused before it costs anything, and what saves also loads."""

import sys

import numpy as np
import pytest
import safetensors.numpy
from fuzz_manifest import forge, split
from support import assert_same_bits, randn, run_python

from nnops import ArchiveError
from nnops import backend as K
from nnops import nnet as N
from nnops.archive import limits
from nnops.archive.manifest import sealed

X = randn(2, 3, 2)


def parts(op):
    op(X)
    return split(N.serialize(op))


def with_root(text):
    return safetensors.numpy.save({}, {"nnops": sealed(b'"format":1,"root":%s}' % text).decode()})


def with_config(op, **changes):
    manifest, tensors = parts(op)
    manifest["objects"][-1]["config"].update(changes)
    return forge(manifest, tensors)


def chain(levels, width, refer=lambda number: number - 1):
    """Sequences that each hold the one before `width` times."""
    manifest, tensors = parts(N.Sequence([]))
    for number in range(1, levels):
        children = [{"$object": refer(number)}] * width
        entry = manifest["objects"][0]
        slots = {"$dict": [[f"ops/{i}", child] for i, child in enumerate(children)]}
        config = entry["config"] | {"ops": {"$tuple": children}}
        manifest["objects"].append(entry | {"config": config, "slots": slots})
    return forge(manifest | {"root": {"$object": levels - 1}}, tensors)


def with_members(**members):
    manifest, tensors = split(N.serialize(K.variable(1.0)))
    manifest["objects"][0]["roles"] = members.pop("roles", [])
    return forge(manifest | members, tensors)


def expression_that_builds():
    manifest, tensors = split(N.serialize(N.Dense(2)(K.constant(X))))
    unbuilt = {"input": None, "output": None, "params": {"$dict": []}}
    manifest["objects"][-1] |= unbuilt
    manifest["objects"][-1]["config"]["num_units"] = 2**30
    return forge(manifest, tensors)


def sizes_left_unknown():
    manifest, tensors = split(with_config(N.Dense(2, b_init=None), num_units=2**40))
    manifest["objects"][0]["shape"] = [None, None]
    return forge(manifest, tensors)


def hostile_files():
    padded = {"$strings": [[4001], ["x" * 4000, *[""] * 4000]]}
    return {
        "header takes": (2**40).to_bytes(8, "little") + b"{}",
        "manifest takes": with_root(b'"%s"' % (b"x" * limits.MAX_MANIFEST_BYTES)),
        "values, past": with_root(b"[%s[]]" % (b"[]," * 10**7)),
        "manifest is nested": with_root(b"[" * 10**5 + b"]" * 10**5),
        "header is nested": (10**5 + 5).to_bytes(8, "little") + b'{"a":' + b"[" * 10**5,
        "objects, past": with_members(objects=[0] * (limits.MAX_OBJECTS + 1)),
        "does not come before": chain(2, 1, refer=lambda number: number),
        "ops are nested": chain(limits.MAX_OP_DEPTH + 1, 1),
        "shared ops expand": chain(40, 2),
        "needs W of shape": with_config(N.Dense(2), num_units=2**40),
        "holds shape (None, None)": sizes_left_unknown(),
        "needs layer0_fw_W_i of shape": with_config(N.LSTM(2), num_units=2**20),
        "needs layer1_fw_W_i": with_config(N.LSTM(2), num_layers=1024),
        "num_layers must be at most": with_config(N.LSTM(2), num_layers=10**9),
        "which is not built": expression_that_builds(),
        "characters of padding": with_members(root=[padded] * 100),
        "roles, past": with_members(
            roles=[{"name": f"R{i}", "bases": ["Bias"]} for i in range(2000)]
        ),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="it caps memory with an rlimit")
def test_a_file_past_a_limit_is_refused_under_a_memory_cap(tmp_path):
    files = hostile_files()
    for number, data in enumerate(files.values()):
        (tmp_path / str(number)).write_bytes(data)
    code = """
        import re, resource, sys
        from nnops import ArchiveError, nnet as N
        used = 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1])
        resource.setrlimit(resource.RLIMIT_DATA, (used + 2**28, used + 2**28))
        for number in range(int(sys.argv[1])):
            try:
                print("loaded", type(N.deserialize(str(number))))
            except ArchiveError as error:
                print(error)
    """
    for expected, found in zip(
        files, run_python(code, len(files), cwd=tmp_path).splitlines(), strict=True
    ):
        assert expected in found


def test_brackets_and_quotes_inside_strings_do_not_count():
    data = ["[" * 500, '\\"{' * 500, "\\", "[" * 500, "," * (limits.MAX_JSON_VALUES + 1)]
    assert N.deserialize(N.serialize(data)) == data


def nested(value, depth, wrap):
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("wrap", [lambda op: N.Sequence([op]), N.Residual])
def test_the_deepest_ops_that_save_also_load_and_run(wrap):
    model = nested(N.Dense(2), limits.MAX_OP_DEPTH - 1, wrap)
    y = model(X)
    assert_same_bits(N.deserialize(N.serialize(model))(X), y)
    (deeper := wrap(model))(X)
    for value in (deeper, [model, deeper]):  # the writer itself goes deep only in the first
        with pytest.raises(ArchiveError, match="nested .*6[45] deep"):
            N.serialize(value)


@pytest.mark.parametrize(
    ("wrap", "depth"), [(lambda x: [x], 199), (lambda x: (x,), 99), (lambda x: {"k": x}, 66)]
)
def test_the_deepest_data_that_saves_also_loads(wrap, depth):
    data = nested(0, depth, wrap)
    assert N.deserialize(N.serialize(data)) == data
    with pytest.raises(ArchiveError, match="nested"):
        N.serialize(wrap(data))


def test_what_would_not_load_is_not_saved(tmp_path):
    dense, loop = N.Dense(2), []
    dense(X)
    dense.num_units = 3
    loop.append(loop)
    for value, message in (
        (dense, "would not load.*needs W of shape"),
        (nested(N.Dense(2), 40, lambda op: N.Sequence([op, op])), "shared ops expand"),
        (loop, "contains itself"),
        (np.array(["x" * 5000, *[""] * 5000]), "padding"),
    ):
        with pytest.raises(ArchiveError, match=message):
            N.serialize(value, tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_values_that_were_not_saved_cost_nothing_until_they_are_used():
    manifest, _ = split(N.serialize(K.variable([1.0]), save_variables=False))
    manifest["objects"][0]["shape"] = [2**60]
    variable = N.deserialize(forge(manifest, {}))
    with pytest.raises(ArchiveError, match="cannot initialize"):
        K.get_value(variable)
    assert not N.deserialize(N.serialize(N.Dense(2**40))).is_built


SAME_HASH = [i * sys.hash_info.modulus for i in range(1, 4000)]
POWERS = [2.0 ** (61 * i) for i in range(-16, 16)]  # the hash of each is 1


@pytest.mark.parametrize("tag", ["$set", "$frozenset", "$dict"])
@pytest.mark.parametrize(
    "keys",
    [
        SAME_HASH,
        [{"$tuple": ["a", n]} for n in SAME_HASH],
        [{"$tuple": [a, b, c]} for a in POWERS for b in POWERS for c in POWERS[:4]],
        [{"$tuple": [*[0] * 200, n]} for n in SAME_HASH[:1000]],
        [{"$frozenset": [*SAME_HASH[:50], n]} for n in SAME_HASH[50:100]],
    ],
)
def test_keys_that_share_a_hash_are_bounded(tag, keys):
    items = [[key, 0] for key in keys] if tag == "$dict" else keys
    with pytest.raises(ArchiveError, match="share a hash"):
        N.deserialize(with_members(root={tag: items}))


def test_collisions_count_over_the_whole_file_and_ordinary_keys_cost_nothing():
    data = [set(SAME_HASH[:1000]), dict.fromkeys(range(-2, 20_000)), {2.0**i for i in range(999)}]
    assert N.deserialize(N.serialize(data)) == data
    with pytest.raises(ArchiveError, match="would not load.*share a hash"):
        N.serialize(data[:1] * 10)

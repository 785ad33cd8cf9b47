"""What can be checked of the exact engine's GPU code with no GPU."""

import re

import numpy as np
import pytest
from support import ROOT, require_engine

from nnops import kernels

pytest.importorskip("cuda.bindings")
pytest.importorskip("nvidia.cu13")

FOLDER = ROOT / "nnops" / "kernels" / "cuda" / "src"
# One form of each kernel.
KERNELS = [
    *("Count<int32_t>", "Copy<uint8_t, 4, 2>", "Transfer<1>", "CheckRange", "Take<int64_t>"),
    *("ScatterAdd<float>", "Random", "Sort<float>", "Sort<int64_t>"),
    *("Sum<float>", "RunningSum<REDUCE_cumsum, float, double, float>"),
    *("Extreme<REDUCE_argmax, int64_t, float, 32>", "Fold<4>", "ColumnChains", "Pool<4>"),
    "Product<Patches<1>, 1, Dense<0>, 1, 1, 32, 32, 8, 4, 4, 1>",
    "Product<Dense<1>, 0, Dense<1>, 0, 0, 32, 32, 8, 4, 4, 1>",
    *("Spread<TapShare, 1>", "Spread<PoolShare, 4>", "Rank", "Reorder<0>", "PackWeights"),
    *("Depthwise", "DepthwiseInputGradient", "DepthwiseBlocks", "LongStrands<1, float, double>"),
    *("Step<ForwardCells<LSTM, 5>>", "Persistent<BackwardCells<GRU, 5>, 1>"),
    *("ResidentForward<GRU, 9, 1, 8>", "ResidentBackward<LSTM, 3, 1, 8>"),
]
FROM_90 = ["ClusterForward<GRU, 9, 8>"]


@pytest.fixture(autouse=True)
def built():
    require_engine("exact")


def chain_of_every_operation(by_rows):
    from nnops.engines.exact.cuda import chains

    links = [
        chains.Link("load", kind, False, -1, (i,)) for i, kind in enumerate(["float32", "int8"])
    ]
    for name in kernels.native.OPERATIONS.keys() - {"load"}:
        if re.search("sum|softmax", name) and not by_rows:
            continue
        source = int(name.startswith("int_"))
        gives_integer = re.search("^int_(?!less|equal|to_)|to_int", name)
        operands = (
            (source,)
            if re.search("sum|softmax", name)
            else (0, 1, 1)
            if name == "int_where"
            else (source,) * 3
        )
        kind = "int8" if gives_integer else "float32"
        links.append(chains.Link(name, kind, "sum" in name, len(links) - 2, operands))
    group = 1 if by_rows else 4
    return chains._definition(tuple(links), 2, by_rows, group, (not by_rows, False))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 90])
def test_every_kernel_compiles(architecture):
    from nnops.kernels.cuda import compiler

    code = [f'#include "{path.name}"' for path in FOLDER.glob("*.cuh")]
    code.append(chain_of_every_operation(by_rows=True))
    code.append(f"namespace in_groups {{\n{chain_of_every_operation(by_rows=False)}\n}}")
    for i, kernel in enumerate(["in_groups::Chain", *KERNELS, *FROM_90 * (architecture >= 90)]):
        code.append(f"namespace n{i} {{ KERNEL(run_{i}, sizeof({kernel}) / 8, {kernel}) }}")
    source = compiler.Source("\n".join(code), "Chain", "sizeof(Chain) / 8")
    assert compiler.compiled(source, architecture).startswith(b"\x7fELF")


def test_the_list_of_kernels_is_whole():
    text = "".join(path.read_text() for path in FOLDER.glob("*.cuh"))
    names = {kernel.partition("<")[0] for kernel in KERNELS + FROM_90}
    assert text.count("void run() const") == len(names)


def test_every_instruction_has_a_row():
    from nnops.engines.exact.cuda.reader import ROWS

    entries = (ROOT / "nnops" / "kernels" / "csrc" / "entries.c").read_text()
    assert set(ROWS) == set(re.findall(r"^ENTRY\((\w+)\)", entries, re.MULTILINE))


def test_a_compiled_kernel_is_kept_on_disk(tmp_path, monkeypatch):
    from nnops.kernels.cuda import compiler

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = compiler.Source('#include "arrays.cuh"', "Count<int32_t>", 4)
    code = compiler.machine_code(source, 90)
    monkeypatch.setattr(compiler, "compiled", lambda *arguments: b"again")
    assert (compiler.machine_code(source, 90), compiler.machine_code(source, 75)) == (
        code,
        b"again",
    )


@pytest.mark.parametrize("left", [0, 30, -1])
def test_a_damaged_kernel_on_disk_is_compiled_again(tmp_path, monkeypatch, left):
    from nnops.kernels.cuda import compiler

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "compiled", lambda *arguments: b"some\ncode")
    compiler.machine_code(source := compiler.Source("", "Kernel", 0), 90)
    (path,) = (tmp_path / "nnops" / "cuda").iterdir()
    path.write_bytes((whole := path.read_bytes())[:left])
    assert (compiler.machine_code(source, 90), path.read_bytes()) == (b"some\ncode", whole)


def test_buffers_that_are_in_use_never_overlap():
    from nnops.engines.exact.cuda.launches import Arena

    arena, rng, held, most = Arena(None), np.random.default_rng(0), [], 0
    for nbytes in rng.integers(0, 1 << 24, 500).tolist():
        held.append(place := arena.take(nbytes))
        assert place.end - place.start >= nbytes
        assert all(x.end <= place.start or place.end <= x.start for x in held[:-1])
        most = max(most, sum(x.end - x.start for x in held))
        if len(held) > 8:
            arena.give_back(held.pop(rng.integers(len(held))))
    assert arena.peak < 2 * most


def test_a_view_of_the_hosts_memory_keeps_it_from_being_freed():
    from types import SimpleNamespace

    from nnops.kernels.cuda.device import Memory

    heap, freed = np.zeros(512, np.uint8), []
    card = SimpleNamespace(
        moves=0, allocate=lambda nbytes, on_host: (heap.ctypes.data, lambda: freed.append(nbytes))
    )
    memory = Memory(card, on_host=True)
    assert memory.array([0], np.float32).size == 0
    memory.reserve(256)
    view = memory.array([4], np.float32)
    memory.reserve(512)
    assert not freed
    del view
    assert freed == [256]


def test_a_launch_waits_only_for_those_whose_memory_it_shares():
    from types import SimpleNamespace

    from nnops.engines.exact.cuda.launches import Launch, Place, as_nodes

    memory = SimpleNamespace(address=0)
    a, b, c, over_a = (Place(memory, *span) for span in [(0, 8), (8, 16), (16, 24), (4, 8)])
    uses = [(a,), (b, a), (c, a), (over_a,), (c, b)]  # each writes its first
    nodes = as_nodes([Launch(None, 1, 1, 0, False, 1, arguments, 1) for arguments in uses])
    assert [node.after for node in nodes] == [[], [0], [0], [1, 2], [1, 2]]

"""Version 1 of the arithmetic is frozen. If a digest moves, fix the code and never the digest."""

import json
from pathlib import Path

import pytest
from support import require_engine, run_python

HERE = Path(__file__).parent
PINNED = json.loads((HERE / "digests_v1.json").read_text())
SCRIPT = """
    import json, sys
    sys.path[:0] = [sys.argv[1], sys.argv[1] + "/.."]
    import digest_cases
    from nnops import kernels

    if sys.argv[2] == "flush":
        import support
        support.flush_denormals()
    print(json.dumps([kernels.instruction_set(), digest_cases.digests(), sorted(sys.modules)]))
"""


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("isa", ["generic", "avx2", "avx512"])
def test_a_new_process_gives_the_pinned_bits_without_a_framework(isa, threads):
    require_engine("exact")
    settings = {"NNOPS": f"threads={threads}", "NNOPS_ISA": isa}
    used, digests, modules = json.loads(run_python(SCRIPT, HERE, "keep", **settings))
    if used != isa:
        pytest.skip(f"this CPU lacks {isa}")
    assert digests == PINNED
    assert not {"tensorflow", "torch", "keras"} & set(modules)


def test_the_bits_do_not_depend_on_numpys_vector_code():
    require_engine("exact")
    from numpy._core._multiarray_umath import __cpu_dispatch__

    printed = run_python(SCRIPT, HERE, "keep", NPY_DISABLE_CPU_FEATURES=" ".join(__cpu_dispatch__))
    assert json.loads(printed)[1] == PINNED


def test_the_bits_do_not_depend_on_the_callers_denormal_mode():
    require_engine("exact")
    assert json.loads(run_python(SCRIPT, HERE, "flush"))[1] == PINNED

"""Training on `exact` gives the same bits anywhere. To move a digest, raise `TRAINING_VERSION`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from numpy._core._multiarray_umath import __cpu_dispatch__
from support import ROOT, require_engine, run_python

HERE = Path(__file__).parent
PINNED = json.loads((HERE / "training_digests.json").read_text())
# NumPy, OpenBLAS and glibc's mathematics each take their code for an x86 CPU without AVX2 or FMA.
OLD_LIBRARIES = {
    "NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__),
    "OPENBLAS_CORETYPE": "Nehalem",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA,-FMA4",
}
PATHS = [str(HERE), str(HERE.parent), str(ROOT)]
START = f"import json, os, sys; sys.path[:0] = {PATHS}; import training_cases\n"
ALL_RUNS = "print(json.dumps([training_cases.digests(), sorted(sys.modules)]))"
RESUME = f"""
from nnops import training
steps = []

def count(task):
    steps.append(task.step)
    if task.step == int(sys.argv[2]):
        os.kill(os.getpid(), {signal.SIGKILL:d})

callbacks = [training.LambdaCallback(batch_end=count, task_name="train")]
digest = training_cases.digest("loop", checkpoint=sys.argv[1], resume=True, callbacks=callbacks)
print(json.dumps([digest, steps[0]]))
"""


def machine(isa, threads):
    require_engine("exact")
    return {"NNOPS": f"threads={threads}", "NNOPS_ISA": isa}


# A CPU that lacks an instruction set takes the next best.
@pytest.mark.parametrize(
    "isa, threads, libraries, first",
    [
        ("generic", 2, {}, ""),
        ("avx2", 1, {}, "import support; support.flush_denormals()\n"),
        ("avx2", 7, OLD_LIBRARIES, ""),
        ("avx512", 2, {}, ""),
    ],
    ids=["plain C", "flushing caller", "old libraries", "widest vectors"],
)
def test_a_new_process_trains_to_the_pinned_bits_without_a_framework(
    isa, threads, libraries, first
):
    printed = run_python(START + first + ALL_RUNS, **machine(isa, threads), **libraries)
    digests, modules = json.loads(printed)
    assert digests == PINNED
    assert not {"tensorflow", "torch", "keras"} & set(modules)


def test_a_run_killed_on_one_machine_ends_on_another_with_the_bits_of_an_unbroken_run(tmp_path):
    path = tmp_path / "run"
    for step, settings in (5, machine("generic", 1)), (14, machine("avx2", 2) | OLD_LIBRARIES):
        command = [sys.executable, "-W", "error", "-c", START + RESUME, path, str(step)]
        killed = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    digest, first_step = json.loads(run_python(START + RESUME, path, -1, **machine("avx512", 7)))
    assert (digest, first_step) == (PINNED["loop"], 13)

"""Install the last commit, outside the checkout, in each way that docs/install.md gives.

The small install must give the pinned bits. A wheel, an sdist and a git URL must each run the demo.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHERE = """
import sys, nnops.kernels
assert nnops.kernels.__file__.startswith(sys.prefix), nnops.kernels.__file__
assert nnops.kernels.available(), "the C kernel was not built"
"""


def run(*command: object, cwd: Path) -> None:
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    subprocess.run(list(map(str, command)), cwd=cwd, env=environment, check=True)


def new_environment(folder: Path) -> Path:
    """The folder of its programs."""
    venv.create(folder, with_pip=True)
    return folder / ("Scripts" if sys.platform == "win32" else "bin")


def megabytes(folder: Path) -> float:
    return sum(path.lstat().st_size for path in folder.rglob("*")) / 1e6


def check_small_install(clone: Path, work: Path) -> None:
    programs = new_environment(environment := work / "small")
    empty = megabytes(environment)
    install = (programs / "python", "-m", "pip", "--quiet", "install")

    run(*install, "--no-deps", ".", "numpy", "xxhash", cwd=clone)
    run(programs / "python", "-c", WHERE, cwd=work)
    run(programs / "python", clone / "tools" / "check_bits.py", cwd=work)
    print(f"OK: the small install, of {megabytes(environment) - empty:.0f} MB", flush=True)

    run(*install, "rich", "typer", cwd=work)
    for command in "inspect", "verify":
        run(programs / "nnops", command, clone / "tests" / "data" / "checkpoint_v1.nnops", cwd=work)
    print(f"OK: with the command, {megabytes(environment) - empty:.0f} MB", flush=True)


def check_ordinary_installs(clone: Path, work: Path) -> None:
    programs, dist = new_environment(environment := work / "ordinary"), work / "dist"
    empty = megabytes(environment)
    run(sys.executable, "-m", "build", "--outdir", dist, clone, cwd=work)
    shutil.copy(clone / "examples" / "digits.py", work)
    pip = (programs / "python", "-m", "pip", "--quiet")

    for source in (*dist.glob("*.whl"), *dist.glob("*.tar.gz"), f"git+{clone.as_uri()}"):
        run(*pip, "install", source, "scikit-learn", cwd=work)
        run(programs / "python", "-c", WHERE, cwd=work)
        run(programs / "python", "digits.py", "--output", "digits.nnops", cwd=work)
        run(programs / "nnops", "verify", "digits.nnops", cwd=work)
        print(
            f"OK: {source}, with scikit-learn {megabytes(environment) - empty:.0f} MB", flush=True
        )
        run(*pip, "uninstall", "--yes", "nnops", cwd=work)


def main(work: Path) -> None:
    run("git", "clone", "--quiet", ROOT, clone := work / "clone", cwd=work)
    check_small_install(clone, work)
    check_ordinary_installs(clone, work)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder).resolve())

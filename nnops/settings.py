"""Process-wide settings, read from the `NNOPS` environment variable and changed by `configure`."""

import dataclasses
import functools
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nnops import validate
from nnops.errors import ArgumentError

__all__ = ["Settings", "configure", "current", "get_rng", "randint"]

ENGINES = ("auto", "exact", "tensorflow", "torch")
_CHOICES = {"device": ("cpu", "gpu"), "floatX": ("float32", "float64"), "engine": ENGINES}
_MAX_THREADS = 1024
_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


def _default_threads() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cpus or 1, cpu_quota() or _MAX_THREADS, _MAX_THREADS)


@functools.cache
def cpu_quota(root: str = "/") -> int | None:
    """How many CPUs' worth of time Linux allows this process, rounded up, if there is a limit."""
    shares = []
    for folder in _cpu_cgroups(Path(root)):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # version 2, and 1
            words = " ".join(_read(folder / name) for name in names).split()
            if len(words) == 2 and all(map(str.isdecimal, words)):  # no limit is "max" or -1
                shares.append(math.ceil(int(words[0]) / int(words[1])))
    return min(shares, default=None)


def _cpu_cgroups(root: Path) -> Iterator[Path]:
    """The folders of this process's control groups and of those above them, whose limits bind."""
    groups = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _read(root / "proc/self/mountinfo").split("\n"):
        mount, _, source = line.partition(" - ")
        if group := groups.get(source.partition(" ")[0]):
            # In a container, what is mounted is often a branch of the host's tree.
            branch, mount_point = map(_unescaped, mount.split(" ")[3:5])
            inside = group.relative_to(branch) if group.is_relative_to(branch) else Path()
            yield from (root / mount_point.lstrip("/") / up for up in (inside, *inside.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


@dataclasses.dataclass(frozen=True)
class Settings:
    """An immutable snapshot of the settings, as `current` and `configure` give it.

    Attributes:
        device: `"cpu"` or `"gpu"`. Asking for a GPU where there is none warns once and uses the
            CPU.
        floatX: `"float32"` or `"float64"`: the dtype that floats get when none is named.
        seed: Seeds the generator behind initial values and new random streams. From 0 to
            `2**32 - 1`.
        engine: `"auto"`, `"exact"`, `"tensorflow"` or `"torch"`.
        threads: At most 1,024. By default the number of usable CPUs, within a container's quota.
            TensorFlow takes it only before it first runs, and warns otherwise.
        tf32: Lets a GPU trade about 1e-3 of accuracy for speed.
    """

    device: str = "cpu"
    floatX: str = "float32"
    seed: int = 5218
    engine: str = "auto"
    threads: int = dataclasses.field(default_factory=_default_threads)
    tf32: bool = False

    def __post_init__(self) -> None:
        for key, choices in _CHOICES.items():
            validate.one_of(getattr(self, key), choices, key, match_case=True)
        for key, low, high in (("seed", 0, 2**32 - 1), ("threads", 1, _MAX_THREADS)):
            object.__setattr__(self, key, validate.integer(getattr(self, key), key, low, high))
        if not isinstance(self.tf32, bool):
            raise ArgumentError(f"tf32 must be true or false, got {self.tf32!r}")


def parse(text: str) -> Settings:
    """Read a list of words such as `gpu,float32,seed=5218,engine=exact,threads=2`."""
    keys = {field.name.lower(): field.name for field in dataclasses.fields(Settings)}
    bare = {word: f"{key}={word}" for key in ("device", "floatX") for word in _CHOICES[key]}
    bare["tf32"] = "tf32=true"
    values: dict[str, Any] = {}
    for word in filter(None, (part.strip() for part in text.split(","))):
        key, equals, value = map(str.strip, bare.get(word.lower(), word).lower().partition("="))
        if not equals or key not in keys:
            known = ", ".join([*bare, "seed=N", "engine=NAME", "threads=N"])
            raise ArgumentError(f"NNOPS has the unknown word {word!r}; it takes {known}")
        if key == "tf32":
            values[key] = _SWITCH.get(value, value)
        else:
            values[keys[key]] = int(value) if value.isdecimal() else value
    try:
        return Settings(**values)
    except ArgumentError as error:
        raise ArgumentError(f"NNOPS={text!r}: {error}") from None


def _from_environment() -> Settings:
    try:
        return parse(os.environ.get("NNOPS", ""))
    except ArgumentError as error:
        # The `nnops` command imports this before it can catch anything, and shows no tracebacks.
        program = sys.orig_argv[-len(sys.argv)] if sys.argv[0] == "-m" else sys.argv[0]
        if os.path.basename(program) not in ("nnops", "nnops.exe"):
            raise
        print(f"nnops: error: {error}", file=sys.stderr)
        sys.exit(2)


_current = _from_environment()
_rng = np.random.RandomState(_current.seed)


def current() -> Settings:
    """The settings in force."""
    return _current


def configure(
    device: str | None = None,
    floatX: object = None,
    seed: int | None = None,
    engine: str | None = None,
    threads: int | None = None,
    tf32: bool | None = None,
) -> Settings:
    """Change the given settings, and return them all. `None` leaves one as it is.

    `Settings` says what each means. Giving a `seed` restarts the generator, even if the seed is the
    same.
    """
    global _current
    floatX = getattr(floatX, "as_numpy_dtype", floatX)
    if isinstance(floatX, type | np.dtype):
        floatX = np.dtype(floatX).name
    given: dict[str, Any] = {
        "device": device,
        "floatX": floatX,
        "seed": seed,
        "engine": engine,
        "threads": threads,
        "tf32": tf32,
    }
    _current = dataclasses.replace(_current, **{k: v for k, v in given.items() if v is not None})
    if seed is not None:
        _rng.seed(_current.seed)
    return _current


def get_rng() -> np.random.RandomState:
    """The process's generator, from which initial values and new seeds are drawn."""
    return _rng


def randint(high: int = 2**31 - 1) -> int:
    """Draw a seed, from 0 to `high - 1`, from the process's generator."""
    return int(_rng.randint(0, high, dtype=np.int64))

"""Process-wide settings, read from the `NNOPS` environment variable and changed by `configure`."""

import dataclasses
import os
import sys
from typing import Any

import numpy as np

from nnops import cpus, validate
from nnops.errors import ArgumentError

__all__ = ["Settings", "configure", "current", "get_rng", "randint"]

ENGINES = ("auto", "exact", "tensorflow", "torch")
_CHOICES = {"device": ("cpu", "gpu"), "floatX": ("float32", "float64"), "engine": ENGINES}
_MAX_THREADS = 1024
_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


def _default_threads() -> int:
    return min(cpus.usable(), _MAX_THREADS)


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

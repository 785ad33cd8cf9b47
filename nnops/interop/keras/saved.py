"""A whole model's config and weights, from a file, a pair of files or a live model."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnops.errors import ArchiveNotFoundError, ArgumentError, IncompatibleWeightsError
from nnops.interop.formats import sniff
from nnops.interop.keras.config import Config
from nnops.interop.keras.files import KerasFile, open_file
from nnops.interop.keras.live import keras_of, live_config
from nnops.interop.refusals import HintError


@dataclass
class Saved:
    config: Config
    version: tuple[int, int]
    is_version_guessed: bool = False
    backend: str | None = None
    weights: KerasFile | None = None  # A live model's are its layers' own.


@contextmanager
def open_model(source: Any, weights: Path | None) -> Iterator[Saved]:
    """`source`, whose arrays can be read until the block ends. `weights` replaces its own."""
    with ExitStack() as files:
        apart = None if weights is None else _open_weights(weights, files)
        if not isinstance(source, Path):
            if weights is not None:
                raise ArgumentError("a live model has its own weights, so it takes no weights=")
            version = getattr(keras_of(source), "__version__", "2.15")
            yield Saved(live_config(source, traces=False), _version(version, {}))
            return
        if sniff(source) == "json":
            config, own = json.loads(source.read_bytes()), None
            version, backend = config.get("keras_version"), config.get("backend")
        else:
            own = _open_weights(source, files)
            config, version, backend = own.config, own.version, own.text("", "backend")
        if config is None or "weight_map" in config:
            raise HintError(
                "it has weights, but not their model. Pass the JSON from model.to_json(), and this "
                "file as weights="
            )
        if "class_name" not in config and "layers" in config:  # from `get_config`
            kind = "Functional" if "input_layers" in config else "Sequential"
            config = {"class_name": kind, "config": config}
        if "class_name" not in config:
            raise IncompatibleWeightsError("it is JSON, but no Keras model's config")
        if apart is not None:
            backend = apart.text("", "backend") or backend
        numbers = _version(version, config)
        yield Saved(config, numbers, not version and numbers >= (3, 0), backend, apart or own)


def _version(stated: object, config: Config) -> tuple[int, int]:
    if numbers := re.match(r"(\d{1,3})\.(\d{1,3})", str(stated)):
        if int(numbers[1]) < 2:
            raise IncompatibleWeightsError(
                "it is from Keras 1. Load and save it with Keras 2 first"
            )
        return int(numbers[1]), int(numbers[2])
    # Keras 3 leaves the version out of its JSON, but has words of its own.
    text = json.dumps(config)
    if not re.search('"(batch_shape|(Float)?DTypePolicy)"', text):
        return 2, 15
    return (3, 16) if '"quantization_config"' in text else (3, 10)


def _open_weights(path: Path, files: ExitStack) -> KerasFile:
    if not path.exists():
        raise ArchiveNotFoundError(f"there is no file at {path}")
    if (kind := sniff(path)) == "json":
        return _open_shards(path, files)
    if kind not in ("keras", "keras zip"):
        raise IncompatibleWeightsError(
            f"{path.name} holds no weights in HDF5. Load the model in Keras, and pass that"
        )
    return files.enter_context(open_file(path, kind == "keras zip"))


def _open_shards(index: Path, files: ExitStack) -> KerasFile:
    """The files that a `.weights.json` lists, as one."""
    listed = json.loads(index.read_bytes()).get("weight_map")
    if not isinstance(listed, dict):
        raise IncompatibleWeightsError(f"{index.name} is JSON, but no index of sharded weights")
    joined = KerasFile({"": {}})
    for name in {n for own in listed.values() for n in (own if isinstance(own, list) else [own])}:
        path = index.parent / name
        if Path(name).name != name or not path.is_file():
            raise IncompatibleWeightsError(f"the shard {name!r} is not a file beside {index.name}")
        joined.arrays |= files.enter_context(open_file(path, zipped=False)).arrays
    return joined

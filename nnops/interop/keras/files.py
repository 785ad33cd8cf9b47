"""Keras's files as a config and plain arrays, without following anything out of the file."""

import io
import json
import math
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from types import ModuleType
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from nnops.errors import IncompatibleWeightsError, import_optional
from nnops.interop.arrays import Arrays, Budget, LazyArray, natural_order
from nnops.interop.keras.config import Config
from nnops.interop.refusals import oversized

if TYPE_CHECKING:
    from h5py import Dataset

MEMBERS = "config.json", "model.weights.h5"  # of a `.keras` file, zipped or not
_METADATA = "metadata.json"
# Deflate, shuffle, Fletcher-32, szip and LZF are built in. Any other makes HDF5 load a plugin.
_BUILT_IN_FILTERS = {1, 2, 3, 4, 32000}


@dataclass
class KerasFile:
    """Datasets, and the attributes of groups, by path. The root group's path is empty."""

    groups: dict[str, Mapping[str, Any]]
    arrays: Arrays = field(default_factory=dict)
    config: Config | None = None  # the model's, unless the file has only weights
    metadata: bytes | None = None  # of a `.keras` file

    def text(self, group: str, attribute: str) -> str | None:
        value = self.groups.get(group, {}).get(attribute)
        return None if value is None else _decode(value)

    def names(self, group: str, attribute: str) -> list[str]:
        """A list of names. Keras splits a long one over `name0`, `name1` and so on."""
        attributes = self.groups.get(group, {})
        numbered = takewhile(attributes.__contains__, (f"{attribute}{n}" for n in count()))
        chunks = [attribute] if attribute in attributes else numbered
        return [_decode(name) for chunk in chunks for name in attributes[chunk]]

    @property
    def version(self) -> str:
        """Of the Keras that wrote it, or empty."""
        if self.metadata is not None:
            return str(json.loads(self.metadata).get("keras_version", ""))
        return self.text("model_weights", "keras_version") or self.text("", "keras_version") or ""

    def by_layer(self) -> dict[str, list[LazyArray]] | None:
        """Each top-level layer's arrays under their own names, if it has the layout of Keras 2."""
        root = next((at for at in ("model_weights", "") if self.names(at, "layer_names")), None)
        if root is None:
            return None
        layers = {}
        for name in self.names(root, "layer_names"):
            group = f"{root}/{name}".lstrip("/")
            own = self.names(group, "weight_names")
            layers[name] = [replace(self.arrays[f"{group}/{key}"], name=key) for key in own]
        return layers

    def by_owner(self) -> dict[str, list[LazyArray]]:
        """In the layout of Keras 3, the arrays of each layer in order, by the path to it."""
        found = defaultdict(list)
        for name in sorted(self.arrays, key=natural_order):
            owner = name.rpartition("/vars/")[0].replace("_layer_checkpoint_dependencies", "layers")
            found[owner].append(self.arrays[name])
        return dict(found)


def import_h5py() -> ModuleType:
    return import_optional("h5py", "A Keras file", "hdf5")


@contextmanager
def open_file(path: Path, zipped: bool) -> Iterator[KerasFile]:
    """An HDF5 file of any version of Keras, or a `.keras` file or folder."""
    h5py, config, metadata = import_h5py(), None, None
    if path.is_dir():
        metadata = (path / _METADATA).read_bytes() if (path / _METADATA).is_file() else None
        config, path = (path / MEMBERS[0]).read_bytes(), path / MEMBERS[1]
    source: Path | IO[bytes] = path
    budget = Budget(path.stat().st_size)
    if zipped:
        with zipfile.ZipFile(path) as archive:
            config, weights = (_unzip(archive, name, budget) for name in MEMBERS)
            if _METADATA in archive.namelist():
                metadata = _unzip(archive, _METADATA, budget)
        source = io.BytesIO(weights)
    with h5py.File(source, "r") as file:
        links: dict[str, int] = {}
        file.id.links.visit(lambda name, info: links.update({name.decode(): info.type}), info=True)
        content = KerasFile({"": file.attrs}, metadata=metadata)
        text = content.text("", "model_config") or None if config is None else config
        content.config = None if text is None else json.loads(text)
        for name, kind in links.items():
            if kind != h5py.h5l.TYPE_HARD:  # a soft link may lead through an external one
                raise IncompatibleWeightsError(
                    f"{name!r} is an external or soft link. Keras writes none, and none is followed"
                )
            item, key = file[name], name.replace("\\", "/")  # as Keras once wrote paths on Windows
            if isinstance(item, h5py.Dataset):
                fetch = partial(_fetch, key, item, budget)
                content.arrays[key] = LazyArray(key, _shape(key, item), fetch)
            else:
                content.groups[key] = item.attrs
        yield content


def _unzip(archive: zipfile.ZipFile, name: str, budget: Budget) -> bytes:
    size = archive.getinfo(name).file_size
    budget.spend(name, size)
    with archive.open(name) as member:
        return member.read(size)


def _shape(name: str, dataset: "Dataset") -> tuple[int, ...]:
    # Even asking for a virtual dataset's shape can open its sources.
    if dataset.is_virtual or dataset.external:
        raise IncompatibleWeightsError(f"{name!r} keeps its data in an external file, never read")
    return dataset.shape or ()


def _fetch(name: str, dataset: "Dataset", budget: Budget) -> np.ndarray:
    properties = dataset.id.get_create_plist()
    filters = {properties.get_filter(index)[0] for index in range(properties.get_nfilters())}
    if filters - _BUILT_IN_FILTERS:
        raise IncompatibleWeightsError(
            f"{name!r} needs an HDF5 filter plugin, which is never loaded"
        )
    size = math.prod(dataset.shape) * dataset.dtype.itemsize
    stored = dataset.id.get_storage_size()
    if size > stored and not (filters and stored):
        raise oversized(name, size)
    budget.spend(name, max(size, math.prod(dataset.chunks or ()) * dataset.dtype.itemsize))
    return dataset[()]


def _decode(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)

"""The manifest as text: its version, features and checksums. See docs/format.md."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash

from nnops.archive import container, limits
from nnops.errors import ArchiveError

FORMAT = 1
# What a reader may be asked to understand, beyond the core of its format version.
FEATURES = frozenset({"optimizers", "pickle", "structure_only", "traces"})

# `MIGRATIONS[n]` rewrites a manifest of format n as one of format n + 1.
MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}

_SEAL = b'{"checksum":"%s",'
_SEAL_BYTES = len(_SEAL % bytes(32))


def tensor_checksum(name: str, array: np.ndarray) -> str:
    stored = container.as_stored(array)
    heading = f"{container.CODES[stored.dtype]}[{','.join(map(str, stored.shape))}]{name}\0"
    digest = xxhash.xxh3_128(heading.encode())
    digest.update(container.raw(stored))
    return digest.hexdigest()


def sealed(members: bytes) -> bytes:
    """A manifest's text, from all that follows its checksum. The checksum covers those bytes."""
    return _SEAL % xxhash.xxh3_128_hexdigest(members).encode() + members


def dumps(manifest: dict[str, Any]) -> bytes:
    members = {key: value for key, value in manifest.items() if key != "checksum"}
    return sealed(json.dumps(members, separators=(",", ":"), allow_nan=False).encode()[1:])


def loads(text: bytes) -> dict[str, Any]:
    """The manifest, checked against its checksum and the limits, in the current format."""
    limits.check_json(text, "manifest", limits.MAX_MANIFEST_BYTES)
    is_whole = text == sealed(text[_SEAL_BYTES:])
    try:
        manifest = json.loads(text.decode(), parse_constant=_refuse_constant)
        version = manifest["format"]
    except (ValueError, KeyError, TypeError):
        raise ArchiveError("it is damaged: its manifest cannot be read") from None
    if type(version) is not int or version < 1:
        raise ArchiveError("it is damaged: its format is not a positive integer")
    newer = f"format {version}, newer than this nnops reads ({FORMAT})"
    if not is_whole:  # every format seals its manifest in the same way
        claim = f", and claims {newer}" if version > FORMAT else ""
        raise ArchiveError(f"it is damaged: its manifest does not match its checksum{claim}")
    if version > FORMAT:
        raise ArchiveError(f"it has {newer}; upgrade nnops")
    for old in range(version, FORMAT):
        manifest = MIGRATIONS[old](manifest)
    limits.check_objects(manifest)
    return manifest


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")

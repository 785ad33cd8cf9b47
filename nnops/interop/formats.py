"""Tell from its content what a file or a live object is."""

import zipfile
from pathlib import Path

from nnops.interop.keras.files import MEMBERS
from nnops.interop.tensorflow import checkpoint

_SIGNATURES = {
    b"\x89HDF\r\n\x1a\n": "keras",
    b"\x93NUMPY": "npy",
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": "torch",  # before PyTorch 1.6
}


def package_of(value: object) -> str | None:
    """Which framework's class `value` is an instance of, found without importing any."""
    packages = {cls.__module__.partition(".")[0].removeprefix("tf_") for cls in type(value).__mro__}
    known = ("keras", "torch", "onnx", "onnxruntime")
    return next((package for package in known if package in packages), None)


def sniff(path: Path) -> str | None:
    """The container format of a file, by its first and last bytes, or of a `.keras` folder."""
    if not path.is_file():
        return "keras" if all((path / name).is_file() for name in MEMBERS) else None
    with path.open("rb") as file:
        head = file.read(16)
        file.seek(max(path.stat().st_size - 8, 0))
        tail = file.read()
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") < 1 << 32:
        return "safetensors"
    if head.startswith(b"PK\x03\x04"):
        return _zipped_format(path)
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            return kind
    if tail == checkpoint.FOOTER:
        return "checkpoint"
    if head.lstrip().startswith(b"{") and tail.rstrip().endswith(b"}"):
        return "json"
    # A protobuf has no signature, but a model starts with its small IR version, in field 1.
    return "onnx" if len(head) > 2 and head[0] == 0x08 and head[1] < 0x40 else None


def _zipped_format(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if any(name.endswith("/data.pkl") for name in names):
        return "torch"
    if MEMBERS[0] in names:
        return "keras zip" if MEMBERS[1] in names else "sharded"
    return "npz" if any(name.endswith(".npy") for name in names) else "zip"

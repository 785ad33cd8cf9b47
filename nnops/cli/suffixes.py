"""Keeping an output's name true to its format. A suffix that names no format promises nothing."""

from pathlib import Path

from nnops.errors import ArgumentError

# What each kind of output may be called, the usual name first.
_TRUE = {
    "npy": (".npy",),
    "nnops": (".nnops", ".safetensors", ".ckpt"),
    "onnx": (".onnx", ".pb"),
    "saved_model": (),
    "torch": (".pt", ".pth", ".safetensors", ".ckpt", ".npz"),
    "keras": (".keras", ".h5", ".hdf5", ".npz", ".zip"),
    "keras_cudnn": (".h5", ".hdf5", ".npz"),
    "tf1": (".ckpt", ".npz"),
    "cntk": (".npz", ".npy"),
    "cudnn": (".npy",),
}
_OTHERS = """
    csv tsv txt text log md json jsonl ndjson yaml yml toml xml html pdf svg py pbtxt prototxt
    xls xlsx ods parquet feather arrow avro orc db sqlite mat nc zarr hdf fits tfrecord msgpack
    pkl pickle dill joblib tflite gguf mlmodel ort raw png jpg jpeg gif bmp tif tiff webp
    wav flac mp3 ogg mp4 tar gz tgz bz2 xz zst lz4 7z
"""
_FORMATS = {f".{name}" for name in _OTHERS.split()}.union(*_TRUE.values())


def check_name(path: Path, kind: str, remedy: str = "") -> None:
    if path == Path("-"):
        raise ArgumentError("an output cannot go to standard output; give a file's name for '-'")
    true = _TRUE.get(kind, ())
    if path.suffix.lower() in _FORMATS.difference(true):
        advice = f"end it in {' or '.join(true[:3])}" if true else "drop the suffix"
        raise ArgumentError(
            f"{path} ends in {path.suffix}, but would hold the {kind} format; {remedy or advice}"
        )


def is_npz(outputs: list[Path]) -> bool:
    return len(outputs) == 1 and outputs[0].suffix.lower() == ".npz"


def check_arrays(outputs: list[Path]) -> None:
    for path in [] if is_npz(outputs) else outputs:
        check_name(path, "npy", "give one .npy for each output, or one .npz for them all")

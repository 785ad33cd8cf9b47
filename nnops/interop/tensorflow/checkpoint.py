"""Finding, reading and writing TensorFlow's checkpoints."""

import glob
import math
import re
from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np

from nnops.errors import IncompatibleWeightsError, import_optional
from nnops.interop.arrays import Arrays, LazyArray, natural_order
from nnops.interop.refusals import oversized

FOOTER = bytes.fromhex("57fb808b247547db")  # that of a LevelDB table


def find_prefix(path: Path) -> Path | None:
    """The prefix of the checkpoint that `path` names, is part of, or holds."""
    if (path / "checkpoint").is_file():
        return _latest(path)
    if path.is_dir():
        indexes = sorted([*path.glob("*.index"), *path.glob("variables/variables.index")])
        if len(indexes) > 1:
            names = ", ".join(index.stem for index in indexes)
            raise IncompatibleWeightsError(f"it holds several checkpoints; name one of {names}")
        return indexes[0].with_suffix("") if indexes else None
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
    is_part = Path(f"{prefix}.index").is_file() and (prefix != str(path) or not path.exists())
    return Path(prefix) if is_part else None


def read(prefix: Path) -> Arrays:
    tf = import_optional("tensorflow", "Reading a TensorFlow checkpoint")
    files = prefix.parent.glob(f"{glob.escape(prefix.name)}.data-*-of-*")
    available = sum(file.stat().st_size for file in ([prefix] if prefix.is_file() else files))
    try:
        reader = tf.train.load_checkpoint(str(prefix.resolve()))
    except tf.errors.NotFoundError as error:
        if not re.search(r"[\[\\]", prefix.resolve().as_posix()):
            raise
        raise IncompatibleWeightsError(
            f"TensorFlow takes the [ or \\ in {prefix.resolve()} for a pattern. Rename or move it"
        ) from error
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()

    def fetch(name: str) -> np.ndarray:
        size = math.prod(shapes[name]) * dtypes[name].size
        if size > available:
            raise oversized(name, size)
        return reader.get_tensor(name)

    return {
        name: LazyArray(name, tuple(shapes[name]), partial(fetch, name))
        for name in sorted(shapes, key=natural_order)
    }


def write(arrays: dict[str, np.ndarray], prefix: Path) -> None:
    tf = import_optional("tensorflow", "Writing a TensorFlow checkpoint")
    with tf.device("CPU:0"):
        tf.raw_ops.SaveV2(
            prefix=str(prefix.resolve()),
            tensor_names=list(arrays),
            shape_and_slices=[""] * len(arrays),
            tensors=list(arrays.values()),
        )


def _latest(folder: Path) -> Path:
    """The prefix that the folder's `checkpoint` file names."""
    tf = import_optional("tensorflow", "Reading a TensorFlow checkpoint")
    remedy = "Pass the prefix of the checkpoint that you want, or its .index file"
    try:
        recorded = Path(tf.train.get_checkpoint_state(str(folder.resolve())).model_checkpoint_path)
    except (AttributeError, ValueError) as error:  # the state is `None` if it cannot be parsed
        raise IncompatibleWeightsError(
            f"its file 'checkpoint' is not TensorFlow's record of the latest one. {remedy}"
        ) from error
    # The folder may have been copied since, even from Windows. Its own files come first.
    inside = [recorded] if recorded.is_relative_to(folder.resolve()) else []
    for prefix in (*inside, folder / recorded.name, folder / PureWindowsPath(recorded).name):
        if Path(f"{prefix}.index").is_file() or prefix.is_file():
            return prefix
    raise IncompatibleWeightsError(
        f"its file 'checkpoint' names {str(recorded)!r}, which is not in the folder. {remedy}"
    )

"""Checks made while a graph runs, where TensorFlow would give an answer and not an error."""

import re
from collections.abc import Sequence

import tensorflow as tf

from nnops.errors import EngineError, NNOpsError, ShapeError
from nnops.graph.primitives.indexing import index_error


def _checked(x: tf.Tensor, conditions: Sequence[tf.Tensor], message: str) -> tf.Tensor:
    """`x`, once all `conditions` hold. Otherwise a `ShapeError`: the message, then x's shape."""
    if not conditions:
        return x
    data = [f"nnops: {message}", tf.shape(x)]
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(conditions), data, 32)]):
        return tf.identity(x)


def at_least(x: tf.Tensor, sizes: dict[int, int], message: str) -> tf.Tensor:
    """`x`, whose unknown axes must have these sizes or more. Shape rules saw to the known ones."""
    unknown = {axis: size for axis, size in sizes.items() if x.shape[axis] is None}
    return _checked(x, [tf.shape(x)[axis] >= size for axis, size in unknown.items()], message)


def with_shape(x: tf.Tensor, shape: Sequence[int | None], message: str) -> tf.Tensor:
    """`x`, which must have the known sizes of `shape`."""
    found = tf.shape(x)
    x = _checked(x, [found[i] == n for i, n in enumerate(shape) if n is not None], message)
    # Grappler would infer x's shape from its consumer, even through a reshape, and drop the check.
    return tf.slice(x, [0] * len(shape), [-1 if n is None else n for n in shape])


def checked(x: tf.Tensor, holds: tf.Tensor, *, message: str) -> tf.Tensor:
    data = [f"nnops: {message} (checked)"]
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(holds), data)]):
        return tf.identity(x)


def checked_lengths(lengths: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """In int64, once they are known to fit the batch-major `x`."""
    lengths, sizes = tf.cast(lengths, tf.int64), tf.shape(x, tf.int64)
    fit = tf.reduce_all((lengths >= 0) & (lengths <= sizes[1]))
    valid = tf.debugging.Assert(
        fit & (tf.size(lengths, tf.int64) == sizes[0]),
        ["rnn: expects one length for each row, from 0 to", sizes[1], "got", lengths],
    )
    with tf.control_dependencies([valid]):
        return tf.identity(lengths)


def in_range(indices: tf.Tensor, size: tf.Tensor) -> tf.Operation:
    """The check that `gather` makes on a CPU, in its words."""
    low, high = tf.reduce_min(indices), tf.reduce_max(indices)
    message = ["indices =", tf.where(low < 0, low, high), "is not in [0,", size]
    return tf.debugging.Assert((low >= 0) & (high < size), message)


def translated(error: tf.errors.OpError) -> NNOpsError:
    """Our own error for one of TensorFlow's, which has nothing but its text."""
    text = error.message
    if found := re.search(r"nnops: (.*) \(checked\)", text):
        return ShapeError(found[1].replace("\\'", "'"))
    if found := re.search(r"indices.* =\]? \[?(-?\d+)\]? \[?is not in \[0,\]? \[?(\d+)", text):
        return index_error(int(found[1]), int(found[2]))
    if found := re.search(r"(?:\[|Error: )rnn: (expects .*)", text):
        return ShapeError(re.sub(r"[\[\]]", "", found[1]), primitive="rnn")
    if found := re.search(r"\[nnops: (.*)\] \[([\d ]*)\]", text):
        message = found[1].replace("\\'", "'")
        return ShapeError(f"{message} {tuple(map(int, found[2].split()))}")
    # The reason comes last, after the Python stack that traced the failing node.
    if found := re.search(r"(.*)\n\s*\[\[\{\{node (\S+)\}\}", text):
        return EngineError(f"TensorFlow failed in {found[2]}: {found[1].strip()}")
    return EngineError(f"TensorFlow failed: {text.strip()}")

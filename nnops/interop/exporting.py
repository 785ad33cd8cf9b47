"""An RNN's weights in another framework's layout."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nnops import backend as K
from nnops import files, validate
from nnops.errors import ArgumentError, IncompatibleWeightsError, import_optional
from nnops.interop.keras import rnn_writer
from nnops.interop.keras.rnn_writer import WeightList
from nnops.interop.onnx.export.model import export_onnx
from nnops.interop.refusals import ConversionWarning
from nnops.interop.rnn import RNNStack, cntk
from nnops.interop.rnn.native import rnns_in
from nnops.interop.rnn.selection import can_join, joined
from nnops.interop.sources import FRAMEWORKS
from nnops.interop.tensorflow import checkpoint
from nnops.interop.tensorflow import rnn as tf1
from nnops.interop.torch import rnn as torch
from nnops.ops import NNOps, Sequence

_SUFFIXES = {  # each with the usual suffix of its format
    **{suffix: suffix for suffix in (".npy", ".npz", ".pt", ".safetensors", ".h5", ".keras")},
    **{".pth": ".pt", ".hdf5": ".h5", ".onnx": ".onnx", ".nnops": ".nnops"},
}


def export_rnn(
    op: NNOps,
    target: str,
    path: str | os.PathLike[str] | None = None,
    *,
    forget_bias: float = 0.0,
    flat: bool | None = None,
) -> Any:
    """Lay out the weights of an RNN for another framework, and optionally write them.

    | `target` | Returns | Writes |
    |---|---|---|
    | `torch` | a dict for `load_state_dict` | safetensors, or `.pt`, `.pth`, `.bin`, `.ckpt` |
    | `keras` | a list for `set_weights` | a Keras 3 model, its `.weights.h5`, or a Keras 2 `.h5` |
    | `keras_cudnn` | the same, for `CuDNNLSTM` and `CuDNNGRU` | a Keras 2 model |
    | `tf1` | a dict of cuDNN-compatible cells' variables | a checkpoint with that prefix |
    | `cntk` | a dict of `fw_W`, `fw_H`, `fw_b` and so on, or a flat block | `.npz`, or `.npy` |
    | `onnx` | a `ModelProto` of the RNN | an ONNX model |
    | `cudnn` | the flat buffer | `.npy` |

    The arrays are NumPy's. A Keras list also has them as a dict, in its `by_name`. Where the target
    has one bias, it gets the sum of cuDNN's two. A `ConversionWarning` names what the target cannot
    hold: a learned initial state, `go_backwards`, a `merge_mode`, or `stateful` in a Keras model.

    Args:
        op: A built op that holds one RNN, or a `Sequence` of RNNs that form one stack.
        path: Where to write, replacing what is there. By default nothing is written. The suffix
            chooses among the target's formats, and named arrays can always go to an `.npz`. A
            suffix that belongs to another format gets a warning.
        forget_bias: For `tf1`, what the cell that loads the weights will add to its forget gate.
            Any value but 0 gives the variables of an `LSTMCell`.
        flat: For `cntk`, whether to give the flat block of `optimized_rnnstack`. By default an
            `.npy` or `.npz` path decides. Otherwise it is flat for several layers or a GRU.
    """
    validate.one_of(target, FRAMEWORKS, "target", match_case=True)
    if (forget_bias and target != "tf1") or (flat is not None and target != "cntk"):
        raise ArgumentError(f"forget_bias is for tf1 and flat for cntk, but the target is {target}")
    rnn, stack = _the_rnn(op)
    if target == "onnx":
        return export_onnx(rnn, path)
    name = Path(path).name.lower() if path is not None else ""
    if flat is None:
        is_one_block = len(stack.layers) == 1 and stack.mode != "gru"
        flat = name.endswith(".npy") or not (is_one_block or name.endswith(".npz"))
    arrays = _encode(stack, target, forget_bias, flat)
    is_keras = target.startswith("keras")
    keeps_config = is_keras and bool(name) and not name.endswith((".weights.h5", ".npz"))
    _report_losses(stack, target, keeps_config)
    if path is not None:
        with files.replacing(path) as file:
            written, suffix = _write(stack, target, arrays, file), file.suffix.lower()
            if written and _SUFFIXES.get(suffix, written) != written:
                fault = f"are written as {written}, although the path ends in {suffix}"
                warnings.warn(f"The {target} weights {fault}", ConversionWarning, stacklevel=2)
    if target == "torch":
        return {key: array.view(torch.TensorLike) for key, array in arrays.items()}
    return WeightList(arrays) if is_keras else arrays


def _the_rnn(op: NNOps) -> tuple[NNOps, RNNStack]:
    """The one RNN in `op`, or the row of RNNs that `op` is, if cuDNN could run them as one."""
    rnns = rnns_in(op)
    stack = rnns[0].read()
    if len(rnns) == 1:
        return rnns[0].owner, stack
    is_row = isinstance(op, Sequence) and list(op) == [rnn.owner for rnn in rnns]
    for upper in rnns[1:]:
        same_axes = upper.first.time_major == rnns[0].first.time_major
        if not (is_row and same_axes and can_join(stack, upper.read())):
            listing = "\n".join(f"  {rnn}" for rnn in rnns)
            raise IncompatibleWeightsError(
                f"{op.name} holds RNNs that do not form one cuDNN stack. Export them one at a "
                f"time, or the whole with export_onnx:\n{listing}"
            )
        stack = joined(stack, upper.read())
    return op, stack


def _encode(stack: RNNStack, target: str, forget_bias: float, flat: bool) -> Any:
    if target == "torch":
        return torch.encode(stack)
    if target == "tf1":
        return tf1.encode(stack, forget_bias)
    if target == "cudnn":
        return K.params_to_cudnn(*stack.params())
    if target == "cntk" and flat:
        return _encode(replace(stack, skip_input=False), "cudnn", 0, flat).reshape(-1, stack.units)
    return cntk.encode(stack) if target == "cntk" else rnn_writer.encode(stack, target)


def _report_losses(stack: RNNStack, target: str, keeps_config: bool) -> None:
    learned = [n for n in ("h0", "c0") if any(np.any(getattr(cell, n)) for cell in stack.cells)]
    lost = [f"the learned {name}" for name in learned]
    if not keeps_config:
        lost += ["go_backwards=True"] if stack.go_backwards else []
        lost += [f"merge_mode={stack.merge_mode!r}"] if stack.merge_mode != "concat" else []
    elif stack.directions == 2 and (stack.go_backwards or stack.merge_mode == "max"):
        raise IncompatibleWeightsError('Keras has no Bidirectional with go_backwards or "max"')
    elif stack.stateful:
        lost.append("stateful=True")
    if lost:
        warnings.warn(
            f"The {target} weights have no place for {' or '.join(lost)}. The model that loads "
            "them must supply that, or its outputs will differ.",
            ConversionWarning,
            stacklevel=3,
        )


def _write(stack: RNNStack, target: str, arrays: Any, path: Path) -> str | None:
    """Write the format that the target and the suffix call for, and give its usual suffix."""
    suffix, is_flat = path.suffix.lower(), isinstance(arrays, np.ndarray)
    if is_flat or target == "cntk" or suffix == ".npz":
        with path.open("wb") as file:  # NumPy would add its suffix to a path
            np.save(file, arrays) if is_flat else np.savez(file, **arrays)
        return ".npy" if is_flat else ".npz"
    if target == "tf1":
        checkpoint.write(arrays, path)
        return None  # the path is only a prefix
    if target == "torch" and suffix in (".pt", ".pth", ".bin", ".ckpt"):
        pytorch = import_optional("torch", "Writing a PyTorch .pt file", "torch")
        pytorch.save({name: pytorch.tensor(array) for name, array in arrays.items()}, path)
        return ".pt"
    if target == "torch":
        safetensors = import_optional("safetensors.numpy", "Writing a safetensors file")
        path.write_bytes(safetensors.save(arrays, {"format": "pt"}))
        return ".safetensors"
    return rnn_writer.write(stack, target, path)

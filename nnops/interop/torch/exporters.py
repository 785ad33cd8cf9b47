"""PyTorch's two ONNX exporters behind one function, which also says what an export assumes."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from nnops.errors import IncompatibleWeightsError, import_optional
from nnops.interop.torch.values import is_users_code

if TYPE_CHECKING:
    import torch
    from onnx import ModelProto
    from torch.nn import Module

Sample = list["torch.Tensor"]

_LARGEST_TRIED = 2**14


class Export(NamedTuple):
    proto: "ModelProto"
    untried: dict[tuple[int, int], list[int]]  # by input and axis, sizes that it was not made for
    branches: list[str]  # lines whose Python code saw a size, and of which one path was kept


def is_traced(module: "Module") -> bool:
    """The newer exporter unrolls a plain RNN, and cannot read a scripted module."""
    import torch

    kinds = torch.nn.RNNBase, torch.jit.ScriptModule
    return any(isinstance(part, kinds) for part in module.modules())


def export(module: "Module", names: list[str], sample: Sample, free: list[set[int]]) -> Export:
    """`free` has the axes of each input that stay open."""
    onnx = import_optional("onnx", "Importing a PyTorch module", "onnx")
    if not (traces := is_traced(module)):
        import_optional("onnxscript", "Importing a PyTorch module", "onnx")
    try:
        with _quiet():
            done = (_by_tracing if traces else _by_export)(module, names, sample, free)
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise IncompatibleWeightsError(f"PyTorch cannot export it to ONNX: {reason}") from error
    # The exporters leave out an input that is unused, and open sizes that are fixed.
    del done.proto.graph.input[:]
    for name, x, own in zip(names, sample, free, strict=True):
        code = onnx.helper.np_dtype_to_tensor_dtype(x.cpu().numpy().dtype)
        shape = [None if axis in own else size for axis, size in enumerate(x.shape)]
        done.proto.graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))
    return done


# Neither exporter may optimise: that would merge weights, and lose their names.


def _by_export(module: "Module", names: list[str], sample: Sample, free: list[set[int]]) -> Export:
    import onnx
    import torch

    opset = min(23, onnx.defs.onnx_opset_version())  # where attention is one node, which streams
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free)
    options = {"dynamo": True, "optimize": False, "verbose": False, "dynamic_shapes": (shapes,)}
    done = torch.onnx.export(
        module, tuple(sample), input_names=names, opset_version=opset, **options
    )
    return Export(done.model_proto, _beyond_bounds(done.exported_program), [])


def _beyond_bounds(program: Any) -> dict[tuple[int, int], list[int]]:
    """A Python `if` on a size leaves a bound on it, which ONNX drops. These sizes lie just past."""
    fed = program.graph_signature.user_inputs
    examples = [node.meta["val"] for node in program.graph.nodes if node.name in fed]
    ranges = {str(symbol): bounds for symbol, bounds in program.range_constraints.items()}
    return {
        (i, axis): [int(n) for n in (bounds.lower - 1, bounds.upper + 1) if 0 < n <= _LARGEST_TRIED]
        for i, x in enumerate(examples)
        for axis, size in enumerate(x.shape)
        if (bounds := ranges.get(str(size))) is not None
    }


def _by_tracing(module: "Module", names: list[str], sample: Sample, free: list[set[int]]) -> Export:
    import onnx
    import torch

    with warnings.catch_warnings(record=True, action="always") as caught:
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            module = torch.jit.trace(module, tuple(sample), check_trace=False)
        torch.onnx.export(
            module,
            tuple(sample),
            file := io.BytesIO(),
            dynamo=False,
            input_names=names,
            dynamic_axes={name: sorted(axes) for name, axes in zip(names, free, strict=True)},
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
        )
    branches = (
        f"{warning.filename}:{warning.lineno}"
        for warning in caught
        if "to a Python boolean" in str(warning.message) and is_users_code(warning.filename)
    )
    return Export(onnx.load_from_string(file.getvalue()), {}, list(dict.fromkeys(branches)))


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own internals, and of sizes, which are checked here anyway."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)

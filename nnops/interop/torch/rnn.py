"""PyTorch's `LSTM`, `GRU` and `RNN` and their cells, in a state dict or a live module."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, SupportsIndex

import numpy as np

from nnops.errors import IncompatibleWeightsError
from nnops.graph.traversal import map_leaves
from nnops.interop.arrays import Arrays, from_mapping
from nnops.interop.rnn.hints import Hints
from nnops.interop.rnn.layouts import layout
from nnops.interop.rnn.stack import PROJECTION, Candidate, Cell, RNNStack, refuse_extra
from nnops.interop.torch.live import evaluating, foreign_hooks, refuse_changing_hooks, spectral_axes

if TYPE_CHECKING:
    from torch.nn import Module

# A parameter's own name, or that of a tensor from which it is computed.
_TENSOR = re.compile(
    r"(?:(?P<module>.*?)\.)??(?P<tensor>(parametrizations\.)?"
    r"(weight|bias)_(ih|hh|hr)(_l(?P<layer>\d{1,6}))?(?P<reverse>_reverse)?"
    r"(_(raw|orig|mask|g|v|u))*(\.original\d*)?)"
)
_ADAPTER = re.compile(r"(weight|bias)_(ih|hh)|lora", re.IGNORECASE)
_CLASS = re.compile(r"(LSTM|GRU|RNN)(Cell)?")


def find(arrays: Arrays, hints: Hints) -> list[Candidate]:
    modules = defaultdict(list)
    for key in filter(None, map(_TENSOR.fullmatch, arrays)):
        modules[key["module"] or ""].append(key["tensor"])
    return [
        Candidate(path, partial(_read, _tensors_of(path, arrays), hints, {}))
        for path, names in modules.items()
        if f"{path}.module".lstrip(".") not in modules or not all(n.endswith("_raw") for n in names)
    ]


def find_in_module(root: "Module", hints: Hints) -> list[Candidate]:
    import torch

    modules = dict(root.named_modules())
    listings = root.named_parameters, root.named_buffers
    state = from_mapping({k: v for each in listings for k, v in each(remove_duplicate=False)})
    # A scripted module keeps only the name of its class.
    kinds = {name: getattr(m, "original_name", type(m).__name__) for name, m in modules.items()}
    found = [
        Candidate(name, partial(_read_module, module, name, state, hints))
        for name, module in modules.items()
        if isinstance(module, torch.nn.RNNBase | torch.nn.RNNCellBase)
        or (isinstance(module, torch.jit.ScriptModule) and _CLASS.fullmatch(kinds[name]))
    ]
    if not found and (others := sorted(set(filter(_CLASS.search, kinds.values())))):
        raise IncompatibleWeightsError(
            f"its {' and '.join(others)} is a custom or quantized module, not torch.nn's own"
        )
    return found


def encode(stack: RNNStack) -> dict[str, np.ndarray]:
    arrays = {}
    for depth, layer in enumerate(stack.layers):
        for direction, cell in zip(("", "_reverse"), layer, strict=False):
            kernel, recurrent, biases = layout("torch", stack.mode).encode(cell)
            names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            for name, array in zip(names, (kernel, recurrent, *biases), strict=True):
                arrays[f"{name}_l{depth}{direction}"] = array
    return arrays


def _tensors_of(path: str, arrays: Arrays) -> Arrays:
    """All that the module at `path` holds, and the weights that its wrapper keeps for it."""
    inside = f"{path}." if path else ""
    tensors = {n.removeprefix(inside): a for n, a in arrays.items() if n.startswith(inside)}
    if path.rpartition(".")[2] == "module":  # weight dropout, as in AWD-LSTM
        for name, array in arrays.items():
            if re.fullmatch(rf"{re.escape(path.removesuffix('module'))}\w+_raw", name):
                tensors[name.rpartition(".")[2]] = array
    if any(array.is_tensor for name, array in tensors.items() if _TENSOR.fullmatch(name)):
        # A module's state is all tensors, so a NumPy value among them is a checkpoint's own note.
        return {n: a for n, a in tensors.items() if a.is_tensor or _TENSOR.fullmatch(n)}
    return tensors


def _read_module(module: "Module", path: str, state: Arrays, hints: Hints) -> RNNStack:
    import torch

    tensors = _tensors_of(path, state)
    tensors = {n: array for n, array in tensors.items() if not n.startswith("parametrizations.")}
    # A tied or generated weight may be a plain attribute. One that a hook sets may be stale.
    attributes = [name for name in vars(module) if _TENSOR.fullmatch(name)]
    names = [name for name in attributes if not any(_is_part(n, name) for n in tensors)]
    with evaluating(module), torch.no_grad():  # in training, reading a spectral norm advances it
        names += getattr(module, "parametrizations", ())
        tensors |= from_mapping({name: getattr(module, name) for name in names})
    if hasattr(module, "nonlinearity"):
        hints = replace(hints, rnn_mode=f"rnn_{module.nonlinearity}")
    is_scripted, hooks = isinstance(module, torch.jit.ScriptModule), foreign_hooks(module)
    is_torchs = all(
        getattr(method, "__module__", "").startswith("torch.")
        for method in (module.forward, module.__call__)
    )
    stack = _read(tensors, hints, spectral_axes(module), is_plain=is_torchs and not hooks)
    if not (is_scripted or is_torchs):
        stack = stack.assuming(f"{type(module).__name__}.forward computes what its base class does")
    if hooks:
        with evaluating(module):
            refuse_changing_hooks(module, stack.input_dim)
        stack = stack.assuming(f"the forward hook {hooks} only observes, as it did in one call")
    return replace(stack, dropout=float(getattr(module, "dropout", 0.0)))


def _is_part(tensor: str, parameter: str) -> bool:
    return bool(re.fullmatch(rf"{parameter}(_(raw|orig|mask|g|v|u))*", tensor))


def _take(name: str, tensors: Arrays, axes: Mapping[str, int]) -> np.ndarray:
    """The parameter `name` as a call outside training sees it. Its parts leave `tensors`."""

    def has(suffix: str) -> bool:
        return any(_is_part(tensor, name + suffix) for tensor in tensors)

    def take(suffix: str) -> np.ndarray:
        return _take(name + suffix, tensors, axes)

    if has("_raw"):  # under weight dropout the usual name holds a masked copy
        tensors.pop(name, None)
        return take("_raw")
    if name in tensors:
        return tensors.pop(name).read()
    if has("_mask"):
        weight, mask = take("_orig"), take("_mask")
        if mask.shape == weight.shape:
            return weight * mask
    elif has("_u"):
        weight, u, v = take("_orig"), take("_u"), take("_v")
        views = {axis: np.moveaxis(weight, axis, 0) for axis in range(weight.ndim)}
        fitting = [axis for axis, view in views.items() if view.shape[:1] == u.shape]
        if name in axes or len(fitting) == 1:  # a square matrix does not tell its `dim`
            return weight / (u @ views[axes.get(name, fitting[0])].reshape(len(u), -1) @ v)
    elif has("_g"):
        g, v = take("_g"), take("_v")
        summed = tuple(axis for axis in range(v.ndim) if not g.ndim or g.shape[axis] == 1)
        return g * v / np.sqrt(np.square(v).sum(summed, keepdims=True))
    elif not any(tensor.startswith(f"parametrizations.{name}.") for tensor in tensors):
        raise IncompatibleWeightsError(f"{name} is missing")
    raise IncompatibleWeightsError(
        f"{name} is missing: it is computed from other tensors, and a state dict does not say how. "
        "Load the state into its model and pass that, or remove the parametrization before saving"
    )


def _read(
    tensors: Arrays, hints: Hints, axes: Mapping[str, int], is_plain: bool = False
) -> RNNStack:
    """If `is_plain`, PyTorch's own code runs the module, and so uses no other tensor."""
    keys = [key for key in map(_TENSOR.fullmatch, tensors) if key and not key["module"]]
    if any("weight_hr" in key[0] for key in keys):
        raise IncompatibleWeightsError(PROJECTION)
    numbers = [int(key["layer"]) for key in keys if key["layer"]]
    directions = ("", "_reverse") if any(key["reverse"] for key in keys) else ("",)
    has_bias = any("bias" in key[0] for key in keys)
    left = dict(tensors)
    get = partial(_take, tensors=left, axes=axes)

    def read_cell(suffix: str) -> tuple[str, Cell]:
        kernel, recurrent = get(f"weight_ih{suffix}"), get(f"weight_hh{suffix}")
        if recurrent.ndim != 2:
            raise IncompatibleWeightsError(f"weight_hh{suffix} is {recurrent.shape}, not a matrix")
        mode = hints.mode_of(*recurrent.shape)
        bias = np.stack([get(f"bias_ih{suffix}"), get(f"bias_hh{suffix}")]) if has_bias else None
        return mode, layout("torch", mode).decode(kernel, recurrent, bias)

    suffixes = (f"_l{depth}" for depth in range(max(numbers) + 1)) if numbers else [""]
    layers = [[read_cell(suffix + direction) for direction in directions] for suffix in suffixes]
    # At the top of a checkpoint, a single number is more likely its epoch or loss, and a nested
    # name another layer's or the optimizer's.
    others = {
        name.partition(".")[0]: None
        for name, array in left.items()
        if is_plain or (array.name == name and (not array.shape or (numbers and "." in name)))
    }
    refuse_extra(
        [a.name for n, a in left.items() if n.partition(".")[0] not in others or _ADAPTER.search(n)]
    )
    stack = RNNStack(layers[0][0][0], [[cell for _, cell in layer] for layer in layers])
    return stack.assuming(*(f"{name!r} is no part of the RNN" for name in others))


class TensorLike(np.ndarray):
    """An array that `load_state_dict` accepts: it takes whatever has `__torch_function__`."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: Iterable[object] = (),
        kwargs: object = None,
    ) -> object:
        import torch

        def as_tensor(value: object) -> object:
            return torch.from_numpy(np.asarray(value)) if isinstance(value, cls) else value

        return function(*map_leaves(as_tensor, list(args)), **map_leaves(as_tensor, kwargs or {}))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return np.asarray(self).__reduce_ex__(protocol)  # so that a pickle needs no nnops

"""A live PyTorch module as a `Model`, by way of PyTorch's own ONNX exporters.

An exporter traces one example, and may keep its sizes without saying so. So an axis stays open only
if the module takes another size there, and the imported model then agrees with it.
"""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnops.errors import ArgumentError, IncompatibleWeightsError, NNOpsError
from nnops.graph.traversal import leaves, map_leaves
from nnops.interop.comparison import largest_gap
from nnops.interop.onnx.importer.model import Shapes, import_onnx
from nnops.interop.refusals import ConversionWarning
from nnops.interop.torch.exporters import Sample, export, is_traced
from nnops.interop.torch.live import evaluating
from nnops.interop.torch.values import value_reads
from nnops.ops import Model

if TYPE_CHECKING:
    from torch.nn import Module

Axes = frozenset[tuple[int, int]]  # inputs and axes whose sizes change together


class _Trial(NamedTuple):
    inputs: Sample
    outputs: list[np.ndarray]


def import_torch(
    module: "Module",
    example: object,
    constants: Mapping[str, ArrayLike] | None = None,
    input_shapes: Shapes | None = None,
) -> Model:
    flat, names, sample = _flattened(module, example, constants or {})
    if unknown := [name for name in input_shapes or {} if name not in names]:
        raise ArgumentError(f"input_shapes names {unknown[0]!r}, but the inputs are {names}")
    parameters = {n: p.requires_grad for n, p in flat.named_parameters(remove_duplicate=False)}
    with evaluating(flat):
        try:
            first = _trial(flat, sample)
        except Exception as error:
            raise ArgumentError(f"the module does not run on the example: {error}") from error
        if is_traced(flat) and (lines := value_reads(flat, sample)):
            raise IncompatibleWeightsError(
                f"its Python code reads values that depend on the input, at {', '.join(lines)}, "
                "and PyTorch's exporter would keep the example's. Use tensor operations such as "
                "torch.where, script it with torch.jit.script, or fix that input with constants="
            )
        checks = [first, *(_other_values(flat, sample) if is_traced(flat) else ())]
        pinned = {
            (names.index(name), axis)
            for name, shape in (input_shapes or {}).items()
            for axis, size in enumerate(shape)
            if size is not None
        }
        trials = _other_sizes(flat, sample, pinned)
        while True:
            proto, untried, branches = export(flat, names, *_opened(sample, list(trials)))
            model = import_onnx(proto, None, input_shapes, type(module).__name__, parameters)
            is_right = all(_agrees(model, check) for check in checks)
            kept = [
                axes
                for axes, trial in trials.items()
                if not all(_agrees(model, t) for t in (trial, *_at(flat, sample, axes, untried)))
            ]
            if is_right and not kept:
                break
            if not trials:
                raise IncompatibleWeightsError(
                    "what PyTorch exports does not give the module's outputs on the example, or on "
                    "other values of its shape"
                )
            for axes in kept or list(trials):
                del trials[axes]
                places = " and ".join(f"axis {axis} of {names[i]}" for i, axis in sorted(axes))
                message = f"PyTorch's exporter keeps the example's size on {places}, so it is fixed"
                warnings.warn(message, ConversionWarning, stacklevel=3)
    if trials and branches:
        warnings.warn(
            f"PyTorch's exporter keeps the path that the example's sizes take at "
            f"{', '.join(branches)}. If other sizes take another, fix them with input_shapes=",
            ConversionWarning,
            stacklevel=3,
        )
    if not any(parameters.values()):
        model.trainable = False
    for variable in model.variables:
        variable.name = variable.name and variable.name.removeprefix("module.")
    for child in model.children:
        child.name = child.name.removeprefix("module.")
    return model


def _flattened(
    module: "Module", example: object, constants: Mapping[str, ArrayLike]
) -> tuple["Module", list[str], Sample]:
    """A module from tensors to a tuple of tensors, its inputs' names, and their examples."""
    import torch

    if example is None:
        raise ArgumentError(
            "a PyTorch module needs example=: an input, a tuple of them, or a dict by name"
        )
    if isinstance(example, Mapping):
        given = dict(example)
    else:
        values = example if isinstance(example, tuple | list) else [example]
        given = dict(zip(_argument_names(module), values, strict=False))
    if unknown := [name for name in constants if name not in given]:
        raise ArgumentError(f"constants names {unknown[0]!r}, but the inputs are {list(given)}")
    given = map_leaves(
        lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, given | dict(constants)
    )
    inputs: dict[str, torch.Tensor] = {}
    for name, value in given.items():
        tensors = [] if name in constants else list(filter(torch.is_tensor, leaves(value)))
        inputs |= {f"{name}_{i}" if tensors[1:] else name: x for i, x in enumerate(tensors)}

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module, self.training = module, False

        def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            remaining = iter(tensors)
            filled = {
                name: value
                if name in constants
                else map_leaves(lambda x: next(remaining) if torch.is_tensor(x) else x, value)
                for name, value in given.items()
            }
            by_name = isinstance(example, Mapping)
            outputs = self.module(**filled) if by_name else self.module(*filled.values())
            return tuple(filter(torch.is_tensor, torch.utils._pytree.tree_leaves(outputs)))

    # One tensor given twice would be traced as one input.
    return Flat(), list(inputs), [x.detach().clone() for x in inputs.values()]


def _argument_names(module: "Module") -> Iterator[str]:
    with suppress(ValueError):  # A scripted module has no signature.
        parameters = inspect.signature(module.forward).parameters.values()
        yield from (p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD)
    yield from (f"input_{i}" for i in range(1024))


def _trial(module: "Module", inputs: Sample) -> _Trial:
    import torch

    with torch.enable_grad():  # or a Transformer takes a short cut that zeroes its padding
        outputs = module(*(x.clone() for x in inputs))
    return _Trial(inputs, [y.detach().double().cpu().numpy() for y in outputs])


def _grown(sample: Sample, axes: Axes, factor: int, extra: int) -> Sample:
    sample = list(sample)
    (size,) = {sample[i].shape[axis] for i, axis in axes}
    positions = [n % size for n in range(size * factor + extra)]
    for i, axis in axes:
        sample[i] = sample[i][(*[slice(None)] * axis, positions)]
    for i, x in enumerate(sample):  # A row's length grows with the axis that it fills.
        if x.ndim == 1 and x.numel() and not x.is_floating_point() and (i, 0) not in axes:
            sample[i] = x.masked_fill(x == size, len(positions)) if x.max() == size else x
    return sample


def _other_sizes(
    module: "Module", sample: Sample, pinned: set[tuple[int, int]]
) -> dict[Axes, _Trial]:
    """A run at another size, for each set of axes on which the module takes one."""
    sizes = {(i, a): n for i, x in enumerate(sample) for a, n in enumerate(x.shape) if n}
    trials: dict[Axes, _Trial] = {}
    for place, size in sizes.items():
        alike = frozenset(other for other, n in sizes.items() if n == size)
        aligned = frozenset(other for other in alike if other[1] == place[1])
        for axes in dict.fromkeys([frozenset([place]), aligned, alike]):
            for growth in (1, 1), (2, 0):
                if not (axes & pinned or any(place in found for found in trials)):
                    with suppress(Exception):  # which is how a module says no
                        trials[axes] = _trial(module, _grown(sample, axes, *growth))
    return trials


def _other_values(module: "Module", sample: Sample) -> Iterator[_Trial]:
    """A run that shows whether a trace has kept an input, as it does `x.data`."""
    import torch

    rng = np.random.default_rng(0)
    moved = [
        x + torch.as_tensor(rng.random(x.shape) / 4).to(x) if x.is_floating_point() else x
        for x in sample
    ]
    with suppress(Exception):
        yield _trial(module, moved)


def _at(
    module: "Module", sample: Sample, axes: Axes, sizes: dict[tuple[int, int], list[int]]
) -> Iterator[_Trial]:
    """A run at each of the sizes given for `axes` that the module takes."""
    for size in {size for place in axes for size in sizes.get(place, ())}:
        with suppress(Exception):
            yield _trial(module, _grown(sample, axes, 0, size))


def _agrees(model: Model, trial: _Trial) -> bool:
    try:
        outputs = leaves(model(*(x.cpu().numpy() for x in trial.inputs)))
    except NNOpsError:
        return False
    gaps = (largest_gap(*pair, floor=1e-3) for pair in zip(outputs, trial.outputs, strict=True))
    return all(gap <= allowed for gap, allowed in gaps)


def _opened(sample: Sample, opened: list[Axes]) -> tuple[Sample, list[set[int]]]:
    """The sample to export on, and the axes of each input that stay open."""
    for axes in opened:  # An exporter takes a size of 1 for granted.
        sample = _grown(sample, axes, 1, int(any(sample[i].shape[a] == 1 for i, a in axes)))
    return sample, [{a for axes in opened for at, a in axes if at == i} for i in range(len(sample))]

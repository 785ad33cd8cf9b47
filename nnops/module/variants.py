"""What stands in for a user's code: a trace for each way in which it was called."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnops import backend as K
from nnops.errors import ArgumentError, ShapeError
from nnops.graph import Tensor, as_tensor
from nnops.graph.spec import covers
from nnops.graph.traversal import leaves, map_leaves, map_tensors, tensors_in
from nnops.module.calling import replay
from nnops.module.signature import DATA_KEYWORDS, Arguments, Signature, ordered
from nnops.module.trace import Ref, Trace, fill


@dataclass(eq=False)
class Variant:
    """One way in which the code was called, traced in each mode."""

    arguments: Arguments  # with a `Ref` for each of the traces' inputs
    training: Trace
    deploying: Trace

    def signature(self) -> Arguments:
        """The call, with placeholders."""
        return fill(self.arguments, self.deploying.placeholders())

    def inputs_from(self, form: Arguments, call: Arguments, exact: bool) -> list[Tensor] | None:
        """The traces' inputs, if `call` fits `form`, which is one spelling of `self.arguments`."""
        if _outline(call) != _outline(form):
            return None
        positions = [leaf.index for leaf in leaves(form) if isinstance(leaf, Ref)]
        inputs = [x for _, x in sorted(zip(positions, tensors_in(call), strict=True))]
        fits = all(
            covers(spec.shape, x.shape)
            and (x.dtype == spec.dtype or (not exact and _converts(x.dtype, spec.dtype)))
            for spec, x in zip(self.deploying.inputs, inputs, strict=True)
        )
        return inputs if fits else None


@dataclass(eq=False)
class TracedFunction(Signature):
    """It has the code's signature, and refuses a call that none of its variants covers."""

    variants: list[Variant] = field(default_factory=list)
    gathers: bool = False  # whether several inputs are one list, as they are for a `Model`

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = ordered([args, kwargs])
        named = self.by_name(arguments)
        for key in named[1].keys() & DATA_KEYWORDS:
            if isinstance(named[1][key], list | tuple) and not tensors_in(named[1][key]):
                named[1][key] = as_tensor(named[1][key])
        options = [(variant, variant.arguments, arguments) for variant in self.variants]
        options += [(variant, self.by_name(variant.arguments), named) for variant in self.variants]
        for exact in (True, False):
            for variant, form, call in options:
                if (inputs := variant.inputs_from(form, call, exact)) is not None:
                    is_modal = variant.training is not variant.deploying
                    trace = variant.training if is_modal and K.is_training() else variant.deploying
                    pairs = zip(inputs, trace.inputs, strict=True)
                    return replay(trace, [K.cast(x, spec.dtype) for x, spec in pairs])
        same_form = any(_outline(form) == _outline(call) for _, form, call in options)
        covered = " or ".join(_describe(variant.signature()) for variant in self.variants)
        raise (ShapeError if same_form else ArgumentError).of_op(
            f"was saved as a trace for {covered}, got {_describe(arguments)}; "
            "call it that way before saving, or load it with classes="
        )

    def __repr__(self) -> str:
        return "<traced function>"


def _outline(arguments: Arguments) -> str:
    """A call's structure and plain values."""
    return repr(map_leaves(lambda x: Ref if isinstance(x, Tensor | Ref) else x, arguments))


def _converts(given: np.dtype, traced: np.dtype) -> bool:
    both_wide = given.kind == traced.kind == "i" and traced.itemsize >= 4
    return both_wide or (given.kind in "iu" and traced.kind == "f")


def _describe(arguments: Arguments) -> str:
    args, kwargs = map_tensors(lambda x: f"{x.dtype}{list(x.shape)}", arguments)
    return f"({', '.join([*map(str, args), *(f'{key}={value}' for key, value in kwargs.items())])})"

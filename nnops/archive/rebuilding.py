"""Making a live op from its saved parts."""

from typing import Any

from nnops.archive.writer import Omitted
from nnops.errors import ArchiveError
from nnops.graph import Tensor, Variable
from nnops.graph.arguments import defaults
from nnops.graph.traversal import leaves
from nnops.module import NNOps, calling, place, structure
from nnops.module.capture import traces_as
from nnops.module.codec import expect, expect_each
from nnops.module.loaded import Traced
from nnops.module.parts import Parts
from nnops.module.penalties import REGULARIZERS, as_regularizer
from nnops.module.variants import TracedFunction
from nnops.ops.model import Model, use_saved_parts


def check_parts(parts: Parts) -> None:
    expect(parts.name, str, "an op's name")
    expect(parts.trainable, bool, "trainable")
    for what, kind in ("params", Tensor), ("slots", NNOps | Variable):
        held = expect(getattr(parts, what), dict, f"an op's {what}")
        expect_each(list(held.values()), kind, f"an op's {what}")
    for key in expect_each([*parts.params, *parts.slots], str, "an op's names"):
        if key.startswith("__") and key.endswith("__"):  # Python looks these up by itself
            raise ArchiveError(f"the op {parts.name!r} cannot hold anything as {key!r}")
    expect_each(parts.attached, Variable, "an op's attached variables")
    expect_each(parts.called, NNOps, "an op's called ops")
    expect_each([] if parts.input is None else leaves(parts.input), Tensor, "an op's inputs")
    if parts.input is None and parts.output is not None:
        raise ArchiveError(f"the op {parts.name!r} has an output but no input")


def rebuild(cls: type[NNOps], config: dict[str, Any], parts: Parts) -> NNOps:
    op = cls._from_arguments(config)
    _check_children(op, parts)  # before the saved ones would hide a child that was made anew
    parts.put_into(op)
    _check_children(op, parts)
    return op


def _check_children(op: NNOps, parts: Parts) -> None:
    """A child that the op made for itself would run on other weights than the saved ones."""
    for path, child in structure.child_slots(op).items():
        if parts.slots.get(path) is not child:
            raise ArchiveError(f"{place(op)} needs an op at {path}, which the file does not give")


def _restored(op: NNOps, parts: Parts, regularizers: dict[str, Any]) -> NNOps:
    parts.put_into(op)
    for key in filter(regularizers.__contains__, REGULARIZERS):
        setattr(op, key, as_regularizer(regularizers[key]))
    return op


def rebuild_users_op(
    cls: type[NNOps] | str,
    config: dict[str, Any],
    parts: Parts,
    code: TracedFunction,
    regularizers: dict[str, Any],
) -> NNOps:
    """The real class, if its code still traces to what the file holds. A name gives the trace."""
    if isinstance(cls, str):
        slots = {path: held for path, held in parts.slots.items() if path not in REGULARIZERS}
        return _restored(Traced(cls, code, config, slots), parts, regularizers)
    omitted = [key for key, value in config.items() if isinstance(value, Omitted)]
    refusal = f"the class {cls.__name__} is not the one that was saved"
    remedy = "load without classes= to run the saved trace"
    if omitted:
        remedy = f"the file could not keep its argument {omitted[0]!r}; {remedy}"
    try:
        op = cls._from_arguments(config | {key: defaults(cls).get(key) for key in omitted})
        if isinstance(op, Model):
            use_saved_parts(op, parts)
        _restored(op, parts, regularizers)
        is_same = all(traces_as(op, variant) for variant in code.variants)
    except Exception as error:
        raise ArchiveError(f"{refusal} ({error}); {remedy}") from error
    if not is_same:
        raise ArchiveError(f"{refusal}: its code traces differently; {remedy}")
    for variant in code.variants:  # so that it can be saved again without being called
        calling.remember(op, variant.signature())
    return op

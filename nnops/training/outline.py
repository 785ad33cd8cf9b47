"""An outline of the training step, by which a checkpoint knows the model that wrote it.

The model is outlined in inference mode and without its numbers, so that no rate is part of it.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import xxhash

from nnops import __version__
from nnops.backend.functions import Function
from nnops.backend.measures import measure_of
from nnops.errors import ArgumentError, NNOpsError
from nnops.graph import Tensor, Variable
from nnops.graph.traversal import post_order, tensors_in
from nnops.module import NNOps, calling
from nnops.module.capture import first_call
from nnops.training.notices import warn
from nnops.training.scalars import fed_nodes

Outline = dict[str, Any]

# Some of these come and go with what is known of the inputs' sizes.
_PASSED_OVER = ("identity", "update", "reshape", "broadcast_to", "cast")


def outline(steps: Sequence[Function], model: Sequence[Tensor] = ()) -> Outline:
    """Without `model`, that is what the losses of the `steps` are computed from."""
    inputs = [tensor for step in steps for tensor in step.inputs]
    updates = [new for step in steps for _, new in step.updates]
    whole = _digests(updates, inputs, training=True)
    if not model or not steps:
        losses = [node.inputs[0] for node in whole if node.primitive == "gradients"]
        model = _predictions(losses, inputs)
    constants = [x.attrs["value"] for x in whole if x.primitive == "constant" and not x.ndim]
    return _model_outline(model, inputs) | {
        "step": _digest(sorted(whole[new] for new in updates)),
        "dropout": [f"{x.inputs[0].inputs[0].attrs['value']:g}" for x in whole if _is_dropout(x)],
        "numbers": sorted(f"{value:.7g}" for value in constants if value.dtype.kind == "f"),
    }


def _model_outline(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Outline:
    digests = _digests(outputs, inputs, training=False)
    return {
        "release": __version__,
        "model": sorted({digests[tensor] for tensor in outputs}),
        "primitives": dict(Counter(node.primitive for node in digests if node.inputs)),
    }


def check_op(saved: object, op: object) -> None:
    """For a checkpoint that has no outline: refuse an `op` that is not like the one it holds."""
    if not (isinstance(saved, NNOps) and isinstance(op, NNOps) and saved.is_built and op.is_built):
        return
    if [v.spec for v in saved.parameters] != [v.spec for v in op.parameters]:
        return  # The run's variables do match, so the script now saves another part of its model.
    try:
        graphs = [calling.try_out(x, first_call(op), training=False) for x in (saved, op)]
    except NNOpsError:  # it is called in a way that the saved one never was
        return
    check_model(*(_model_outline(tensors_in(outputs), inputs) for inputs, outputs in graphs))


def _predictions(losses: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """What each built-in loss is given, and what each term of any other loss sums."""

    def parts(node: Tensor) -> Sequence[Tensor]:
        if (measure := measure_of(node)) and measure.predictions is not None:
            return [measure.predictions]
        return () if node.ndim or node.primitive == "size" else _needs(node, False)

    fed = fed_nodes(losses, inputs)
    return [node for node in post_order(losses, parts) if node.ndim and node in fed]


def _is_dropout(node: Tensor) -> bool:
    test = [x.primitive for x in node.inputs[0].inputs] if node.primitive == "where" else []
    return test == ["constant", "random"] and node.inputs[1].primitive == "multiply"


def _splits_features(node: Tensor) -> bool:
    """Whether `node` cuts the last axis into groups, as for heads. No weight's shape shows it."""
    if node.primitive != "reshape" or not 1 < node.inputs[0].ndim < node.ndim:
        return False
    whole, group = node.inputs[0].shape[-1], node.shape[-1]
    return bool(whole and group and 1 < group < whole)


def _needs(node: Tensor, training: bool) -> Sequence[Tensor]:
    if node.primitive == "by_mode":
        return [node.inputs[0 if training else 1]]
    if not training and _is_dropout(node):  # it was pinned by `training=True`
        return node.inputs[1].inputs[:1]
    if node.primitive in _PASSED_OVER and not (training and node.primitive == "update"):
        return node.inputs[:1]
    return node.inputs


def _digests(
    roots: Sequence[Tensor], inputs: Sequence[Tensor], training: bool
) -> dict[Tensor, str]:
    """For each node, a digest of how it is computed. The constants' values count in training."""
    fed = set(inputs)
    found: dict[Tensor, str] = {}
    for node in post_order(roots, lambda x: () if x in fed else _needs(x, training)):
        facts: list[object] = [node.primitive]
        if node in fed:
            facts = ["input"]
        elif isinstance(node, Variable):
            facts += [tuple(node.shape)]
        elif node.primitive == "constant":
            facts += [xxhash.xxh3_64_hexdigest(node.attrs["value"].tobytes())] if training else []
        elif _splits_features(node):
            facts += [node.shape[-1], found[node.inputs[0]]]
        elif len(needs := _needs(node, training)) < len(node.inputs) or (
            node.primitive in _PASSED_OVER and len(needs) == 1
        ):
            found[node] = found[needs[0]]
            continue
        else:
            attrs = {k: v for k, v in node.attrs.items() if k != "shape" and not callable(v)}
            operands = [found[x] for x in needs if x.ndim or x.dtype.kind != "i"]  # but no sizes
            facts += [sorted(attrs.items()), operands]
        found[node] = _digest(facts)
    return found


def _digest(facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(facts).encode())


def check_model(saved: Outline, now: Outline) -> None:
    """Refuse another model. A term that the loss has gained or lost does not make one."""
    old, new = set(saved["model"]), set(now["model"])
    if old <= new or new <= old:
        return
    had, has = Counter[str](saved["primitives"]), Counter[str](now["primitives"])
    for name in (*_PASSED_OVER, "by_mode"):
        had[name] = has[name] = 0
    problem = "the checkpoint is of a model with another structure or activation"
    if had != has:
        problem += f": it has {_listed(had - has)} where this run has {_listed(has - had)}"
    if saved["release"] == now["release"]:
        raise ArgumentError(f"{problem}; resume with the model that wrote it, or use another path")
    warn(
        f"{problem}, unless nnops {saved['release']} only built its graph in another way; the run "
        "goes on with this model and the checkpoint's weights"
    )


def report_changes(saved: Outline, now: Outline) -> None:
    """Warn of a step that differs in anything but its model."""
    before, after = Counter[str](saved["numbers"]), Counter[str](now["numbers"])
    if before.total() != after.total():  # a new term also uses some of the old numbers
        before, after = Counter(before.keys()), Counter(after.keys())
    old, new = before - after, after - before
    if saved["dropout"] != now["dropout"]:
        had, has = _listed(saved["dropout"]), _listed(now["dropout"])
        change = f"the checkpoint's dropout level is {had}; the run goes on with the new, {has}"
    elif saved["release"] != now["release"] or saved["step"] == now["step"]:
        return
    elif old or new:
        change = (
            f"a rate or another number of the step has changed: the checkpoint has {_listed(old)} "
            f"where this run has {_listed(new)}; the run goes on with the new values"
        )
    else:
        change = "the loss or optimizer is not the checkpoint's; the run goes on with the new one"
    warn(change)


def _listed(items: Iterable[str]) -> str:
    return ", ".join(items) or "none"

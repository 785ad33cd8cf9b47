"""How `nnops run` cuts its files into batches."""

from collections.abc import Sequence
from typing import Any

from nnops.cli import terminal
from nnops.graph import Spec, make_placeholder
from nnops.graph.spec import INT64, floatx
from nnops.graph.traversal import tensors_in, with_tensors
from nnops.module import batches, first_input
from nnops.module.batches import Cut
from nnops.ops import NNOps

REMEDY = "pass --batch-size 0 to run it all at once"


def arranged(op: NNOps, values: Sequence[Any]) -> Any:
    """`values` in the list or dict that `op` was built for."""
    return with_tensors(first_input(op), values)


def find_cut(op: NNOps, specs: list[Spec], has_lengths: bool, given: int | None) -> Cut | None:
    """The first of axes 0 and 1 whose rows are independent. A `given` axis is taken on trust.

    `None` if only one whole batch is surely right.
    """
    inputs = []
    for spec, built in zip(specs, tensors_in(first_input(op)), strict=True):
        keeps_dtype = built.dtype.kind == "f" or spec.dtype.kind != "f"
        inputs.append(make_placeholder(Spec(spec.shape, built.dtype if keeps_dtype else floatx())))
    keywords = {"lengths": make_placeholder(Spec((None,), INT64))} if has_lengths else {}
    call = batches.SampleCall(op, arranged(op, inputs), keywords, {"lengths": 0}, REMEDY)
    cut = batches.find_cut(call, (0, 1) if given is None else (given,), given is not None)
    if isinstance(cut, batches.Hidden):
        terminal.note(f"running all rows at once: {cut.reason}; if not, pass --batch-axis")
        return None
    return cut

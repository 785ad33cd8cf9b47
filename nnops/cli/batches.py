"""How `nnops run` cuts its files into batches."""

from collections.abc import Sequence
from typing import Any

from nnops.cli import terminal
from nnops.cli.arrays import ArrayFile
from nnops.graph import Spec, make_placeholder
from nnops.graph.spec import BOOL, INT64, floatx
from nnops.graph.traversal import tensors_in, with_tensors
from nnops.module import batches, first_input
from nnops.module.batches import Cut
from nnops.ops import NNOps

REMEDY = "pass --batch-size 0 to run it all at once"
_KEYWORD_DTYPES = {"lengths": INT64, "step_mask": BOOL}


def arranged(op: NNOps, values: Sequence[Any]) -> Any:
    """`values` in the list or dict that `op` was built for."""
    return with_tensors(first_input(op), values)


def find_cut(
    op: NNOps, files: list[ArrayFile], keywords: dict[str, ArrayFile], given: int | None
) -> Cut | None:
    """The first of axes 0 and 1 whose rows are independent. A `given` axis is taken on trust.

    `None` if only one whole batch is surely right.
    """
    inputs = []
    for file, built in zip(files, tensors_in(first_input(op)), strict=True):
        keeps_dtype = built.dtype.kind == "f" or file.dtype.kind != "f"
        inputs.append(make_placeholder(Spec(file.shape, built.dtype if keeps_dtype else floatx())))
    named = {
        name: make_placeholder(Spec(file.shape, _KEYWORD_DTYPES[name]))
        for name, file in keywords.items()
    }
    call = batches.SampleCall(op, arranged(op, inputs), named, dict.fromkeys(named, 0), REMEDY)
    cut = batches.find_cut(call, (0, 1) if given is None else (given,), given is not None)
    if isinstance(cut, batches.Hidden):
        terminal.note(f"running all rows at once: {cut.reason}; if not, pass --batch-axis")
        return None
    return cut

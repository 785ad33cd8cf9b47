"""Another framework's RNN weights, as a new `CudnnRNN` or in an existing op."""

import os
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from nnops.errors import IncompatibleWeightsError
from nnops.files import as_path
from nnops.interop.formats import package_of, sniff
from nnops.interop.refusals import ConversionWarning, HintError
from nnops.interop.rnn import Hints, RNNStack
from nnops.interop.rnn.native import NativeRNN, assign, rnns_in
from nnops.interop.rnn.selection import describe, read_stacks, select, the_only
from nnops.interop.rnn.stack import RUNS_FORWARDS
from nnops.interop.sources import open_rnns
from nnops.ops import CudnnRNN, NNOps

Op = TypeVar("Op", bound=NNOps)

_WHOLE_MODELS = ("onnx", "keras", "keras zip")


def import_rnn(
    path: object,
    source: str | None = None,
    *,
    return_sequences: bool | None = None,
    return_states: bool = False,
    name: str | None = None,
    **hints: object,
) -> CudnnRNN:
    """Read another framework's RNN into a new, built `N.CudnnRNN` that takes `[B, T, features]`.

    Only the RNN is imported, even if `path` holds more; `import_model` takes a whole model. Where
    the source records `go_backwards`, `stateful` or an initial state, the op has them too. Weights
    may be float16, bfloat16, float32 or float64, and become `floatX`. Whatever had to be assumed
    is named in a `ConversionWarning`.

    Args:
        path: A file, a live Keras layer or PyTorch module, an ONNX `ModelProto`, a dict of arrays,
            or cuDNN's flat buffer as an array.
        source: Insists on one framework: `"torch"`, `"keras"`, `"tf1"`, `"onnx"`, `"cntk"` or
            `"cudnn"`. By default the content tells the format, and the suffix does not matter.
        return_sequences: Whether the op gives every step or only the last. By default it does as
            the source does, and gives every step if the source does not say, as with ONNX.
        return_states: Whether the op also gives its final states, `[layers*dirs, B, H]`.
        **hints: What the file cannot tell: `prefix` (which RNN), `stacked`, `rnn_mode`,
            `forget_bias`, `recurrent_activation`, `go_backwards`, `units`, `input_dim`,
            `num_layers`, `bidirectional` and `skip_input`. A mode, size or direction that
            contradicts the file is refused.

    Raises:
        IncompatibleWeightsError: cuDNN's equations cannot express the RNN, or a hint is needed.
    """
    given = Hints.parse(hints)
    with _pointing_to_import_model(path), open_rnns(path, source, given) as found:
        stack = given.applied_to(the_only(select(found, given)))
        if stack.merge_mode != "concat":
            raise IncompatibleWeightsError(
                f"it has merge_mode={stack.merge_mode!r}, and cuDNN concatenates the directions. "
                "Fill an N.Bidirectional of that mode with load_rnn_weights"
            )
    _report([stack])
    rnn = CudnnRNN(
        stack.units,
        rnn_mode=stack.mode,
        num_layers=len(stack.layers),
        skip_input=stack.skip_input,
        is_bidirectional=stack.directions == 2,
        return_states=return_states,
        dropout=stack.dropout,
        return_sequences=stack.return_sequences if return_sequences is None else return_sequences,
        go_backwards=stack.go_backwards,
        stateful=stack.stateful,
        h0_init=None if stack.initial_state("h0") is None else 0.0,
        c0_init=None if stack.initial_state("c0") is None else 0.0,
        name=name,
    )
    assign(NativeRNN(rnn, (rnn,)).assignments(stack))
    return rnn


def load_rnn_weights(op: Op, path: object, source: str | None = None, **hints: object) -> Op:
    """Fill every RNN in `op`, however it is nested, with another framework's weights. Returns `op`.

    The file's layers go to the RNNs in order, or by size where the file has no order, as in a
    state dict. A stack may be spread over several ops, and a bidirectional layer may go to an
    `N.Bidirectional` of the same `merge_mode`. The op supplies what the file omits: a plain RNN's
    activation, `go_backwards`, `merge_mode` and a flat buffer's sizes. An unbuilt RNN is built.

    Args:
        path: As for `import_rnn`.
        source: As for `import_rnn`.
        **hints: As for `import_rnn`. `prefix=[...]` sets the order of the file's RNNs. A hint about
            mode, size or direction must be true of at least one RNN.

    Raises:
        IncompatibleWeightsError: A layer does not fit, or one is left over on either side. No value
            has then been assigned.
    """
    targets, given = rnns_in(op), Hints.parse(hints)
    with open_rnns(path, source, _with_sizes_of(targets, given)) as found:
        chosen = select(found, given)
        saved = read_stacks(chosen)
        saved = saved if saved[1:] else [given.applied_to(saved[0])]
        stacks = _distribute(saved, targets, all(rnn.ordered for rnn in chosen))
        # A hint may count the layers of the file's stack, but the op has settled the direction.
        given.check(saved + stacks)
        Hints(go_backwards=given.go_backwards).check(stacks)
    _report(stacks)
    assign([p for rnn, stack in zip(targets, stacks, strict=True) for p in rnn.assignments(stack)])
    return op


@contextmanager
def _pointing_to_import_model(path: object) -> Iterator[None]:
    try:
        yield
    except IncompatibleWeightsError as error:
        is_file = isinstance(path, str | os.PathLike) and as_path(path).is_file()
        with suppress(zipfile.BadZipFile):
            if (sniff(as_path(path)) if is_file else package_of(path)) in _WHOLE_MODELS:
                advice = "For a whole model, use interop.import_model, or `nnops import`."
                error.args = (f"{error}\n{advice}",)
        raise


def _with_sizes_of(targets: list[NativeRNN], hints: Hints) -> Hints:
    """Let the target say what a file may lack: a plain RNN's activation, a flat buffer's sizes."""
    modes = {target.first.rnn_mode for target in targets}
    modes = modes - {"lstm", "gru"} or modes  # gates can be counted in any file
    facts: dict[str, Any] = targets[0].sizes._asdict() | {
        "rnn_mode": None,
        "target_mode": modes.pop() if len(modes) == 1 else None,
        "num_layers": sum(target.first.num_layers for target in targets),
        "skip_input": targets[0].first.skip_input,
    }
    return Hints(**facts | {name: hint for name, hint in vars(hints).items() if hint is not None})


def _distribute(saved: list[RNNStack], targets: list[NativeRNN], ordered: bool) -> list[RNNStack]:
    """The layers for each target. A stack may be spread over several, but none joins two."""

    def mismatch(problem: str) -> HintError:
        wanted = "\n".join(f"  {target}" for target in targets)
        return HintError(f"{problem}. The file has:\n{describe(saved)}\nThe op has:\n{wanted}")

    if len(saved) > len(targets):
        raise mismatch("it holds more RNNs than the op. Choose among them with prefix=")
    remaining, shares = list(saved), []
    for target in targets:
        if not remaining:
            raise mismatch(f"no layer is left for {target}")
        depth = target.first.num_layers
        heads = [_head(stack, depth) for stack in (remaining[:1] if ordered else remaining)]
        fitting = [index for index, head in enumerate(heads) if target.mismatch(head) is None]
        if not fitting:
            raise mismatch(f"a {heads[0]} does not fit {target}: {target.mismatch(heads[0])}")
        if len(fitting) > 1:
            raise mismatch(f"several RNNs fit {target}. List them in order with prefix=[...]")
        (index,) = fitting
        shares.append(_run_as(target, heads[index]))
        stack = remaining.pop(index)
        if rest := stack.layers[depth:]:
            upper = replace(stack, layers=rest, go_backwards=False, skip_input=False)
            remaining.insert(index, upper)
    if remaining:
        raise mismatch("it has more layers than the op")
    return shares


def _head(stack: RNNStack, depth: int) -> RNNStack:
    # Directions are concatenated everywhere but above the top layer.
    merge_mode = stack.merge_mode if depth >= len(stack.layers) else "concat"
    return replace(stack, layers=stack.layers[:depth], merge_mode=merge_mode)


def _run_as(target: NativeRNN, stack: RNNStack) -> RNNStack:
    """`stack`, which fits `target`, with the direction that only the target may know."""
    if not target.first.go_backwards:
        return stack
    assumed = tuple(fact for fact in stack.assumed if fact != RUNS_FORWARDS)
    return replace(stack, go_backwards=True, assumed=assumed)


def _report(stacks: list[RNNStack]) -> None:
    if facts := dict.fromkeys(fact for stack in stacks for fact in stack.assumed):
        warnings.warn(
            f"The source does not record everything, so this was assumed: {'; '.join(facts)}. "
            "Pass hints to confirm or correct it, or compare with an output of the original.",
            ConversionWarning,
            stacklevel=3,
        )

"""Another framework's RNN weights, as a new `CudnnRNN` or in an existing op."""

import warnings
from dataclasses import replace
from typing import Any, TypeVar

from nnops.errors import IncompatibleWeightsError
from nnops.interop.hints import Hints
from nnops.interop.native import NativeRNN, assign, rnns_in
from nnops.interop.selection import Chain, describe_chains, read_chains, select, too_many
from nnops.interop.sources import open_rnns
from nnops.interop.weights import RUNS_FORWARDS, ConversionWarning, Stack
from nnops.ops import CudnnRNN, NNOps

Op = TypeVar("Op", bound=NNOps)


def import_rnn(
    path: Any,
    source: str | None = None,
    *,
    return_sequences: bool | None = None,
    return_states: bool = False,
    name: str | None = None,
    **hints: Any,
) -> CudnnRNN:
    """A built, batch-major `CudnnRNN` that computes what the RNN in `path` does.

    `path` is a file, a live Keras layer, PyTorch module or ONNX model, a dict of arrays or a flat
    array. Its format is told from its content; `source` insists on one. `hints` give what the file
    cannot: `prefix`, `stacked`, `rnn_mode`, `forget_bias`, `recurrent_activation`, `go_backwards`,
    and a flat buffer's `units`, `input_dim`, `num_layers`, `bidirectional` and `skip_input`.

    What cuDNN cannot compute raises `IncompatibleWeightsError`. What had to be assumed is named
    in a `ConversionWarning`.
    """
    given = Hints.parse(hints)
    with open_rnns(path, source, given) as found:
        chosen = select(found, given)
        chains = read_chains(chosen)
        if len(chains) > 1:
            raise too_many(chosen, chains)
        stack = given.applied_to(chains[0].stack)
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


def load_rnn_weights(op: Op, path: Any, source: str | None = None, **hints: Any) -> Op:
    """Fill every RNN in `op`, however it is nested, from `path`, and return `op`.

    The file's layers go to the op's RNNs in order, or by size where the file has no order;
    `prefix=[...]` sets the order. Each side must be used up. If anything does not fit, nothing is
    assigned. `path`, `source` and `hints` are as for `import_rnn`.
    """
    targets, given = rnns_in(op), Hints.parse(hints)
    informed = _informed_by(targets, given)
    with open_rnns(path, source, informed) as found:
        chosen = select(found, given)
        chains = read_chains(chosen)
        if len(chains) == 1:
            chains = [replace(chains[0], stack=given.applied_to(chains[0].stack))]
        stacks = _share_out(chains, targets, all(rnn.ordered for rnn in chosen))
        stacks = list(map(_run_as, targets, stacks))
        # A hint may count the layers of the file's stack, but the op has settled the direction.
        given.check([*(chain.stack for chain in chains), *stacks])
        Hints(go_backwards=given.go_backwards).check(stacks)
    _report(stacks)
    assign([p for rnn, stack in zip(targets, stacks, strict=True) for p in rnn.assignments(stack)])
    return op


def _informed_by(targets: list[NativeRNN], hints: Hints) -> Hints:
    """Let the target say what a file may lack: a plain RNN's activation, a flat buffer's sizes."""
    op = targets[0].first
    modes = {target.first.rnn_mode for target in targets}
    if len(modes := modes - {"lstm", "gru"} or modes) == 1:  # gates can be counted in any file
        hints = replace(hints, target_mode=modes.pop())
    facts: dict[str, Any] = {
        "units": op.num_units,
        "input_dim": targets[0].input_dim,
        "num_layers": sum(target.first.num_layers for target in targets),
        "bidirectional": targets[0].directions == 2,
        "skip_input": op.skip_input,
    }
    return replace(
        hints, **{key: fact for key, fact in facts.items() if getattr(hints, key) is None}
    )


def _share_out(chains: list[Chain], targets: list[NativeRNN], ordered: bool) -> list[Stack]:
    """The layers for each target. A stack may be spread over several, but none joins two."""

    def mismatch(problem: str) -> IncompatibleWeightsError:
        wanted = "\n".join(f"  {target}" for target in targets)
        return IncompatibleWeightsError(
            f"{problem}. The file has:\n{describe_chains(chains)}\nThe op has:\n{wanted}"
        )

    if len(chains) > len(targets):
        raise mismatch("it holds more RNNs than the op. Choose among them with prefix=")
    remaining, shares = [chain.stack for chain in chains], []
    for target in targets:
        if not remaining:
            raise mismatch(f"no layer is left for {target}")
        depth = target.first.num_layers
        heads = [_head(stack, depth) for stack in (remaining[:1] if ordered else remaining)]
        fitting = [index for index, head in enumerate(heads) if target.misfit(head) is None]
        if not fitting:
            raise mismatch(f"a {heads[0]} does not fit {target}: {target.misfit(heads[0])}")
        if len(fitting) > 1:
            raise mismatch(f"several RNNs fit {target}. List them in order with prefix=[...]")
        (index,) = fitting
        shares.append(heads[index])
        if rest := remaining[index].layers[depth:]:
            remaining[index] = replace(
                remaining[index], layers=rest, go_backwards=False, skip_input=False
            )
        else:
            del remaining[index]
    if remaining:
        raise mismatch("it has more layers than the op")
    return shares


def _head(stack: Stack, depth: int) -> Stack:
    # Directions are concatenated everywhere but above the top layer.
    merge_mode = stack.merge_mode if depth >= len(stack.layers) else "concat"
    return replace(stack, layers=stack.layers[:depth], merge_mode=merge_mode)


def _run_as(target: NativeRNN, stack: Stack) -> Stack:
    """`stack`, which fits `target`, with the direction that only the target may know."""
    if not target.first.go_backwards:
        return stack
    assumed = tuple(fact for fact in stack.assumed if fact != RUNS_FORWARDS)
    return replace(stack, go_backwards=True, assumed=assumed)


def _report(stacks: list[Stack]) -> None:
    if facts := dict.fromkeys(fact for stack in stacks for fact in stack.assumed):
        warnings.warn(
            f"The source does not record everything, so this was assumed: {'; '.join(facts)}. "
            "Pass hints to confirm or correct it, or compare with an output of the original.",
            ConversionWarning,
            stacklevel=3,
        )

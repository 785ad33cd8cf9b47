"""Choose among a file's RNNs, and join those that form one cuDNN stack."""

import re
from collections import Counter
from dataclasses import replace

from nnops.errors import IncompatibleWeightsError
from nnops.interop.arrays import natural_order
from nnops.interop.refusals import HintError
from nnops.interop.rnn.hints import Hints
from nnops.interop.rnn.stack import Candidate, RNNStack


def select(found: list[Candidate], hints: Hints) -> list[Candidate]:
    """The RNNs that `prefix` names, linked in a row if `stacked` says so."""
    if isinstance(hints.prefix, str):
        found = _under(hints.prefix, found)
    elif hints.prefix is not None:
        found = [replace(rnn, ordered=True) for name in hints.prefix for rnn in _under(name, found)]
    if hints.stacked is None:
        return found
    if not hints.stacked:
        return [replace(rnn, after=None) for rnn in found]
    if not all(rnn.ordered for rnn in found):
        found = sorted(found, key=lambda rnn: natural_order(rnn.name))
    below = [None, *(rnn.name for rnn in found)]
    return [
        replace(rnn, after=name, guessed=False, ordered=True)
        for rnn, name in zip(found, below, strict=False)
    ]


def read_stacks(found: list[Candidate]) -> list[RNNStack]:
    """Read every RNN, and join each to the one below where cuDNN could run them as one."""
    followers = Counter(rnn.after for rnn in found)
    stacks: list[RNNStack] = []
    for rnn in found:
        try:
            stack = replace(rnn.read(), names=(rnn.name,))
        except IncompatibleWeightsError as error:
            cause = f"{rnn.name!r}: {error}." if rnn.name else f"{error}."
            if not any(isinstance(_attempt(each), RNNStack) for each in found):
                raise type(error)(cause) from error.__cause__
            choices = f"The RNNs that prefix= can choose are:\n{_listing(found)}"
            raise HintError(f"{cause}\n{choices}") from error.__cause__
        at = next((i for i, lower in enumerate(stacks) if lower.names[-1] == rnn.after), None)
        if at is None or followers[rnn.after] > 1 or not can_join(stacks[at], stack):
            stacks.append(stack)
        else:
            guess = "stacked=True: each layer feeds the next, with nothing between"
            stacks[at] = joined(stacks[at], stack.assuming(guess) if rnn.guessed else stack)
    return stacks


def the_only(found: list[Candidate]) -> RNNStack:
    """The one stack that `found` must form."""
    stacks = read_stacks(found)
    if len(stacks) == 1:
        return stacks[0]
    whole = read_stacks(select(found, Hints(stacked=True)))
    may_stack = [s.merge_mode for s in whole] == ["concat"] and not all(r.in_graph for r in found)
    raise HintError(
        f"it holds {len(stacks)} RNNs that do not form one cuDNN stack (equal layers, each "
        f"feeding the next):\n{describe(stacks)}\nChoose one with prefix=, or fill an op "
        "that has them all with load_rnn_weights."
        + (" If they do form a stack, pass stacked=True." if may_stack else "")
    )


def describe(stacks: list[RNNStack]) -> str:
    return "\n".join(f"  {' + '.join(map(repr, stack.names))}: {stack}" for stack in stacks)


def can_join(lower: RNNStack, upper: RNNStack) -> bool:
    kinds = {(each.mode, each.units, each.directions, each.stateful) for each in (lower, upper)}
    passes_on = lower.return_sequences and lower.merge_mode == "concat" and not upper.go_backwards
    return len(kinds) == 1 and passes_on and lower.output_dim == upper.input_dim


def joined(lower: RNNStack, upper: RNNStack) -> RNNStack:
    return replace(
        lower,
        layers=[*lower.layers, *upper.layers],
        names=lower.names + upper.names,
        return_sequences=upper.return_sequences,
        merge_mode=upper.merge_mode,
        records_merge=upper.records_merge,
    ).assuming(*upper.assumed)


def _under(prefix: str, found: list[Candidate]) -> list[Candidate]:
    """Match whole words of a path: the full name, else its start, else any run of it."""
    for matches in (str.__eq__, str.startswith, str.__contains__):
        if chosen := [rnn for rnn in found if matches(_path(rnn.name), _path(prefix))]:
            return chosen
    raise HintError(f"no RNN has the prefix {prefix!r}. It holds:\n{_listing(found)}")


def _path(name: str) -> str:
    return "/" + "".join(f"{word}/" for word in re.split(r"[./]", name) if word)


def _attempt(rnn: Candidate) -> RNNStack | str:
    try:
        return rnn.read()
    except IncompatibleWeightsError as error:
        return f"refused, as {error}"


def _listing(found: list[Candidate]) -> str:
    return "\n".join(f"  {rnn.name!r}: {_attempt(rnn)}" for rnn in found)

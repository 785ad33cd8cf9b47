"""Choose among a file's RNNs, and join those that form one cuDNN stack."""

import re
from collections import Counter
from dataclasses import dataclass, replace

from nnops.errors import IncompatibleWeightsError
from nnops.interop.arrays import natural_order
from nnops.interop.hints import Hints
from nnops.interop.weights import Found, Stack


@dataclass(frozen=True)
class Chain:
    """One or more of the file's RNNs, each feeding the next, as a single stack."""

    names: tuple[str, ...]
    stack: Stack

    @property
    def label(self) -> str:
        return " + ".join(map(repr, self.names))


def select(found: list[Found], hints: Hints) -> list[Found]:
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


def read_chains(found: list[Found]) -> list[Chain]:
    """Read every RNN, and join each to the one below where cuDNN could run them as one."""
    followers = Counter(rnn.after for rnn in found)
    chains: list[Chain] = []
    for rnn in found:
        try:
            stack = rnn.read()
        except IncompatibleWeightsError as error:
            subject = f"{rnn.name!r}: " if rnn.name else ""
            listing = f"\nThe RNNs that prefix= can choose are:\n{_listing(found)}"
            others = listing if any(isinstance(_attempt(each), Stack) for each in found) else ""
            raise IncompatibleWeightsError(f"{subject}{error}.{others}") from error.__cause__
        at = next((i for i, chain in enumerate(chains) if chain.names[-1] == rnn.after), None)
        if at is None or followers[rnn.after] > 1 or not can_join(chains[at].stack, stack):
            chains.append(Chain((rnn.name,), stack))
            continue
        stack = joined(chains[at].stack, stack)
        if rnn.guessed:
            stack = stack.assuming("stacked=True: each layer feeds the next, with nothing between")
        chains[at] = Chain((*chains[at].names, rnn.name), stack)
    return chains


def too_many(found: list[Found], chains: list[Chain]) -> IncompatibleWeightsError:
    may_stack = not all(rnn.in_graph for rnn in found)
    if may_stack:
        whole = read_chains(select(found, Hints(stacked=True)))
        may_stack = len(whole) == 1 and whole[0].stack.merge_mode == "concat"
    return IncompatibleWeightsError(
        f"it holds {len(chains)} RNNs that do not form one cuDNN stack (equal layers, each "
        f"feeding the next):\n{describe_chains(chains)}\nChoose one with prefix=, or fill an op "
        "that has them all with load_rnn_weights."
        + (" If they do form a stack, pass stacked=True." if may_stack else "")
    )


def describe_chains(chains: list[Chain]) -> str:
    return "\n".join(f"  {chain.label}: {chain.stack}" for chain in chains)


def can_join(lower: Stack, upper: Stack) -> bool:
    return (
        lower.return_sequences
        and lower.merge_mode == "concat"
        and not upper.go_backwards
        and lower.output_dim == upper.input_dim
        and all(
            getattr(lower, fact) == getattr(upper, fact)
            for fact in ("mode", "units", "directions", "stateful")
        )
    )


def joined(lower: Stack, upper: Stack) -> Stack:
    return replace(
        lower,
        layers=[*lower.layers, *upper.layers],
        return_sequences=upper.return_sequences,
        merge_mode=upper.merge_mode,
        records_merge=upper.records_merge,
    ).assuming(*upper.assumed)


def _under(prefix: str, found: list[Found]) -> list[Found]:
    """Match whole words of a path: the full name, else its start, else any run of it."""
    wanted = _path(prefix)
    paths = [(_path(rnn.name), rnn) for rnn in found]
    tests = (
        lambda path: path == wanted,
        lambda path: path.startswith(wanted),
        lambda path: wanted in path,
    )
    for matches in tests:
        if chosen := [rnn for path, rnn in paths if matches(path)]:
            return chosen
    raise IncompatibleWeightsError(
        f"no RNN has the prefix {prefix!r}. It holds:\n{_listing(found)}"
    )


def _path(name: str) -> str:
    return "/" + "".join(f"{word}/" for word in re.split(r"[./]", name) if word)


def _attempt(rnn: Found) -> Stack | str:
    try:
        return rnn.read()
    except IncompatibleWeightsError as error:
        return f"refused, as {error}"


def _listing(found: list[Found]) -> str:
    return "\n".join(f"  {rnn.name!r}: {_attempt(rnn)}" for rnn in found)

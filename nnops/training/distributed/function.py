"""A compiled function whose batch is split among the workers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nnops import settings
from nnops.backend.functions import Function
from nnops.errors import ArgumentError, ShapeError
from nnops.graph import Program
from nnops.graph.passes.collectives import Team
from nnops.graph.passes.partition import is_batched, partition
from nnops.training.distributed.channel import Channel, digest


class SplitFunction(Function):
    """Made by `Cluster.function`."""

    def __init__(self, whole: Function, channel: Channel, team: Team) -> None:
        if (engine := whole._engine or settings.current().engine) not in ("auto", "tensorflow"):
            raise ArgumentError(
                f'several workers train on the tensorflow engine, got engine="{engine}"'
            )
        super().__init__(
            whole.inputs, whole._structure, whole.updates, whole.training, "tensorflow"
        )
        self._channel, self._team = channel, team
        self._started: set[bool] = set()  # the modes that have been called

    def _program_to_run(self) -> Program:
        return partition(self.program(), self._team)

    def __call__(self, /, *values: Any, **named: Any) -> Any:
        with self._channel.guarded():
            arrays = self._arrays(values, named)
            self._check_rows(arrays)
            if self._mode() not in self._started:
                self._start()
            self._channel.all_gather(
                "a batch",
                digest(arrays),
                "each must be given the same whole batches in the same order, so seed any "
                "shuffling, and do not shard the data yourself",
            )
            self._channel.split_batches += 1
            return super().__call__(*arrays)

    def _check_rows(self, arrays: Sequence[np.ndarray]) -> None:
        rows = {
            x: len(array) for x, array in zip(self.inputs, arrays, strict=True) if is_batched(x)
        }
        if len(set(rows.values())) > 1:
            raise ShapeError(
                f"inputs whose first axis is None are split among workers, so they need equally "
                f"many rows, got {rows}; give any other input a fixed first axis"
            )

    def _start(self) -> None:
        program = self.program()
        self._channel.all_gather(
            "a function's first call",
            digest(_outline(program)),
            "each must build the same model, loss and optimizer",
        )
        own = [node.attrs["value"] for node in program.nodes if node.primitive == "constant"]
        self._channel.all_gather(
            "a function's constants",
            all(map(_are_alike, own, self._channel.broadcast_arrays(own))),
            "each must build its graph from the same numbers and arrays, so seed any random ones",
        )
        self._channel.broadcast_variables(program.variables)
        self._started.add(self._mode())


def _outline(program: Program) -> Iterator[object]:
    """All that decides what a program computes, apart from its variables' and constants' values."""
    places = {node: place for place, node in enumerate(program.nodes)}
    for node in program.nodes:
        yield node.primitive, node.shape, node.dtype, [places[x] for x in node.inputs]
        if node.primitive != "constant":
            yield [item for item in sorted(node.attrs.items()) if not callable(item[1])]


def _are_alike(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype.kind != "f":
        return np.array_equal(a, b)
    # Unlike CPUs may round a computed table differently.
    peak = np.abs(b[np.isfinite(b)]).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=1e-5 * peak, equal_nan=True)

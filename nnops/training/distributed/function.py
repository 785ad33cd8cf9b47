"""A compiled function whose batch is cut into shards, which the workers share out."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nnops import engines, settings
from nnops.backend.functions import Function
from nnops.errors import ArgumentError, ShapeError
from nnops.graph import Program, Spec
from nnops.graph.passes.partition import is_batched, partition
from nnops.training.distributed.channel import Channel, digest


class _Alone:
    """A team of one, whose sums over the workers are its own terms."""

    rank, size = 0, 1

    def all_sum(self, *parts: Any) -> list[Any]:
        return list(parts)

    def sum_in_order(self, runs: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        return [run[0] for run in runs]

    def may_vary(self, call: Callable[..., Any], specs: Sequence[Spec]) -> bool:
        from nnops.engines.tensorflow.tapes import may_vary

        return may_vary(call, specs)


class SplitFunction(Function):
    """Made by `Cluster.function`.

    `shards` is what was `asked`, or else the number of workers on `exact`. With neither, there is
    also one shard for each worker, but that number is no part of the run.
    """

    def __init__(self, whole: Function, channel: Channel, shards: int | None) -> None:
        self.whole, self.asked, self.shards, self._channel = whole, shards, shards, channel
        engine = whole._engine
        if channel.team is not None:  # A later change of the settings could reach only one worker.
            engine = whole._engine_to_run()
            if engine == "torch":
                raise ArgumentError(
                    'several workers train on the tensorflow or exact engine, got engine="torch"'
                )
            if engine == "exact":
                self.shards = shards or channel.size
            elif shards is None:
                engine = "tensorflow"
        super().__init__(whole.inputs, whole._structure, whole.updates, whole.training, engine)
        self._started: set[bool] = set()  # the modes that have been called

    def _engine_to_run(self) -> str:
        """That of the whole function, since the split one may no longer show its gradients."""
        asked = super()._engine_to_run(), settings.current().device
        engine, device = engines.choose_engine(self.program(), *asked)
        if self._channel.team is None or (engine, device) == ("exact", "cpu"):
            return engine
        if self._engine == "exact":
            raise ArgumentError(
                "the exact engine trains on a GPU only in one process; give several workers "
                'device="cpu", which has the same bits'
            )
        return "tensorflow"

    def _program_to_run(self) -> Program:
        team, in_order = self._channel.team or _Alone(), self._engine_to_run() == "exact"
        return partition(self.program(), team, self.shards, in_order)

    def __call__(self, /, *values: Any, **named: Any) -> Any:
        with self._channel.guarded():
            arrays = self._arrays(values, named)
            self._check_rows(arrays)
            if self._channel.team is not None:
                self._meet(arrays)
            self._channel.split_batches += 1
            return super().__call__(*arrays)

    def _meet(self, arrays: Sequence[np.ndarray]) -> None:
        if self._mode() not in self._started:
            self._start()
        self._channel.all_gather(
            "a batch",
            digest(arrays),
            "each must be given the same whole batches in the same order, so seed any "
            "shuffling, and do not shard the data yourself",
        )

    def _check_rows(self, arrays: Sequence[np.ndarray]) -> None:
        rows = {
            x: len(array) for x, array in zip(self.inputs, arrays, strict=True) if is_batched(x)
        }
        if len(set(rows.values())) > 1:
            raise ShapeError(
                f"inputs whose first axis is None are cut into shards, so they need equally "
                f"many rows, got {rows}; give any other input a fixed first axis"
            )

    def _start(self) -> None:
        program = self.program()
        self._channel.all_gather(
            "a function's first call",
            digest([self.shards, self._engine_to_run(), *_outline(program)]),
            "each must build the same model, loss and optimizer, for the same engine and shards",
        )
        own = [x.attrs["value"] for x in program.all_nodes() if x.primitive == "constant"]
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

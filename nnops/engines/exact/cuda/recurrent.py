"""The rows for one direction of a recurrent layer. recurrent.cuh describes the scheme."""

from typing import Any, NamedTuple

from nnops import kernels
from nnops.engines.exact.cuda.arrays import SUM_BLOCK, Row
from nnops.engines.exact.cuda.launches import THREADS, WARP, Place, Pointer, Recorder, ceil_div
from nnops.engines.exact.cuda.products import Chains, Ends, Product, dense, fold, packed
from nnops.graph import geometry

_LAYER = 12  # arguments that describe one
_REGISTERS, _MOST_REGISTERS = 65536, 255  # of a block, and of a thread
_WORKING_REGISTERS = 56  # that a thread needs beside its weights
_STATIC_SHARED = 17 << 10  # more than any of these kernels declares
_SLICE = 16  # rows that a persistent block multiplies at once
_FIRST_WITH_CLUSTERS = 90


def _mode_name(mode: int) -> str:
    return next(name for name, number in kernels.native.MODES.items() if number == mode)


class _Resident(NamedTuple):
    """How a block holds a whole recurrent matrix."""

    each: int
    in_registers: int
    threads: int
    shared_bytes: int

    @property
    def block(self) -> dict[str, Any]:
        return {"threads": self.threads, "shared_bytes": self.shared_bytes}


def _resident(r: Recorder, depth: int, columns: int, units: int) -> _Resident | None:
    """With a few chains for each thread, fewer threads read the row from shared memory."""
    length = ceil_div(min(depth, SUM_BLOCK), 4) * 4
    for each in (2, 1) if columns > 384 else (1,):
        threads = ceil_div(depth, SUM_BLOCK) * ceil_div(columns, each * WARP) * WARP
        registers = min(_MOST_REGISTERS, _REGISTERS // (ceil_div(threads, 128) * 128) // 8 * 8)
        in_registers = min(length, (registers - _WORKING_REGISTERS) // each // 4 * 4)
        shared_bytes = 4 * (length - in_registers) * each * threads
        fits = shared_bytes + _STATIC_SHARED <= r.device.shared_bytes
        if fits and in_registers > 0 and units <= threads:
            return _Resident(each, in_registers, threads, shared_bytes)
    return None


def _clustered(r: Recorder, batch: int, gates: int, units: int) -> _Resident | None:
    """How a block holds one gate's matrix, if each gate of each row can have a processor."""
    has_room = (
        r.device.architecture >= _FIRST_WITH_CLUSTERS and batch * gates <= r.device.processors
    )
    return (
        _resident(r, units, units, units) if has_room and gates > 1 and units <= SUM_BLOCK else None
    )


class _Teams(NamedTuple):
    """How blocks share a recurrent matrix: each team holds all of it, and serves some rows."""

    number: int
    blocks: int
    height: int
    each: int  # columns for a thread


def _weight_bytes(each: int) -> int:
    return 4 * SUM_BLOCK * WARP * each


def _persistent(r: Recorder, batch: int, chains: int, columns: int) -> _Teams | None:
    fitting = []
    for each in range(1, 5):
        blocks = chains * ceil_div(columns, each * WARP)
        fits = _weight_bytes(each) + _STATIC_SHARED <= r.device.shared_bytes
        if fits and batch and blocks <= r.device.processors:
            height = ceil_div(batch, r.device.processors // blocks * _SLICE) * _SLICE
            fitting.append(_Teams(ceil_div(batch, height), blocks, height, each))
    return min(fitting, key=lambda teams: teams.height * (teams.each + 4), default=None)


class _Layer:
    def __init__(self, r: Recorder, *arguments: Any) -> None:
        mode, batch, steps, self.inputs, self.units, is_reversed, self.y_width = arguments[:7]
        self.lengths, self.x, self.h0, self.y, self.record = arguments[7:]
        self._r, self.batch, self.steps, self.entries = r, batch, steps, batch * steps
        self.mode = _mode_name(mode).upper()
        self.gates = len(geometry.GATES[_mode_name(mode)])
        self.columns = self.gates * self.units

        span = max(1, SUM_BLOCK // max(batch, 1))
        chunks, pieces = max(1, ceil_div(steps, span)), max(1, ceil_div(span * batch, SUM_BLOCK))
        table = r.floats(2 * (batch + steps + 1) + chunks * pieces + 1)
        sizes = batch, steps, chunks, span, pieces
        r.launch("recurrent", "Rank", max(batch, steps + 1), table, self.lengths, *sizes)
        self.sequences = batch, steps, is_reversed, table
        self._running = table + 4 * 2 * batch
        self.live_entries = self._running + 4 * (steps + 1)
        self.chains = Chains(self.entries, chunks * pieces, self.live_entries + 4 * (steps + 1))

    @property
    def clustered(self) -> _Resident | None:
        return _clustered(self._r, self.batch, self.gates, self.units)

    def by_entries(self, source: Place, width: int, stride: int, initial: Pointer = 0) -> Place:
        self.reorder(
            False, to := self._r.floats(self.entries * width), source, initial, width, stride
        )
        return to

    def reorder(self, adds_back: bool, *arguments: Pointer) -> None:
        kernel = f"Reorder<{adds_back:d}>"
        self._r.launch("recurrent", kernel, self.entries * WARP, *arguments, *self.sequences)

    def walk(self, way: str, matrix: Place, stride: int, *arguments: Pointer) -> None:
        """Go through the steps, "Forward" or "Backward", in the quickest form that fits."""
        r, batch, units = self._r, self.batch, self.units
        depth, columns = (units, self.columns) if way == "Forward" else (self.columns, units)
        arguments += self.sequences
        if way == "Forward" and (held := self.clustered):
            kernel = f"ClusterForward<{self.mode}, {units}, {held.in_registers}>"
            block = {**held.block, "written": 4, "cluster": self.gates}
            r.launch("cluster", kernel, batch * self.gates, *arguments, matrix, stride, **block)
            return
        if held := _resident(r, depth, columns, units):
            kernel = f"Resident{way}<{self.mode}, {units}, {held.each}, {held.in_registers}>"
            r.launch("resident", kernel, batch, *arguments, matrix, stride, written=4, **held.block)
            return
        chains, cells = Chains.of(depth), f"{way}Cells<{self.mode}, {units}>"
        ranked, results = r.floats(batch * depth), r.floats(chains.number * batch * columns)
        arguments = results, ranked, *arguments
        if teams := _persistent(r, batch, chains.number, columns):
            arrivals = r.floats(words := teams.number * WARP)
            r.launch("arrays", "Count<int32_t>", words, arrivals, 0, 0, words)
            r.launch(
                *("steps", f"Persistent<{cells}, {teams.each}>", teams.number * teams.blocks),
                *(arrivals, *arguments, matrix, stride, teams.height),
                written=7,
                threads=4 * WARP + SUM_BLOCK,
                shared_bytes=_weight_bytes(teams.each),
                is_cooperative=True,
            )
            return
        b = dense(matrix, stride, stride)
        product = Product(dense(ranked, depth, depth), b, batch, columns, chains)
        steps = range(-1, self.steps)[:: 1 if way == "Forward" else -1]
        for before, step in zip([None, *steps], steps, strict=False):
            if before is not None:
                live_rows = self._running + 4 * max(before, step)
                product._replace(live_rows=live_rows).chains_into(r, results)
            r.launch("steps", f"Step<{cells}>", batch * units, *arguments, step, written=6)

    def weights_gradient(self, gates: Place, factors: Place, width: int, to: Place) -> None:
        a, b = dense(gates, self.columns, self.columns, False), dense(factors, width, width)
        Product(a, b, self.columns, width, self.chains).into(self._r, to)

    def bias_chains(self, gates: Place) -> Place:
        results = self._r.floats(count := self.chains.number * self.columns)
        self._r.launch("product", "ColumnChains", count, results, gates, self.columns, *self.chains)
        return results


def _pack_rnn(r: Recorder, to: Place, mode: int, inputs: int, units: int, *weights: Place) -> None:
    columns = len(geometry.GATES[_mode_name(mode)]) * units
    tiles = ceil_div(inputs + units + 2, WARP) * ceil_div(stride := geometry.padded(columns), WARP)
    r.launch(
        "recurrent", "PackWeights", tiles * THREADS, to, *weights, inputs, units, columns, stride
    )


def _forward(r: Recorder, *arguments: Any) -> None:
    layer, (w, h, c) = _Layer(r, *arguments[:_LAYER]), arguments[_LAYER:]
    inputs, units, columns = layer.inputs, layer.units, layer.columns
    stride = geometry.padded(columns)
    recurrent, w_bias, r_bias = (w + 4 * stride * (inputs + n) for n in (0, units, units + 1))
    a = r.floats(layer.entries * columns)
    skips_padding = bool(layer.lengths) and not layer.clustered
    with r.scratch():
        x = layer.by_entries(layer.x, inputs, inputs) if skips_padding else layer.x
        sizes = (
            layer.entries,
            columns,
            Chains.of(inputs),
            layer.live_entries if skips_padding else 0,
        )
        Product(dense(x, inputs, inputs), packed(w, columns), *sizes).into(r, a, Ends(w_bias))
    arrays = layer.y, layer.record, h, c, layer.h0, a, r_bias
    layer.walk("Forward", recurrent, stride, *arrays, skips_padding, layer.y_width)


def _backward(r: Recorder, *arguments: Any) -> None:
    layer = _Layer(r, *arguments[:_LAYER])
    w, recurrent, _, _, dy, dh, dc, dx, dw, dr, dw_bias, dr_bias = arguments[_LAYER:]
    inputs, units, columns = layer.inputs, layer.units, layer.columns
    da = r.floats(layer.entries * columns)
    dq = r.floats(layer.entries * columns) if layer.mode == "GRU" else da
    with r.scratch():
        layer.walk("Backward", recurrent, units, da, dq, dh, dc, layer.record, dy, layer.y_width)
    if dx:
        with r.scratch():
            a, b = dense(da, columns, columns), dense(w, inputs, inputs)
            product = Product(a, b, layer.entries, inputs, Chains.of(columns), layer.live_entries)
            product.into(r, found := r.floats(product.size))
            layer.reorder(True, dx, found, 0, inputs, inputs)
    biases = {gates: layer.bias_chains(gates) for gates in dict.fromkeys([da, dq])}
    for gates, to in (da, dw_bias), (dq, dr_bias):
        fold(r, to, biases[gates], layer.chains.number, 1, columns)
    with r.scratch():
        layer.weights_gradient(da, layer.by_entries(layer.x, inputs, inputs), inputs, dw)
    layer.weights_gradient(dq, layer.by_entries(layer.y, units, layer.y_width, layer.h0), units, dr)


RECURRENT: dict[str, Row] = {
    "pack_rnn": _pack_rnn,
    "rnn_forward": _forward,
    "rnn_backward": _backward,
}

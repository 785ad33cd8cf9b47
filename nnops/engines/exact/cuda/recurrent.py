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
_STATIC_SHARED = 12 << 10  # more than any resident kernel declares


def _mode_name(mode: int) -> str:
    return next(name for name, number in kernels.native.MODES.items() if number == mode)


class _Resident(NamedTuple):
    """How a block holds a whole recurrent matrix."""

    each: int
    in_registers: int
    threads: int
    shared_bytes: int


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


class _Layer:
    def __init__(self, r: Recorder, *arguments: Any) -> None:
        mode, batch, steps, self.inputs, self.units, is_reversed, self.y_width = arguments[:7]
        lengths, self.x, self.h0, self.y, self.record = arguments[7:]
        self._r, self.batch, self.steps, self.entries = r, batch, steps, batch * steps
        self.mode = _mode_name(mode).upper()
        self.columns = len(geometry.GATES[_mode_name(mode)]) * self.units

        span = max(1, SUM_BLOCK // max(batch, 1))
        chunks, pieces = max(1, ceil_div(steps, span)), max(1, ceil_div(span * batch, SUM_BLOCK))
        table = r.floats(2 * (batch + steps + 1) + chunks * pieces + 1)
        sizes = batch, steps, chunks, span, pieces
        r.launch("recurrent", "Rank", max(batch, steps + 1), table, lengths, *sizes)
        self.sequences = batch, steps, is_reversed, table
        self._running = table + 4 * 2 * batch
        self.live_entries = self._running + 4 * (steps + 1)
        self.chains = Chains(self.entries, chunks * pieces, self.live_entries + 4 * (steps + 1))

    def running(self, step: int) -> Place:
        return self._running + 4 * step

    def by_entries(self, source: Place, width: int, stride: int, initial: Pointer = 0) -> Place:
        self.reorder(
            False, to := self._r.floats(self.entries * width), source, initial, width, stride
        )
        return to

    def reorder(self, adds_back: bool, *arguments: Pointer) -> None:
        kernel = f"Reorder<{adds_back:d}>"
        self._r.launch("recurrent", kernel, self.entries * WARP, *arguments, *self.sequences)

    def run_resident(self, name: str, form: _Resident, *arguments: Pointer) -> None:
        kernel = f"{name}<{self.mode}, {self.units}, {form.each}, {form.in_registers}>"
        options = {"written": 4, "threads": form.threads, "shared_bytes": form.shared_bytes}
        self._r.launch("recurrent", kernel, self.batch, *arguments, **options)

    def run_step(self, name: str, *arguments: Pointer) -> None:
        kernel = f"{name}<{self.mode}>"
        self._r.launch("recurrent", kernel, self.batch * self.units, *arguments, written=5)

    def weights_gradient(self, gates: Place, factors: Place, width: int, to: Place) -> None:
        a, b = dense(gates, self.columns, self.columns, False), dense(factors, width, width)
        Product(a, b, self.columns, width, self.chains).into(self._r, to)

    def bias_chains(self, gates: Place) -> Place:
        results = self._r.floats(count := self.chains.number * self.columns)
        self._r.launch("product", "ColumnChains", count, results, gates, self.columns, *self.chains)
        return results


def _pack_rnn(r: Recorder, to: Place, mode: int, inputs: int, units: int, *weights: Place) -> None:
    columns = len(geometry.GATES[_mode_name(mode)]) * units
    tiles = ceil_div(inputs + units + 2, WARP) * ceil_div(stride := kernels.padded(columns), WARP)
    r.launch(
        "recurrent", "PackWeights", tiles * THREADS, to, *weights, inputs, units, columns, stride
    )


def _forward(r: Recorder, *arguments: Any) -> None:
    layer, (w, h, c) = _Layer(r, *arguments[:_LAYER]), arguments[_LAYER:]
    batch, inputs, units, columns = layer.batch, layer.inputs, layer.units, layer.columns
    stride = kernels.padded(columns)
    recurrent, w_bias, r_bias = (w + 4 * stride * (inputs + n) for n in (0, units, units + 1))
    a = r.floats(layer.entries * columns)
    with r.scratch():
        x = dense(layer.by_entries(layer.x, inputs, inputs), inputs, inputs)
        sizes = layer.entries, columns, Chains.of(inputs), layer.live_entries
        Product(x, packed(w, columns), *sizes).into(r, a, Ends(w_bias))
    forward = layer.y, layer.record, h, c, layer.h0, a, r_bias, layer.y_width, *layer.sequences
    if form := _resident(r, units, columns, units):
        layer.run_resident("ResidentForward", form, *forward, recurrent, stride)
        return
    ranked, chains = r.floats(batch * units), Chains.of(units)
    results = r.floats(chains.number * batch * columns)
    product = Product(
        dense(ranked, units, units), packed(recurrent, columns), batch, columns, chains
    )
    for step in range(-1, layer.steps):
        if step >= 0:
            product._replace(live_rows=layer.running(step)).chains_into(r, results)
        layer.run_step("ForwardStep", ranked, *forward, results, chains.number, units, step)


def _backward(r: Recorder, *arguments: Any) -> None:
    layer = _Layer(r, *arguments[:_LAYER])
    w, recurrent, _, _, dy, dh, dc, dx, dw, dr, dw_bias, dr_bias = arguments[_LAYER:]
    inputs, units, columns = layer.inputs, layer.units, layer.columns
    da = r.floats(layer.entries * columns)
    dq = r.floats(layer.entries * columns) if layer.mode == "GRU" else da
    with r.scratch():
        backward = da, dq, dh, dc, layer.record, dy, layer.y_width, *layer.sequences
        _walk_back(r, layer, recurrent, backward)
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


def _walk_back(r: Recorder, layer: _Layer, recurrent: Place, backward: tuple[Any, ...]) -> None:
    batch, units, columns = layer.batch, layer.units, layer.columns
    if form := _resident(r, columns, units, units):
        layer.run_resident("ResidentBackward", form, *backward, recurrent)
        return
    ranked, chains = r.floats(batch * columns), Chains.of(columns)
    results = r.floats(chains.number * batch * units)
    a, b = dense(ranked, columns, columns), dense(recurrent, units, units)
    for step in reversed(range(-1, layer.steps)):
        layer.run_step("BackwardStep", ranked, *backward, results, chains.number, units, step)
        if step >= 0:
            Product(a, b, batch, units, chains, layer.running(step)).chains_into(r, results)


RECURRENT: dict[str, Row] = {
    "pack_rnn": _pack_rnn,
    "rnn_forward": _forward,
    "rnn_backward": _backward,
}

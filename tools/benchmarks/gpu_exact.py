"""The `exact` engine on a CUDA GPU, against the `torch` engine, cuDNN and cuBLAS, in float32.

A training step takes its batch from NumPy and returns its loss to the host. In inference and in a
product the data stays on the card, and each side waits for one value of the result after each call.
"""

import functools
import gc
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from benchmarks import gpu, harness, models, steps
from benchmarks.harness import Call, Options, Table
from nnops import backend as K
from nnops.graph import Spec, Variable

DEFAULT = False

SMALL_ODD, ODD = (29, 93, 57, 119), (51, 77, 201, 333)
LARGE = [  # enough to keep the card busy, and to outweigh the libraries' fixed workspaces
    models.Net("conv", (256, 64, 64, 3), (64, 128)),
    models.Net("transformer", (32, 256, 512), (4, 512, 8, 2048)),
]
CALLS_PER_RUN = 10


def drain() -> None:
    """Both libraries use the card's primary context, so this waits for either."""
    import torch

    torch.cuda.synchronize()


def time_calls(calls: Mapping[str, Call], options: Options) -> harness.Times:
    def timed(call: Call) -> None:
        for _ in range(CALLS_PER_RUN):
            call()
        drain()

    runs = {name: functools.partial(timed, call) for name, call in calls.items()}
    times = harness.take_turns(runs, options.rounds, warm_ups=1)
    return {name: seconds / CALLS_PER_RUN for name, seconds in times.items()}


def rnn_step(mode: str, units: int, engine: str, *arrays: np.ndarray) -> Call:
    """The arrays are the input, the labels and perhaps the lengths."""
    X = K.placeholder((None, None, arrays[0].shape[2]))
    y, *lengths = (K.placeholder((None,), "int64") for _ in arrays[1:])
    head = K.variable(K.initializers.glorot_uniform((units, gpu.CLASSES)), roles=K.role.Weight)
    bias = K.variable(np.zeros(gpu.CLASSES), roles=K.role.Bias)
    outputs, h, *_ = K.cudnn_rnn(X, units, mode, gpu.LAYERS, lengths=next(iter(lengths), None))
    last = h[-1] if lengths else outputs[:, -1]
    loss = K.losses.sparse_softmax_cross_entropy(y, last @ head + bias)
    step = K.function([X, y, *lengths], loss, K.optimizers.Adam().minimize(loss), engine=engine)
    return lambda: step(*arrays)


def torch_step(module: Any, forward: Callable[[Any], Any], x: np.ndarray, y: np.ndarray) -> Call:
    import torch

    optimizer = torch.optim.Adam(module.cuda().parameters(), fused=True)

    def step() -> float:
        optimizer.zero_grad()
        logits = forward(torch.from_numpy(x).cuda())
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(y).cuda())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def packed_step(mode: str, units: int, x: np.ndarray, y: np.ndarray, lengths: np.ndarray) -> Call:
    import torch
    from torch import nn

    rnn = getattr(nn, mode.upper())(x.shape[2], units, gpu.LAYERS, batch_first=True)
    head = nn.Linear(units, gpu.CLASSES)

    def forward(x: Any) -> Any:
        _, state = rnn(nn.utils.rnn.pack_padded_sequence(x, torch.from_numpy(lengths), True, False))
        return head((state[0] if mode == "lstm" else state)[-1])

    return torch_step(nn.ModuleList([rnn, head]), forward, x, y)


def captured(work: Callable[[], Any]) -> Call:
    """The peer of `on_card`: one CUDA graph, which ends by copying one value to the host."""
    import torch

    last, stream = torch.empty(1, pin_memory=True), torch.cuda.current_stream()
    with torch.no_grad():
        work()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = work()
            last.copy_(y[(-1,) * y.ndim].reshape(1), non_blocking=True)

    def call(keep_alive: Any = work, value: np.ndarray = last.numpy()) -> float:  # noqa: B008
        graph.replay()
        stream.synchronize()
        return value[0]

    return call


def on_card(build: Callable[..., K.Tensor], *arrays: np.ndarray) -> Call:
    """Work on variables, of which one value comes back.

    An unknown size keeps the engine from computing the result once and for all.
    """
    first, *others = arrays
    x = Variable(first.copy(), Spec((None, *first.shape[1:]), first.dtype))
    y = build(x, *map(K.variable, others))
    return K.function([], y[(-1,) * y.ndim], engine="exact")


def rnn_training(options: Options, ragged: bool) -> Table:
    table = Table(f"A step of a 2-layer RNN{' with ragged lengths' * ragged}", [])
    rng = np.random.default_rng(0)
    sizes = [*gpu.SIZES[: 2 if ragged or options.quick else 3], ODD]
    for mode, size in itertools.product(("lstm", "gru"), sizes):
        batch, time, _, units = size
        arrays = [rng.standard_normal(size[:3], np.float32), rng.integers(gpu.CLASSES, size=batch)]
        if ragged:
            arrays.append(rng.integers(time // 4, time + 1, batch))
            peer = {"PyTorch, packed": packed_step(mode, units, *arrays)}
        else:
            peer = {"torch engine": rnn_step(mode, units, "torch", *arrays)}
        calls = {"nnops": rnn_step(mode, units, "exact", *arrays), **peer}
        table.compare(f"{mode.upper()} {size}", time_calls(calls, options))
    return table


def inference(options: Options) -> Table:
    import torch

    table = Table("One layer forwards, with the input and output on the card", [])
    for mode, size in itertools.product(("lstm", "gru"), [*gpu.SIZES[:2], SMALL_ODD, ODD]):
        x = np.random.default_rng(0).standard_normal(size[:3], np.float32)
        layer = getattr(torch.nn, mode.upper())(*size[2:], batch_first=True).cuda()
        theirs = functools.partial(layer, torch.from_numpy(x).cuda())
        calls = {
            "nnops": on_card(lambda x, n=size[3], mode=mode: K.cudnn_rnn(x, n, mode)[0], x),
            "captured cuDNN": captured(lambda theirs=theirs: theirs()[0]),
        }
        table.compare(f"{mode.upper()} {size}", time_calls(calls, options))
    return table


def products(options: Options) -> Table:
    import torch

    table = Table("A product of square matrices on the card", [])
    for size in 1024, 4096, 1001, 3001:
        a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
        theirs = functools.partial(torch.matmul, *(torch.from_numpy(x).cuda() for x in (a, b)))
        calls = {"nnops": on_card(K.matmul, a, b), "cuBLAS": captured(theirs)}
        table.compare(str(size), time_calls(calls, options))
    return table


def eager_step(net: models.Net, options: Options) -> Call:
    from benchmarks import torch_models

    module, x = torch_models.build(net, options.threads), net.input()
    x = np.ascontiguousarray(x.transpose(0, 3, 1, 2)) if x.ndim == 4 else x
    return torch_step(module, module, x, next(net.labels()))


def nets(options: Options) -> Table:
    table = Table("A step with Adam", [], note=steps.NOTE)
    for net in steps.MAIN + steps.ODD + LARGE:
        calls = {"nnops": models.adam_step(net, "exact"), "eager PyTorch": eager_step(net, options)}
        table.compare(net.label, time_calls(calls, options))
    return table


def memory(options: Options) -> Table:
    """Ours is all that the card loses to a step. PyTorch's is the most that its allocator held."""
    import torch

    table = Table("Memory for a training step", ["MiB", "nnops", "PyTorch", "ratio"])

    def in_use() -> int:
        gc.collect()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return total - free

    def add(label: str, theirs: int, make: Callable[..., Call], *case: Any) -> None:
        before = in_use()
        (step := make(*case))()
        ours = in_use() - before
        del step
        table.add(label, f"{ours >> 20:,}", f"{theirs >> 20:,}", harness.factor(ours / theirs))

    for mode, size in itertools.product(("lstm", "gru"), [*gpu.SIZES, ODD]):
        arrays = np.ones(size[:3], np.float32), np.zeros(size[0], np.int64)
        theirs = gpu.peak_memory(gpu.eager_step, mode, size[3], *arrays)
        add(f"{mode.upper()} {size}", theirs, rnn_step, mode, size[3], "exact", *arrays)
    for net in steps.MAIN + steps.ODD + LARGE:
        add(net.label, gpu.peak_memory(eager_step, net, options), models.adam_step, net, "exact")
    return table


def run(options: Options) -> Iterator[Table]:
    import torch

    from nnops.engines.torch.flags import overridden

    if not torch.cuda.is_available():
        raise SystemExit("the gpu_exact suite needs PyTorch with a CUDA device")
    parts = {
        "training": functools.partial(rnn_training, ragged=False),
        "ragged": functools.partial(rnn_training, ragged=True),
        **{part.__name__: part for part in (inference, products, nets, memory)},
    }
    with (
        gpu.precision(tf32=False),
        overridden((torch.backends.cudnn.conv, "fp32_precision", "ieee")),
    ):
        for name, part in parts.items():
            if options.only in name:
                table = part(options)
                table.title += f", on {torch.cuda.get_device_name()}"
                yield table

"""The `exact` and `torch` engines on a CUDA GPU, against PyTorch. `--only` picks tables by name."""

import contextlib
import functools
import gc
import itertools
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch

import nnops
from benchmarks import harness, models, processes, steps
from benchmarks.gpu_peers import Classifier, Recurrent, captured, on_card, torch_net
from benchmarks.harness import Call, Options, Table, ms
from benchmarks.models import Net
from nnops import backend as K
from nnops import nnet as N
from nnops.engines.torch.flags import overridden

MODES = ("lstm", "gru")
# (batch, time, input, units)
SIZES = [(32, 100, 64, 128), (51, 77, 201, 333), (64, 100, 256, 512), (256, 200, 512, 1024)]
NETS = [
    *steps.NETS,
    # These keep the card busy, and outweigh the libraries' fixed workspaces.
    Net("conv", (256, 64, 64, 3), (64, 128)),
    Net("transformer", (32, 256, 512), (4, 512, 8, 2048)),
]
CALLS_PER_RUN = 10
FIRST_OUTPUT = """
import numpy as np
from nnops import nnet as N
N.LSTM(128)(np.ones((32, 100, 64), "float32"))
"""


@contextlib.contextmanager
def on_gpu(tf32: bool = False) -> Iterator[None]:
    """The same precision for every peer. PyTorch may look for cuDNN's fastest algorithms."""
    before, precision = nnops.settings.current(), "tf32" if tf32 else "ieee"
    nnops.configure(device="gpu", engine="exact", tf32=tf32)
    cudnn = torch.backends.cudnn
    products = (torch.backends.cuda.matmul, cudnn.rnn, cudnn.conv)
    switches = [(product, "fp32_precision", precision) for product in products]
    try:
        with overridden((cudnn, "benchmark", True), *switches):
            yield
    finally:
        nnops.configure(device=before.device, engine=before.engine, tf32=before.tf32)


def time_calls(calls: Mapping[str, Call], options: Options) -> harness.Times:
    """A call may return before the card has finished, so each run of calls ends by waiting."""

    def timed(call: Call) -> None:
        for _ in range(CALLS_PER_RUN):
            call()
        torch.cuda.synchronize()  # which waits for nnops too, as they share the card's context

    runs = {name: functools.partial(timed, call) for name, call in calls.items()}
    times = harness.take_turns(runs, options.rounds, warm_ups=1)
    return {name: seconds / CALLS_PER_RUN for name, seconds in times.items()}


def rnn_training(options: Options) -> Table:
    table = Table("How fast does an RNN train on a GPU?", "Step, ms")
    for case in itertools.starmap(Recurrent, itertools.product(MODES, SIZES)):
        calls = {
            "`exact`": case.nnops_step("exact"),
            "`torch`": case.nnops_step("torch"),
            "eager PyTorch": case.padded().eager_step(),
            "captured PyTorch": case.padded().captured_step(),
        }
        table.compare(case.label, time_calls(calls, options))
    return table


def ragged(options: Options) -> Table:
    table = Table("How fast does it train on rows of different lengths?", "Step, ms")
    for mode, size in itertools.product(MODES, SIZES[:3]):
        case = Recurrent(mode, size, is_ragged=True)
        calls = {
            "`exact`": case.nnops_step("exact"),
            "`torch`": case.nnops_step("torch"),
            "packed PyTorch": case.packed().eager_step(),
            "captured PyTorch": case.padded().captured_step(),
        }
        table.compare(case.label, time_calls(calls, options))
    return table


def tf32(options: Options) -> Table:
    table = Table("How fast does it train with TF32?", "Step, ms")
    with on_gpu(tf32=True):
        for case in itertools.starmap(Recurrent, itertools.product(MODES, SIZES)):
            calls = {
                "`torch`": case.nnops_step("torch"),
                "captured PyTorch": case.padded().captured_step(),
            }
            table.compare(case.label, time_calls(calls, options))
    return table


def nets(options: Options) -> Table:
    table = Table("How fast do other models train on a GPU?", "Step, ms")
    for net in NETS:
        calls = {
            "`exact`": models.adam_step(net, "exact"),
            "`torch`": models.adam_step(net, "torch"),
            "eager PyTorch": torch_net(net, options.threads).eager_step(),
            "captured PyTorch": torch_net(net, options.threads).captured_step(),
        }
        if not options.quick:
            calls["compiled PyTorch"] = torch_net(net, options.threads, True).captured_step()
        table.compare(net.label, time_calls(calls, options))
    return table


def inference(options: Options) -> Table:
    table = Table("How fast does an RNN predict on a GPU?", "Call, ms")
    for mode, size in itertools.product(MODES, [(29, 93, 57, 119), *SIZES[:3]]):
        x = np.random.default_rng(0).standard_normal(size[:3], np.float32)
        layer = getattr(torch.nn, mode.upper())(*size[2:], batch_first=True).cuda()
        theirs = functools.partial(layer, torch.from_numpy(x).cuda())
        calls = {
            "`exact`": on_card(lambda x, n=size[3], mode=mode: K.cudnn_rnn(x, n, mode)[0], x),
            "captured cuDNN": captured(lambda theirs=theirs: theirs()[0]),
        }
        table.compare(f"{mode.upper()} {size}", time_calls(calls, options))
    return table


def products(options: Options) -> Table:
    table = Table("How fast is a matrix product on a GPU?", "Product, ms")
    for size in 1001, 1024, 3001, 4096:
        a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
        theirs = functools.partial(torch.matmul, *(torch.from_numpy(x).cuda() for x in (a, b)))
        calls = {"`exact`": on_card(K.matmul, a, b), "captured cuBLAS": captured(theirs)}
        table.compare(f"{size} by {size}", time_calls(calls, options))
    return table


def _new_shapes(call: Callable[[np.ndarray], object], lengths: range) -> tuple[float, ...]:
    """The median seconds of the first call with a length, and of the second."""
    inputs = [np.ones((32, length, 16), np.float32) for length in lengths]
    pairs = [(harness.seconds(call, x), harness.seconds(call, x)) for x in inputs]
    return tuple(map(statistics.median, zip(*pairs, strict=True)))


def _step_of(rnn: N.NNOps) -> K.Function:
    x = K.placeholder((None, None, 16))
    loss = K.mean(K.square(rnn(x)))
    return K.function(x, loss, K.optimizers.Adam().minimize(loss), training=True)


def _costs_of_shapes(device: str) -> dict[str, tuple[float, ...]]:
    nnops.configure(device=device)
    rnns = {
        "A step of a fused LSTM": N.LSTM(128, num_layers=2),
        "A step of a cell": N.RNN(N.LSTMCell(64, layer_norm=True)),
    }
    costs = {label: _new_shapes(_step_of(rnn), range(97, 104)) for label, rnn in rnns.items()}
    block, token = N.TransformerBlock(4, 256, causal=True), np.ones((1, 1, 64), np.float32)
    block(token)
    stream = N.Stream(block)
    each = statistics.median(harness.seconds(stream, token) for _ in range(41))
    return costs | {"One token of a stream with attention": (each,)}


def shapes(options: Options) -> Table:
    table = Table("What does a new shape cost on a GPU?", "Work, ms")
    on_host = _costs_of_shapes("cpu")
    for label, costs in _costs_of_shapes("gpu").items():
        cells = dict(zip(["A new shape", "The same shape again"], map(ms, costs), strict=False))
        table.add(label, cells | {"A new shape on the CPU": ms(on_host[label][0])})
    return table


def start(options: Options) -> Table:
    table = Table("How soon does a new process give a result on a GPU?", "Kernels")
    environment = processes.environment(processes.CHECKOUT, options.threads)
    with tempfile.TemporaryDirectory() as cache:
        environment |= {"NNOPS": "gpu,engine=exact", "XDG_CACHE_HOME": cache}
        environment["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own
        command = [sys.executable, "-W", "error", "-c", FIRST_OUTPUT]
        run_once = functools.partial(subprocess.run, command, env=environment, check=True)
        for label in "Not yet compiled", "In the cache":
            table.add(label, {"An LSTM's first output, s": f"{harness.seconds(run_once):.1f}"})
    return table


def _in_use() -> int:
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return total - free


def _mebibytes(make: Callable[[], Call], uses_pytorch: bool) -> str:
    """The most that PyTorch's allocator held, or else all that the card lost, over five steps."""
    in_use, reserved = _in_use(), torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    step = make()
    for _ in range(5):
        step()
    rise = torch.cuda.max_memory_reserved() - reserved if uses_pytorch else _in_use() - in_use
    return f"{rise >> 20:,}"


def memory(options: Options) -> Table:
    table = Table("How much of a GPU's memory does training take?", "Peak, MiB")

    def add(label: str, ours: Callable[[str], Call], theirs: Callable[[], Classifier]) -> None:
        makers = {
            "`exact`": lambda: ours("exact"),
            "`torch`": lambda: ours("torch"),
            "eager PyTorch": lambda: theirs().eager_step(),
        }
        table.add(
            label, {name: _mebibytes(make, name != "`exact`") for name, make in makers.items()}
        )

    with overridden((torch.backends.cudnn, "benchmark", False)):  # whose trials take memory
        for case in itertools.starmap(Recurrent, itertools.product(MODES, SIZES)):
            add(case.label, case.nnops_step, case.padded)
        for net in NETS:
            theirs = functools.partial(torch_net, net, options.threads)
            add(net.label, functools.partial(models.adam_step, net), theirs)
    return table


def run(options: Options) -> Iterator[Table]:
    if not torch.cuda.is_available():
        raise SystemExit("the gpu suite needs PyTorch with a CUDA device")
    major, minor = divmod(torch.backends.cudnn.version(), 10_000)
    versions = f"CUDA {torch.version.cuda} and cuDNN {major}.{minor // 100}"
    print(f"The card is {torch.cuda.get_device_name()}, with {versions}.")
    # Memory comes late, so that loading the kernels does not count in it.
    for part in rnn_training, ragged, tf32, nets, inference, products, shapes, start, memory:
        if options.only in part.__name__:
            with on_gpu():
                yield part(options)

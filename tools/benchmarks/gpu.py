"""A training step on a CUDA GPU, against PyTorch in eager mode and captured by hand.

Every peer takes each batch from NumPy and returns each loss to the host. TensorFlow is not needed.
"""

import contextlib
import functools
import gc
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import nnops
from benchmarks import harness
from nnops import backend as K

LAYERS, CLASSES, STEPS_PER_RUN = 2, 10, 10
# (batch, time, input, units)
SIZES = [(32, 100, 64, 128), (64, 100, 256, 512), (256, 200, 512, 1024)]

Step = Callable[[], float]


def nnops_step(mode: str, units: int, x: np.ndarray, labels: np.ndarray) -> Step:
    X, y = K.placeholder((None, None, x.shape[2])), K.placeholder((None,), "int64")
    head = K.variable(K.initializers.glorot_uniform((units, CLASSES)), roles=K.role.Weight)
    bias = K.variable(np.zeros(CLASSES), roles=K.role.Bias)
    logits = K.cudnn_rnn(X, units, mode, LAYERS)[0][:, -1] @ head + bias
    loss = K.losses.sparse_softmax_cross_entropy(y, logits)
    train = K.function([X, y], loss, K.optimizers.Adam().minimize(loss), engine="torch")
    train(x, labels), train(x, labels)
    if train.implementation["step"] != "captured":
        raise SystemExit(f"the step was not captured: {train.implementation}")
    return lambda: float(train(x, labels))


def torch_update(mode: str, units: int, width: int, capturable: bool) -> Callable[..., Any]:
    import torch

    rnn = getattr(torch.nn, mode.upper())(width, units, LAYERS, batch_first=True).cuda()
    head = torch.nn.Linear(units, CLASSES).cuda()
    parameters = [*rnn.parameters(), *head.parameters()]
    optimizer = torch.optim.Adam(parameters, fused=True, capturable=capturable)

    def update(x: Any, labels: Any) -> Any:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(head(rnn(x)[0][:, -1]), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return update


def eager_step(mode: str, units: int, x: np.ndarray, labels: np.ndarray) -> Step:
    import torch

    update = torch_update(mode, units, x.shape[2], capturable=False)
    return lambda: update(torch.from_numpy(x).cuda(), torch.from_numpy(labels).cuda()).item()


def hand_captured_step(mode: str, units: int, x: np.ndarray, labels: np.ndarray) -> Step:
    import torch

    update = torch_update(mode, units, x.shape[2], capturable=True)
    held = [torch.from_numpy(array).cuda() for array in (x, labels)]
    for _ in range(3):
        update(*held)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = update(*held)

    def step(keep_alive: Any = update) -> float:
        for tensor, array in zip(held, (x, labels), strict=True):
            tensor.copy_(torch.from_numpy(array))
        graph.replay()
        return loss.item()

    return step


PEERS = {"nnops": nnops_step, "PyTorch": eager_step, "by hand": hand_captured_step}


@contextlib.contextmanager
def precision(tf32: bool) -> Iterator[None]:
    """The same arithmetic for every peer, on the GPU."""
    import torch

    from nnops.engines.torch.flags import overridden

    before, name = nnops.settings.current(), "tf32" if tf32 else "ieee"
    nnops.configure(device="gpu", tf32=tf32)
    products = (torch.backends.cuda.matmul, torch.backends.cudnn.rnn)
    try:
        with overridden(*((product, "fp32_precision", name) for product in products)):
            yield
    finally:
        nnops.configure(device=before.device, tf32=before.tf32)


def peak_memory(make: Callable[..., Step], *case: Any) -> int:
    """The most bytes that PyTorch's allocator held, from building the model to its fifth step."""
    import torch

    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    step = make(*case)
    for _ in range(5):
        step()
    return torch.cuda.max_memory_reserved() - before


def time_steps(steps: Mapping[str, Step], rounds: int) -> harness.Times:
    """Seconds per step. A step may return early, so each timed run ends by draining the GPU."""
    import torch

    def timed(step: Step, wait: bool) -> None:
        for _ in range(STEPS_PER_RUN):
            step()
            if wait:
                torch.cuda.synchronize()
        torch.cuda.synchronize()

    runs = {name: functools.partial(timed, step, False) for name, step in steps.items()}
    runs["nnops, no overlap"] = functools.partial(timed, steps["nnops"], True)
    times = harness.take_turns(runs, rounds, warm_ups=1)
    return {name: seconds / STEPS_PER_RUN for name, seconds in times.items()}


def run(options: harness.Options) -> Iterator[harness.Table]:
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("the gpu suite needs PyTorch with a CUDA device")
    rng = np.random.default_rng(0)
    for tf32 in (False, True):
        table = harness.Table(
            f"A training step on {torch.cuda.get_device_name()}, {'TF32' if tf32 else 'float32'}",
            [
                "(batch, time, input, units)",
                *(f"{name}, ms" for name in (*PEERS, "nnops, no overlap")),
                "Speed-up",
                "Speed-up by hand",
                "Peak MiB, nnops / PyTorch",
            ],
            note=f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}.",
        )
        for mode, sizes in itertools.product(("lstm", "gru"), SIZES):
            x = rng.standard_normal(sizes[:3], np.float32)
            case = (mode, sizes[3], x, rng.integers(CLASSES, size=len(x)))
            with precision(tf32):
                ours, theirs = (peak_memory(make, *case) for make in (nnops_step, eager_step))
                times = time_steps({n: f(*case) for n, f in PEERS.items()}, options.rounds)
            table.add(
                f"{mode.upper()} {sizes}",
                *map(harness.ms, times.values()),
                harness.factor(times["PyTorch"] / times["nnops"]),
                harness.factor(times["PyTorch"] / times["by hand"]),
                f"{ours >> 20:,} / {theirs >> 20:,} ({harness.factor(ours / theirs)})",
            )
        yield table

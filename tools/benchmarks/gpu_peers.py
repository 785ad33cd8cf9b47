"""Work on a CUDA GPU, in nnops and in PyTorch.

A training step takes its batch from NumPy and returns its loss to the host. In inference and in a
product the data stays on the card, and each side waits for one value of the result.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import torch_models
from benchmarks.harness import Call
from benchmarks.models import CLASSES, Net
from nnops import backend as K
from nnops.graph import Spec, Variable

LAYERS = 2


class Classifier(NamedTuple):
    """A PyTorch model and a batch for it. `logits` takes the `inputs` as tensors on the card."""

    module: nn.Module
    logits: Callable[..., Tensor]
    labels: np.ndarray
    inputs: list[np.ndarray]

    def _update(self, capturable: bool) -> Callable[..., Tensor]:
        parameters = self.module.cuda().parameters()
        optimizer = torch.optim.Adam(parameters, fused=True, capturable=capturable)

        def update(labels: Tensor, *inputs: Tensor) -> Tensor:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(self.logits(*inputs), labels)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return update

    def _batch(self) -> list[Tensor]:
        return [torch.from_numpy(array) for array in (self.labels, *self.inputs)]

    def eager_step(self) -> Call:
        update, batch = self._update(capturable=False), self._batch()
        return lambda: update(*(tensor.cuda() for tensor in batch)).item()

    def captured_step(self) -> Call:
        """The whole step, optimizer included, as one CUDA graph."""
        update, batch = self._update(capturable=True), self._batch()
        held = [tensor.cuda() for tensor in batch]
        for _ in range(3):
            update(*held)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            loss = update(*held)

        def step(keep_alive: object = update) -> float:
            for on_card, tensor in zip(held, batch, strict=True):
                on_card.copy_(tensor)
            graph.replay()
            return loss.item()

        return step


def torch_net(net: Net, threads: int, compiles: bool = False) -> Classifier:
    module = torch_models.build(net, threads)

    def logits(x: Tensor) -> Tensor:
        return module(x.permute(0, 3, 1, 2).contiguous() if x.ndim == 4 else x)

    run = torch_models.compiled(logits) if compiles else logits
    return Classifier(module, run, next(net.labels()), [net.input()])


class Recurrent:
    """Two recurrent layers and a dense one. `size` is (batch, time, input, units)."""

    def __init__(self, mode: str, size: tuple[int, int, int, int], is_ragged: bool = False) -> None:
        (batch, time, self.width, self.units), rng = size, np.random.default_rng(0)
        self.mode, self.label = mode, f"{mode.upper()} {size}"
        self.x = rng.standard_normal(size[:3], np.float32)
        self.labels = rng.integers(CLASSES, size=batch)
        self.lengths = [rng.integers(time // 4, time + 1, batch)] if is_ragged else []

    def nnops_step(self, engine: str) -> Call:
        x, y = K.placeholder((None, None, self.width)), K.placeholder((None,), "int64")
        lengths = [K.placeholder((None,), "int64") for _ in self.lengths]
        head = K.variable(K.initializers.glorot_uniform((self.units, CLASSES)), roles=K.role.Weight)
        bias = K.variable(np.zeros(CLASSES), roles=K.role.Bias)
        ys, h, *_ = K.cudnn_rnn(x, self.units, self.mode, LAYERS, lengths=next(iter(lengths), None))
        last = h[-1] if lengths else ys[:, -1]
        loss = K.losses.sparse_softmax_cross_entropy(y, last @ head + bias)
        step = K.function([x, y, *lengths], loss, K.optimizers.Adam().minimize(loss), engine=engine)

        def call() -> float:
            return step(self.x, self.labels, *self.lengths)

        call(), call()
        if engine == "torch" and not lengths and step.implementation["step"] != "captured":
            raise SystemExit(f"the step was not captured: {step.implementation}")
        return call

    def _modules(self) -> nn.ModuleList:
        rnn = getattr(nn, self.mode.upper())(self.width, self.units, LAYERS, batch_first=True)
        return nn.ModuleList([rnn, nn.Linear(self.units, CLASSES)])

    def padded(self) -> Classifier:
        """It runs over the padding too, and reads each row's output at its last real step."""
        rnn, head = modules = self._modules()

        def logits(x: Tensor, lengths: Tensor | None = None) -> Tensor:
            y = rnn(x)[0]
            if lengths is None:
                return head(y[:, -1])
            return head(y.gather(1, (lengths - 1).view(-1, 1, 1).expand(-1, 1, self.units))[:, 0])

        return Classifier(modules, logits, self.labels, [self.x, *self.lengths])

    def packed(self) -> Classifier:
        rnn, head = modules = self._modules()
        lengths = torch.from_numpy(*self.lengths)

        def logits(x: Tensor) -> Tensor:
            _, state = rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))
            return head((state[0] if self.mode == "lstm" else state)[-1])

        return Classifier(modules, logits, self.labels, [self.x])


def captured(work: Callable[[], Tensor]) -> Call:
    """The peer of `on_card`: one CUDA graph, which ends by copying one value to the host."""
    last, stream = torch.empty(1, pin_memory=True), torch.cuda.current_stream()
    value = last.numpy()
    with torch.no_grad():
        work()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = work()
            last.copy_(y[(-1,) * y.ndim].reshape(1), non_blocking=True)

    def call(keep_alive: object = work) -> float:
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

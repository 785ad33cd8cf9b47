"""The models of `models.py` in PyTorch with the same weights, and exported to ONNX Runtime."""

import functools
import io
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import harness
from benchmarks.harness import Call
from benchmarks.models import CLASSES, Net
from nnops import backend as K
from nnops import nnet as N

EPSILON = 1e-3  # nnops's default in normalizations


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.first_norm = nn.LayerNorm(width, EPSILON)
        self.expand, self.contract = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.second_norm = nn.LayerNorm(width, EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        batch, steps, width = x.shape
        parts = self.project(x).chunk(3, dim=-1)
        q, k, v = (part.view(batch, steps, self.heads, -1).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
        x = self.first_norm(x + self.merge(attended.reshape(batch, steps, width)))
        return self.second_norm(x + self.contract(F.gelu(self.expand(x))))


class Lambda(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = function


class Stream(nn.Module):
    def __init__(self, shape: tuple[int, ...], units: int) -> None:
        super().__init__()
        self.gru, self.dense = nn.GRU(shape[-1], units), nn.Linear(units, CLASSES)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        y, state = self.gru(x, state)
        return self.dense(y), state


def mlp(shape: tuple[int, ...], hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(shape[-1], hidden), nn.ReLU(), nn.Linear(hidden, CLASSES))


def conv(shape: tuple[int, ...], *filters: int) -> nn.Module:
    (_, height, width, channels), layers = shape, []
    for count in filters:
        layers += [nn.Conv2d(channels, count, 3), nn.BatchNorm2d(count, EPSILON, momentum=0.01)]
        layers += [nn.ReLU(inplace=True), nn.MaxPool2d(2)]
        height, width, channels = (height - 2) // 2, (width - 2) // 2, count
    flatten = Lambda(lambda x: x.permute(0, 2, 3, 1).flatten(1))
    return nn.Sequential(*layers, flatten, nn.Linear(height * width * channels, CLASSES))


def encoder(shape: tuple[int, ...], layers: int, *sizes: int) -> nn.Module:
    return nn.Sequential(*[Block(*sizes) for _ in range(layers)])


def transformer(shape: tuple[int, ...], *sizes: int) -> nn.Module:
    mean = Lambda(lambda x: x.mean(1))
    return nn.Sequential(encoder(shape, *sizes), mean, nn.Linear(shape[-1], CLASSES))


def lstm(shape: tuple[int, ...], units: int) -> nn.Module:
    last = Lambda(lambda result: result[1][0][0])
    layer = nn.LSTM(shape[-1], units, batch_first=True)
    return nn.Sequential(layer, last, nn.Linear(units, CLASSES))


BUILDERS = {f.__name__.lower(): f for f in (mlp, conv, encoder, transformer, lstm, Stream)}


def _weights(op: N.NNOps) -> list[np.ndarray]:
    """The op's parameters, in PyTorch's order and layout."""
    if op.children:
        return [array for child in op.children for array in _weights(child)]
    if isinstance(op, N.CudnnRNN):
        gates = len(op.weights) // 2
        halves = [v[start:][:gates] for v in (op.weights, op.biases) for start in (0, gates)]
        return [np.concatenate(K.get_value(half)) for half in halves]
    arrays = map(K.get_value, op.parameters)
    return [array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T for array in arrays]


@functools.cache
def weights(net: Net) -> list[np.ndarray]:
    return _weights(net.build())


def build(net: Net, threads: int) -> nn.Module:
    torch.set_num_threads(threads)
    module = BUILDERS[net.kind](net.shape, *net.sizes)
    with torch.no_grad():
        for parameter, array in zip(module.parameters(), weights(net), strict=True):
            parameter.copy_(torch.from_numpy(array))
    return module


def _for_the_cpu(net: Net, threads: int) -> tuple[nn.Module, Tensor]:
    """The module and its input. Images are channels-last in memory, which is the faster layout."""
    module, x = build(net, threads), torch.from_numpy(net.input())
    if x.ndim == 4:
        return module.to(memory_format=torch.channels_last), x.permute(0, 3, 1, 2)
    return module, x


def compiled(function: Callable[..., Tensor], **options: bool) -> Callable[..., Tensor]:
    torch.compiler.reset()  # or it would run eagerly once it had seen too many models
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def inference(net: Net, threads: int, compiles: bool = False) -> Call:
    module, x = _for_the_cpu(net, threads)
    run = compiled(module.eval(), freezing=True) if compiles else module.eval()
    return torch.no_grad()(lambda: run(x).numpy())


def adam_step(net: Net, threads: int, compiles: bool = False) -> Call:
    (module, x), labels = _for_the_cpu(net, threads), net.labels()

    def loss_of(x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(module(x), y)

    forward = compiled(loss_of) if compiles else loss_of
    optimizer = torch.optim.Adam(module.parameters(), fused=True)

    def step() -> float:
        optimizer.zero_grad()
        loss = forward(x, torch.from_numpy(next(labels)))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def _exported(module: nn.Module, **inputs: np.ndarray) -> bytes:
    file, example = io.BytesIO(), tuple(map(torch.from_numpy, inputs.values()))
    with warnings.catch_warnings(action="ignore"):  # that the sizes become constants
        torch.onnx.export(
            module.eval(), example, file, input_names=list(inputs), opset_version=17, dynamo=False
        )
    return file.getvalue()


def onnx_inference(net: Net, threads: int) -> Call:
    x = net.input()
    x = np.ascontiguousarray(x.transpose(0, 3, 1, 2)) if x.ndim == 4 else x
    session = harness.onnx_session(_exported(build(net, threads), x=x), threads)
    return lambda: session.run(None, {"x": x})[0]


def onnx_stream(net: Net, threads: int) -> Call:
    """Each call feeds one frame and the state that the last call gave."""
    feed = {"x": net.input(), "state": np.zeros((1, 1, *net.sizes), np.float32)}
    session = harness.onnx_session(_exported(build(net, threads), **feed), threads)

    def call() -> np.ndarray:
        y, feed["state"] = session.run(None, feed)
        return y

    return call

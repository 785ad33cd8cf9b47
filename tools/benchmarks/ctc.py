"""The CTC loss and its gradient for the logits, against PyTorch."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks import harness
from benchmarks.harness import Options, Peers, Table
from nnops import backend as K


class Problem(NamedTuple):
    batch: int
    steps: int
    classes: int
    symbols: int

    @property
    def label(self) -> str:
        return f"CTC {tuple(self)}"


PROBLEMS = [
    Problem(32, 100, 29, 20),
    Problem(32, 100, 128, 30),
    Problem(16, 500, 29, 150),
    Problem(8, 200, 5000, 40),
    Problem(1, 100, 29, 20),
]


def _peers(problem: Problem) -> Peers:
    import torch

    rng, (batch, steps, classes, symbols) = np.random.default_rng(0), problem
    arrays = [
        rng.integers(1, classes, (batch, symbols)),
        rng.standard_normal((batch, steps, classes), np.float32),
        np.linspace(symbols, symbols * 3 // 4, batch).astype(int),
        np.linspace(steps, steps * 3 // 4, batch).astype(int),
    ]
    shapes = (None, None), (None, None, classes), (None,), (None,)
    inputs = [K.placeholder(shape, a.dtype) for shape, a in zip(shapes, arrays, strict=True)]
    loss = K.losses.ctc(*inputs)
    step = K.function(inputs, [loss, K.gradients(loss, inputs[1])], engine="exact")
    labels, logits, label_lengths, logit_lengths = map(torch.tensor, arrays)
    logits.requires_grad_()

    def theirs() -> np.ndarray:
        logs = logits.log_softmax(2).transpose(0, 1)
        losses = torch.nn.functional.ctc_loss(logs, labels, logit_lengths, label_lengths, 0, "none")
        return torch.autograd.grad(losses.mean(), logits)[0].numpy()

    return {"`exact`": lambda: step(*arrays)[1], "PyTorch": theirs}


def run(options: Options) -> Iterator[Table]:
    import torch

    torch.set_num_threads(options.threads)
    table = Table("How fast is the CTC loss?", "Loss and gradient, ms")
    for problem in options.chosen(PROBLEMS[:1] if options.quick else PROBLEMS):
        peers = _peers(problem)
        harness.check_agreement(peers, atol=2e-4)
        table.compare(problem.label, harness.take_turns(peers, options.rounds))
    yield table

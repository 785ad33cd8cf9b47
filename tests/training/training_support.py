"""A job that has every kind of state, and small loops whose outputs are scripted."""

import hashlib
import json
import os
import signal
import sys

import numpy as np

import nnops
from nnops import backend as K
from nnops import nnet as N
from nnops import training
from nnops.archive import records


def blobs(n, seed=0):
    random = np.random.RandomState(seed)
    x = random.randn(n, 4).astype(np.float32)
    return x, (x[:, 0] > 0).astype(np.int64) + (x[:, 1] + 0.5 * random.randn(n) > 0)


def write_as_release_1(file, obj, extras, record, allow_pickle, write=records.write):
    added = {"number", "earlier", "outline", "rates", "paused", "mode"}
    write(file, obj, extras, {key: record[key] for key in record.keys() - added}, allow_pickle)


class Job:
    """Batch norm, dropout, Adam, a decaying rate, shuffling, early stopping and a short batch."""

    def __init__(self, path=None, epochs=4, callbacks=(), data=None, **checkpoint):
        nnops.configure(seed=3)
        self.model = N.Sequence(
            [N.Dense(8), N.BatchNorm(activation="relu"), N.Dropout(0.2), N.Dense(3)]
        )
        X, y = K.placeholder((None, 4)), K.placeholder((None,), "int64")
        logits = self.model(X)
        loss = K.identity(K.losses.sparse_softmax_cross_entropy(y, logits), "loss")
        self.optimizer = K.optimizers.Adam(0.4)
        step = K.function([X, y], loss, self.optimizer.minimize(loss), training=True)
        score = K.function([X, y], [loss, K.metrics.confusion_matrix(y, logits, 3)], training=False)
        self.loop = training.MainLoop(16, shuffle_level=2, verbose=0)
        self.loop.set_train_task(step, blobs(70) if data is None else data, epochs)
        self.loop.set_valid_task(score, blobs(40, 1), training.Timer(percentage=0.6))
        self.loop.set_checkpoint(path, self.model, **checkpoint)
        stopper = training.EarlyStopGeneralizationLoss("valid", loss, threshold=1, patience=4)
        self.loop.set_callbacks([stopper, training.LRdecay(decay=0.9), *callbacks])

    @property
    def values(self):
        return K.get_value([*self.model.variables, *self.optimizer.variables])

    def outcome(self):
        """All that a resumed run must share with an unbroken one."""
        return {
            "bits": hashlib.sha256(b"".join(v.tobytes() for v in self.values)).hexdigest(),
            "steps": self.loop.step,
            "best": self.loop.best_step,
            "reason": self.loop.stop_reason,
            "history": json.dumps(self.loop.history, default=np.ndarray.tolist),
        }


class AtBatch(training.Callback):
    """Call `action(task)` at the end of the n-th batch, of whichever task."""

    def __init__(self, n, action):
        self.left, self.action = n, action

    def batch_end(self, task):
        self.left -= 1
        if not self.left:
            self.action(task)


class Scripted:
    """`w` counts the steps, and each validation gives the next of `scores`."""

    def __init__(self, scores, callbacks=(), name="loss", epochs=None, **options):
        self.w = K.variable(0.0, name="w", roles=K.role.Weight)
        X = K.placeholder((None,))
        step = K.function([X], K.identity(self.w, "w"), [(self.w, self.w + 1)])
        self.loop = loop = training.MainLoop(**{"verbose": 0, **options})
        loop.set_train_task(step, np.zeros(1), len(scores) if epochs is None else epochs)
        loop.set_valid_task(lambda x: {name: scores[loop.valid_task.epoch]}, np.zeros(1))
        loop.set_callbacks(callbacks)

    def run(self, resume=False):
        self.loop.run(resume)
        return float(K.get_value(self.w))


if __name__ == "__main__":
    path, batch = sys.argv[1], int(sys.argv[2])
    job = Job(path, callbacks=[AtBatch(batch, lambda _: os.kill(os.getpid(), signal.SIGKILL))])
    job.loop.run(resume=True)

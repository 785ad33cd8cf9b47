"""The main loop. It pulls batches, fires hooks, and between batches does what callbacks asked."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Self

from nnops import settings
from nnops.backend.functions import Function
from nnops.errors import ArgumentError, DTypeError
from nnops.graph import Variable
from nnops.training import signals
from nnops.training.callbacks import Callback, CheckpointEpoch, Hooks, NaNDetector, listed
from nnops.training.checkpoints import Checkpoints, PathLike
from nnops.training.distributed import Cluster, join_cluster
from nnops.training.distributed.run import SharedRun
from nnops.training.progress import Labels, Printer, class_names
from nnops.training.run import Run
from nnops.training.scoring import KeepBest, Monitor
from nnops.training.sharding import Sharding
from nnops.training.tasks import Loop, Task
from nnops.training.timers import Timer, as_timer
from nnops.validate import integer

Step = Callable[..., Any]

_EVERY_EPOCH = Timer(percentage=1.0)


class MainLoop(Loop):
    """Runs a training task, validates as it goes, and evaluates at the end.

    A task is a step function and its data. Each `set_` method returns the loop.

    Args:
        batch_size: The rows in a batch of arrays, for all workers together.
        seed: Orders the batches. `None` draws one from the process's generator.
        shuffle_level: For the training arrays, 0 keeps the order, 1 shuffles the batches and 2 the
            rows.
        allow_rollback: Let the run go back to its best weights. With a validation task, it then
            ends on them.
        verbose: 0 is silent, and 1 prints a line for each pass. 2 adds bars on a terminal and a
            last table, 3 each save and confusion matrix, and 4 the set-up.
        labels: The names of the classes in confusion matrices, or their number.
        distributed: Split each batch among the workers that `TF_CONFIG` lists. Only the chief
            prints and saves.
        shards: Cut each batch into this many parts, which the workers share out. On the `exact`
            engine the results then depend on `shards`, and not on the number of workers. With
            `None`, a resumed run keeps its checkpoint's.

    Attributes:
        stop_reason (str | None): After `run`: `"finished"`, `"early"`, `"nan"`, `"interrupted"`, or
            what a callback gave `stop`.
        best_step (int | None): The training step at which the best model was scored.
        checkpoint (Path | None): The newest file that the loop wrote or resumed from.
        valid_task (Task | None): The validation task, if there is one.
        eval_task (Task | None): The evaluation task, if there is one.
        cluster (Cluster): The workers, and this one's place among them.
    """

    def __init__(
        self,
        batch_size: int = 256,
        seed: int | None = None,
        shuffle_level: int = 0,
        allow_rollback: bool = True,
        verbose: int = 2,
        labels: Labels = None,
        *,
        distributed: bool = False,
        shards: int | None = None,
    ) -> None:
        self.batch_size = integer(batch_size, "batch_size", 1)
        self.seed = settings.randint() if seed is None else integer(seed, "seed", 0, 2**32 - 1)
        self.shuffle_level = integer(shuffle_level, "shuffle_level", 0, 2)
        self.allow_rollback = bool(allow_rollback)
        verbose = integer(int(verbose) if isinstance(verbose, bool) else verbose, "verbose", 0, 4)
        self.labels = class_names(labels)
        self.cluster = join_cluster() if distributed else Cluster()
        if shards is not None:
            self.cluster = self.cluster._with_shards(shards)
        self.verbose = verbose if self.cluster.is_chief else 0
        self.valid_freq = _EVERY_EPOCH
        self.callbacks: list[Callback] = []
        self._checkpoints = Checkpoints()
        self._printer = Printer(self.verbose, self.callbacks)

    def set_train_task(self, func: Step, data: Any, epoch: int = 1, name: str = "train") -> Self:
        """Train by calling `func(*batch)` on each batch of `data`, for `epoch` passes.

        Args:
            func: Makes one step, and returns the loss first. It is usually a `K.function`, with
                `training=True`, since the loop does not set the training flag. An output is named
                by its dict key or its tensor's name, or else `output_0` and so on. An optimizer's
                step among the outputs is made, and is not counted as one.
            data: An array, a tuple or list of arrays, or a dict by placeholder name. These are cut
                into batches, and memory maps and HDF5 datasets are read a batch at a time. It may
                also be any re-iterable of batches, such as a `tf.data.Dataset` or a `DataLoader`,
                or a function that returns an iterator. Those are taken as they come: `batch_size`
                and `shuffle_level` do not apply.
        """
        epochs = integer(epoch, "the number of epochs")
        self._train_task = self._task(func, data, name, self.shuffle_level)
        self.epochs = epochs
        return self

    def set_valid_task(
        self, func: Step, data: Any, freq: Timer | float = _EVERY_EPOCH, name: str = "valid"
    ) -> Self:
        """Run `func` over `data` as often as `freq` says, and after the last step.

        `func` and `data` are as for `set_train_task`. A number for `freq` is a share of an epoch.
        """
        timer = as_timer(freq)
        self.valid_task, self.valid_freq = self._task(func, data, name, 0), timer
        return self

    def set_eval_task(self, func: Step, data: Any, name: str = "eval") -> Self:
        """Run `func` over `data` once, with the weights that training ended on."""
        self.eval_task = self._task(func, data, name, 0)
        return self

    def _task(self, func: Step, data: Any, name: str, shuffle_level: int) -> Task:
        func = self.cluster.function(func) if isinstance(func, Function) else func
        return Task(self, func, data, name, self.batch_size, shuffle_level)

    def set_callbacks(
        self, callbacks: Callback | Sequence[Callback | None] | None, *more: Callback
    ) -> Self:
        """Replace the callbacks. Their hooks fire in this order, and a `None` is skipped.

        The loop adds a `NaNDetector`, and with a checkpoint path a `CheckpointEpoch`, unless it is
        given one.
        """
        given = [callback for callback in (*listed(callbacks), *more) if callback is not None]
        for callback in given:
            if not isinstance(callback, Callback):
                raise DTypeError(
                    f"expected a Callback, got {callback!r}; LambdaCallback wraps a function"
                )
        self.callbacks = given
        return self

    def set_checkpoint(
        self,
        path: PathLike | None = None,
        obj: object = None,
        variables: Variable | Iterable[Variable] = (),
        increasing: bool = True,
        max_checkpoint: int = -1,
        save_history: PathLike | bool | None = None,
        allow_pickle: bool = False,
    ) -> Self:
        """Save before the first step, after each epoch, at each new best score and at the end.

        Args:
            path: The files are `path.0`, `path.1` and so on, numbered on from those already there.
                With `None`, the checkpoint stays in memory.
            obj: What `N.deserialize` of a checkpoint returns. `None` is a list of the run's
                variables, the optimizer's included. All that the tasks' functions use is saved,
                whether or not `obj` holds it.
            variables: More variables to save. A step that is a plain Python function is searched
                for the `K.function`s, ops and optimizers that it refers to; list here what it
                reaches in any other way.
            increasing: With `False` there is one file, `path` itself.
            max_checkpoint: If positive, delete the run's oldest files beyond this many. That
                happens only after a save has succeeded, and never to the best or the latest.
            save_history: Also write the history as JSON, to this path or, with `True`, to
                `path.history.json`.
            allow_pickle: As for `N.serialize` and `N.deserialize`.
        """
        self._checkpoints = Checkpoints(
            path, obj, variables, increasing, max_checkpoint, save_history, allow_pickle
        )
        self.checkpoint = None
        return self

    def say(self, message: str, verbose: int = 1) -> None:
        """Print a line, if the loop is at least that verbose."""
        self._printer.line(message, verbose)

    def run(self, resume: bool = False) -> Self:
        """Train, evaluate, and return the loop.

        Ctrl-C or SIGTERM finishes the batch, saves, restores the old signal handlers and returns,
        with the `stop_reason` `"interrupted"`. A second Ctrl-C raises `KeyboardInterrupt` at once.

        Args:
            resume: Carry on from the newest checkpoint, or start afresh if there is none.
        """
        self._check_tasks()
        self._printer = Printer(self.verbose, self.callbacks)
        own = [c for c in self.callbacks if self.cluster.is_chief or not c.chief_only]
        hooks = Hooks([self._printer, *own, *self._default_callbacks()])
        with self.cluster._channel.guarded(), ExitStack() as stack:
            for callback in hooks.callbacks:
                callback._attach(self)
                stack.callback(callback._close)
            if self.cluster.is_chief:
                stack.enter_context(self._checkpoints.locked())
            setup = self, hooks, self._checkpoints, Sharding(self, self.cluster)
            run = SharedRun(*setup, self.cluster._channel) if self.cluster.size > 1 else Run(*setup)
            run.start(resume)
            stack.enter_context(signals.deferred(run.interrupt))
            run.train()
            run.evaluate()
            self._printer.summarize(self)
        return self

    def _check_tasks(self) -> None:
        names = [self.train_task.name, *(task.name for task in self.tasks[1:])]
        if len(set(names)) < len(names):
            raise ArgumentError(f"the tasks need different names, got {names}")
        for task in self.tasks:
            is_repeated = task is self.valid_task or (task is self.train_task and self.epochs > 1)
            if is_repeated and isinstance(task.data, Iterator):
                raise DTypeError(
                    f"the data of {task.name!r} is an iterator, which can be read only once; "
                    "pass a list, a re-iterable, or a function that makes the iterator"
                )

    def _default_callbacks(self) -> Iterator[Callback]:
        def lacks(kind: type) -> bool:
            return not any(isinstance(callback, kind) for callback in self.callbacks)

        if lacks(NaNDetector):
            yield NaNDetector()
        if lacks(KeepBest) and self.allow_rollback and self.valid_task:
            yield KeepBest(Monitor(None, None))
        if lacks(CheckpointEpoch) and self._checkpoints.path:
            yield CheckpointEpoch()

"""One call of `MainLoop.run`.

Training is a series of moves, each one batch or the end of a pass. Callbacks only ask for things.
Their requests are met between moves, where the whole run can be saved and taken up again.
"""

from nnops.backend.functions import Function
from nnops.errors import ArgumentError
from nnops.training import generators
from nnops.training.callbacks import Hooks, NaNDetector
from nnops.training.checkpoints import Checkpoints, Record
from nnops.training.notices import warn
from nnops.training.results import Results, formulas, is_finite
from nnops.training.resumable import Resumable, Snapshot
from nnops.training.sharding import Sharding
from nnops.training.state import Values, find_holders
from nnops.training.tasks import Loop, Requests, Task
from nnops.training.timers import Timer

# Copying and checking the state costs about as much as a small step, so it is done this rarely.
STEPS_BETWEEN_SNAPSHOTS = 200


class Run(Resumable):
    def __init__(
        self, loop: Loop, hooks: Hooks, checkpoints: Checkpoints, sharding: Sharding
    ) -> None:
        super().__init__(loop, hooks, checkpoints, sharding)
        self.requests = loop._requests = Requests()
        loop.best_step = loop.stop_reason = None
        self._detector = next(c for c in hooks.callbacks if isinstance(c, NaNDetector))
        self._holds_best = False
        if self._keeper is not None:
            self._keeper.on_best = self._keep_best

    def start(self, resume: bool) -> None:
        """Check everything; then take up the newest checkpoint, or write the first."""
        record, start = self._load() if resume else None, generators.get_states()
        self._sharding.settle(record)
        self._find_training_version()
        self.loop.checkpoint = self.checkpoints.latest
        self.hooks.reset()
        for task in self.loop.tasks:
            task.reset()
            _warn_of_hidden_means(task)
            if record is not None and task is not self.loop.eval_task:
                continue  # the checkpoint says where its data stands
            if task is self.task:
                task.check_data(self.seed)
            elif not _has_one_iterator(task):  # or whoever read it next would use up the pass
                with generators.forked(start):
                    task.check_data(self.seed)
        if record is not None:
            self._restore(record)
            place = self.loop.checkpoint or "memory"
            self.loop.say(f"Resuming at step {self.task.step} from {place}")
        else:
            self.checkpoints.start_afresh()
            self._save(is_last=False)

    def interrupt(self) -> None:
        self.requests.interrupt = True

    # What several workers decide together

    def _load(self) -> Record | None:
        return self.checkpoints.load()

    def _agreed(self) -> Requests:
        """What has been asked. Every decision to stop, save or roll back is read from here."""
        return self.requests

    def _read_if_finite(self) -> Values | None:
        return self.state.read_if_finite()

    # Training

    def _keep_best(self, monitor: str, score: float) -> None:
        # A callback that joins a resumed run has not seen the scores before it.
        is_beaten = not self.best or self.best.monitor != monitor or score < self.best.score
        if is_beaten and (values := self._read_if_finite()) is not None:
            self.best = Snapshot(self.task.step, values, monitor, score)
            self.loop.best_step, self._holds_best, self.requests.save = self.task.step, True, True

    def train(self) -> None:
        tasks = [task for task in (self.task, self.valid) if task]
        try:
            for task in tasks:
                self.hooks.fire("task_start", task)
            self._meet_requests()
            while self.loop.stop_reason is None:
                if not self._run_batch(self.task):
                    self._take_snapshot()
                    self.hooks.fire("epoch_end", self.task, self.task.end_pass(self.task.step))
                self._meet_requests()
        finally:
            self._rates.leave()
            if self.best is not None and self.loop.allow_rollback:
                self.state.roll_back(self.best.values)
            elif self.state.read_if_finite() is None:  # after an error, no other worker answers
                self.state.roll_back(self._safe.values)
        for task in tasks:
            self.hooks.fire("task_end", task, task.history)

    def evaluate(self) -> None:
        task = self.loop.eval_task
        if task is not None and not self._agreed().interrupt:
            self.hooks.fire("task_start", task)
            self._finish_pass(task)
            self.hooks.fire("task_end", task, task.history)
            self.checkpoints.save_history(self.loop.history)
        if self._agreed().interrupt:
            self.loop.stop_reason = "interrupted"

    def _run_batch(self, task: Task) -> bool:
        """Whether the pass had another batch."""
        fire = self.hooks.fire
        self._is_saved = False
        if not task.is_in_pass:
            task.begin_pass(self.seed)
            fire("epoch_start", task, task.data)
        if (batch := task.next_batch()) is None:
            return False
        if task is not self.task:
            self._isolations[task].fit(batch)
        fire("batch_start", task, batch)
        results, rows = task.run_batch(batch)
        if task is not self.task or self._accept_step(results):
            task.totals.add(results, rows, task.parts)
        fire("batch_end", task, results)
        return True

    def _finish_pass(self, task: Task) -> bool:
        """Validate or evaluate. Whether the pass ended before any interruption."""
        is_shared = task is self.valid and task.data is self.task.data and _has_one_iterator(task)
        if is_shared and self.task.is_in_pass:
            raise ArgumentError(
                "a loader with persistent workers has one iterator, so validating on it would cut "
                "the epoch short; give validation a loader of its own"
            )
        with self._isolations[task].entered(is_new_pass=not task.is_in_pass):
            while not (is_interrupted := self._agreed().interrupt) and self._run_batch(task):
                pass
        if not is_interrupted:
            self._isolations[task].paused = None
            self.hooks.fire("epoch_end", task, task.end_pass(self.task.step))
        return not is_interrupted

    def _meet_requests(self) -> None:
        """Validate if it is due, and then do what has been asked."""
        task = self.task
        is_done = task.epoch >= self.loop.epochs and not task.is_in_pass
        if self.valid is not None and self._is_validation_due(self.valid, is_done):
            self._validate(self.valid)
        if (asked := self._agreed()).rollback:
            self._roll_back()
        if asked.save and not self._take_snapshot():
            asked = self._agreed()  # that may have been one NaN too many
        if asked.interrupt or asked.stop or is_done:
            self._end("interrupted" if asked.interrupt else asked.stop or "finished")
        elif asked.save:
            self._save(is_last=False)

    def _is_validation_due(self, valid: Task, is_done: bool) -> bool:
        task = self.task
        # After an epoch's last batch it waits for the epoch to end.
        is_due = self.loop.valid_freq.is_due(task, self._validated) and task.batch != task.batches
        return valid.is_in_pass or ((is_due or is_done) and task.step > self._validated["step"])

    def _validate(self, valid: Task) -> None:
        if not valid.is_in_pass:
            if self._agreed().rollback:
                self._roll_back()
            self._take_snapshot()
        if self._finish_pass(valid):
            self._validated = Timer.reading(self.task)

    def _roll_back(self) -> None:
        self.requests.rollback = False
        if self.best is not None:
            self.state.roll_back(self.best.values)
            self._safe = self.best
            self.loop.say(f"Rolling back to the best model, of step {self.best.step}")

    # Keeping NaN out

    def _accept_step(self, results: Results) -> bool:
        """Whether a training step counts. If not, it has been undone."""
        self._sharding.check_step()
        self._holds_best = False
        values = results.values()
        # Only the first output is the loss. A NaN metric, such as a precision of 0/0, is harmless.
        if not all(map(is_finite, values)) and (
            not is_finite(next(iter(values))) or self._read_if_finite() is None
        ):
            self._undo()
            return False
        return self._take_snapshot() if self.task.step % STEPS_BETWEEN_SNAPSHOTS == 0 else True

    def _take_snapshot(self) -> bool:
        """Take a snapshot to come back to; or, if the state is not finite, go back to the last."""
        values = self._read_if_finite()
        if values is None:
            self._undo()
        else:
            self._safe = Snapshot(self.task.step, values)
        return values is not None

    def _undo(self) -> None:
        self.state.roll_back(self._safe.values)
        if self._read_if_finite() is None:  # the learning rate itself has gone bad
            self.state.write(self._safe.values)
        self._detector._count_failure(self.task, self._safe.step)

    # Checkpoints

    def _end(self, reason: str) -> None:
        self.loop.stop_reason = reason
        if self._read_if_finite() is None:
            if reason == "interrupted":
                return  # the checkpoint before leads to the same bits, and this one would not
            self._undo()
        if not self._is_saved:
            self._save(is_last=reason != "interrupted")

    def _save(self, is_last: bool) -> None:
        """A checkpoint's variables hold the weights that whoever loads it will want."""
        latest, is_best = self.state.read(), self._holds_best
        wants_best = self.checkpoints.is_one_file or (is_last and self.loop.allow_rollback)
        try:
            if self.best is not None and wants_best:
                self.state.roll_back(self.best.values)
                is_best = True
            if self.loop._average is not None and (is_last or self.checkpoints.is_one_file):
                self.loop._average.apply()
            self.checkpoints.save(self._record(latest), is_best)
        finally:
            self.state.write(latest)
        self.loop.checkpoint = self.checkpoints.latest
        self.checkpoints.save_history(self.loop.history)
        self._is_saved, self.requests.save = True, False
        if self.checkpoints.path is not None:
            self.loop.say(f"Saved {self.loop.checkpoint}", verbose=3)


def _warn_of_hidden_means(task: Task) -> None:
    hidden = [] if isinstance(task.func, Function) else find_holders(task.func)
    if any(isinstance(holder, Function) and formulas(holder) for holder in hidden):
        warn(
            f"the function of {task.name!r} hides a weighted or masked mean inside Python code, so "
            "its history is a mean over rows, which depends on the batch size; give the task the "
            "K.function itself"
        )


def _has_one_iterator(task: Task) -> bool:
    return getattr(task.data, "persistent_workers", False)

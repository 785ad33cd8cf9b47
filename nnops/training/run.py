"""One call of `MainLoop.run`.

Training is a series of moves, each one batch or the end of a pass. Callbacks only ask for things.
Their requests are met between moves, where the whole run can be saved and taken up again.
"""

import math
from typing import NamedTuple

from nnops import kernels
from nnops.archive import deserialize
from nnops.backend.functions import Function
from nnops.backend.optimizers import Optimizer
from nnops.errors import ArgumentError
from nnops.graph.passes.gradients import has_gradients
from nnops.roles import LearningRate, has_roles
from nnops.training import generators, outline
from nnops.training.callbacks import Hooks, NaNDetector
from nnops.training.checkpoints import Checkpoints, Record
from nnops.training.isolation import Isolation
from nnops.training.notices import warn
from nnops.training.rates import Schedule
from nnops.training.results import Results, formulas, is_finite
from nnops.training.scoring import KeepBest, LRdecay
from nnops.training.sharding import Sharding
from nnops.training.state import State, Values, difference, find_holders, patched, variables_of
from nnops.training.tasks import Loop, Requests, Task
from nnops.training.timers import Timer

# Copying and checking the state costs about as much as a small step, so it is done this rarely.
STEPS_BETWEEN_SNAPSHOTS = 200


class Snapshot(NamedTuple):
    """Values that are known to be finite, and for the best ones, their score."""

    step: int
    values: Values
    monitor: str = ""
    score: float = math.inf


class Run:
    def __init__(
        self, loop: Loop, hooks: Hooks, checkpoints: Checkpoints, sharding: Sharding
    ) -> None:
        self._sharding = sharding
        self.loop, self.hooks, self.checkpoints = loop, hooks, checkpoints
        self.task, self.valid, self.seed = loop.train_task, loop.valid_task, loop.seed
        self.requests = loop._requests = Requests()
        self.best: Snapshot | None = None
        loop.best_step = loop.stop_reason = None
        self._detector = next(c for c in hooks.callbacks if isinstance(c, NaNDetector))
        self._keeper = next((c for c in hooks.callbacks if isinstance(c, KeepBest)), None)
        if self._keeper is not None:
            self._keeper.on_best = self._keep_best
        self._validated = Timer.reading(None)
        self._is_saved = self._holds_best = False

        own, others = find_holders(self.task.func), loop.tasks[1:]
        rest = find_holders(*(task.func for task in others), checkpoints.obj, checkpoints.extras)
        trained = variables_of(own)
        variables = variables_of([*trained, *rest])
        steps = [holder for holder in own if isinstance(holder, Function) and holder.updates]
        rates = [v for v in variables if has_roles(v, LearningRate)]
        setters = (x for x in (*own, *rest, *hooks.callbacks) if isinstance(x, Optimizer | LRdecay))
        self._schedule = Schedule(steps, [*rates, *(x.lr for x in setters if x.lr is not None)])
        self._outline = outline.outline(steps if checkpoints.path else [], self.task.model)
        self.state = State(variables, trained, self._schedule.variables)
        self._isolations = {task: Isolation(task.func, self.state, trained) for task in others}
        self._safe = Snapshot(0, self.state.read())

    def start(self, resume: bool) -> None:
        """Check everything; then take up the newest checkpoint, or write the first."""
        record, start = self._load() if resume else None, generators.get_states()
        self._sharding.settle(record)
        self._training_version = _training_version(self.task) if self.checkpoints.path else None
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
            self._schedule.leave()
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

    def _record(self, latest: Values) -> Record:
        shown, best = self.state.read(), self.best
        return {
            "variables": self.state.variables,
            "latest": difference(latest, shown),
            "safe": {"step": self._safe.step, "values": difference(self._safe.values, latest)},
            "best": best and best._asdict() | {"values": difference(best.values, shown)},
            "seed": self.seed,
            "train": self.task.get_state(),
            "valid": self.valid and self.valid.get_state(),
            "validated": self._validated,
            "callbacks": self.hooks.get_state(),
            "generators": generators.get_states(),
            "outline": self._outline,
            "training_version": self._training_version,
            "shards": self._sharding.count,
            "mode": self._keeper and self._keeper.monitor.mode,
            "rates": self._schedule.get_state(self.state.variables),
            "paused": self.valid and self._isolations[self.valid].paused,
        }

    def _restore(self, record: Record) -> None:
        """Nothing changes unless the record fits this run."""
        theirs = record["variables"]
        rates = record.get("rates") or [has_roles(v, LearningRate) for v in theirs]
        schedule = {v for v, rate in zip(theirs, rates, strict=True) if rate is not False}
        places = self.state.match(theirs, schedule)
        outline.check_model(record.get("outline", self._outline), self._outline)
        if "outline" not in record and (file := self.checkpoints.latest):
            saved_obj = deserialize(file, False, self.checkpoints.allow_pickle)
            outline.check_op(saved_obj, self.checkpoints.obj)
        if self._keeper and record["best"]:
            self._keeper.monitor.check_mode(record["best"]["monitor"], record.get("mode"))
        pairs = ((self.task, record["train"]), (self.valid, record["valid"]))
        saved = [(task, state) for task, state in pairs if task and state]
        for task, state in saved:
            task.check_state(state)
        self.seed = record["seed"]
        for task, state in sorted(saved, key=lambda pair: pair[1]["batch"] is not None):
            task.set_state(state, self.seed)
        generators.set_states(record["generators"])
        outline.report_changes(record.get("outline", self._outline), self._outline)
        if record["train"]["step"]:
            _warn_of_other_arithmetic(record.get("training_version"), self._training_version)

        def ours(values: Values) -> Values:
            pairs = zip(places, self.state.read(), strict=True)
            return [own if place is None else values[place] for place, own in pairs]

        shown = [variable.read() for variable in theirs]
        latest, safe, best = patched(record["latest"], shown), record["safe"], record["best"]
        self._safe = Snapshot(safe["step"], ours(patched(safe["values"], latest)))
        self.best = best and Snapshot(**best | {"values": ours(patched(best["values"], shown))})
        self.loop.best_step = best and best["step"]
        if self.valid and (paused := record.get("paused")):
            self._isolations[self.valid].paused = paused | {"values": ours(paused["values"])}
        shown = ours(shown)
        self.state.write(ours(latest))
        for variable, place in zip(self.state.variables, places, strict=True):
            if place is not None:
                self._schedule.resume(variable, theirs[place], rates[place])
        self._validated = record["validated"]
        self.hooks.set_state(record["callbacks"])
        # Should the run end here, its last file must still show the best weights.
        final = self.best.values if self.best and self.loop.allow_rollback else shown
        self._is_saved = self.state.are_alike(final, shown)


def _training_version(task: Task) -> int | None:
    """The version of the training arithmetic, if the task takes its gradients on `exact`."""
    holders = find_holders(task._twin or task.func)
    steps = [holder for holder in holders if isinstance(holder, Function) and holder.updates]
    engines = {step.engine for step in steps if has_gradients(step.program())}
    return kernels.TRAINING_VERSION if engines == {"exact"} else None


def _warn_of_other_arithmetic(saved: int | None, now: int | None) -> None:
    if now is not None and saved != now:
        before = "on another engine or by release 1" if saved is None else f"under version {saved}"
        warn(
            f"the checkpoint was trained {before}, and this run uses version {now} of the exact "
            "engine's training arithmetic; it goes on, but will not end on the bits of an unbroken "
            "run. For those, resume with the nnops and the engine that wrote it"
        )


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

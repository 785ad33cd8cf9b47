"""One call of `MainLoop.run`.

Training is a series of moves, each one batch or the end of a pass. Callbacks only ask for things;
`_settle` does them between moves, where the whole run can be written down and taken up again.
"""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from nnops.backend.functions import Function
from nnops.backend.optimizers import Optimizer
from nnops.errors import ArgumentError
from nnops.roles import LearningRate, has_roles
from nnops.training import generators, outline
from nnops.training.callbacks import Hooks, NaNDetector
from nnops.training.checkpoints import Checkpoints, Record
from nnops.training.isolation import Isolation
from nnops.training.rates import Schedule
from nnops.training.results import Results, is_finite
from nnops.training.scoring import KeepBest, LRdecay
from nnops.training.state import State, Values, difference, find_holders, find_variables, patched
from nnops.training.tasks import Task, Timer, needs_parts

if TYPE_CHECKING:
    from nnops.training.loop import MainLoop

# Copying and checking the state costs about as much as a small step, so it is done this rarely.
STEPS_BETWEEN_SNAPSHOTS = 200


@dataclass
class Requests:
    stop: str | None = None
    save: bool = False
    rollback: bool = False
    interrupt: bool = False


class Snapshot(NamedTuple):
    """Values that are known to be finite, and for the best ones, their score."""

    step: int
    values: Values
    monitor: str | None = None
    score: float | None = None


class Run:
    def __init__(self, loop: "MainLoop", hooks: Hooks, checkpoints: Checkpoints) -> None:
        self.loop, self.hooks, self.checkpoints = loop, hooks, checkpoints
        self.task, self.valid, self.seed = loop.train_task, loop.valid_task, loop.seed
        self.asked = Requests()
        self.stop_reason: str | None = None
        self.best: Snapshot | None = None
        self._detector = next(c for c in hooks.callbacks if isinstance(c, NaNDetector))
        self._judge = next((c for c in hooks.callbacks if isinstance(c, KeepBest)), None)
        self._validated = Timer.reading(None)
        self._is_saved = self._holds_best = False

        trained = find_variables([self.task.func])
        rest = [*(task.func for task in loop.tasks[1:]), checkpoints.obj, checkpoints.extras]
        variables = list(dict.fromkeys([*trained, *find_variables(rest)]))
        holders = find_holders([self.task.func, *rest])
        steps = [f for f in find_holders([self.task.func]) if isinstance(f, Function) and f.updates]
        rates = [
            *(v for v in variables if has_roles(v, LearningRate)),
            *(holder.lr for holder in holders if isinstance(holder, Optimizer)),
            *(c.lr for c in hooks.callbacks if isinstance(c, LRdecay) and c.lr is not None),
        ]
        self._schedule = Schedule(steps, rates)
        self._outline = outline.outline(steps if checkpoints.path else [], self.task.model)
        self.state = State(variables, trained, self._schedule.variables)
        self._isolations = {
            task: Isolation(task.func, variables, trained) for task in loop.tasks[1:]
        }
        self._safe = Snapshot(0, self.state.read())

    def start(self, resume: bool) -> None:
        """Check everything; then take up the newest checkpoint, or write the first."""
        record = self.checkpoints.load() if resume else None
        for task in self.loop.tasks:
            task.reset()
        self.hooks.reset()
        self._check_tasks(is_resumed=record is not None)
        if record is not None:
            self._restore(record)
            self.loop.say(f"Resuming at step {self.task.step} from {self._place()}")
            return
        self.checkpoints.start_afresh()
        self._save(is_last=False)

    def _check_tasks(self, is_resumed: bool) -> None:
        """Read each task's first batch, unless the checkpoint will say where its data stands."""
        start, tasks = generators.get_states(), self.loop.tasks
        if not is_resumed:
            self.task.check_data(self.seed)
        for task in tasks:
            if _has_one_iterator(task):  # whoever read it next would use up the pass
                continue
            if task is self.loop.eval_task or (task is self.valid and not is_resumed):
                with generators.forked(start):
                    task.check_data(self.seed)
        for task in (task for task in tasks if not isinstance(task.func, Function)):
            if any(isinstance(f, Function) and needs_parts(f) for f in find_holders([task.func])):
                warnings.warn(
                    f"the function of {task.name!r} hides a weighted or masked mean inside Python "
                    "code, so its history is a mean over rows, which depends on the batch size; "
                    "give the task the K.function itself",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def interrupt(self) -> None:
        self.asked.interrupt = True

    def propose_best(self, judge: KeepBest, monitor: str, score: float) -> None:
        # A callback that joins a resumed run has not seen the scores before it.
        to_beat = self.best.score if self.best and self.best.monitor == monitor else None
        if judge is not self._judge or (to_beat is not None and score >= to_beat):
            return
        if (values := self.state.read_if_finite()) is not None:
            self.best = Snapshot(self.task.step, values, monitor, score)
            self._holds_best = self.asked.save = True

    def train(self) -> None:
        tasks = [task for task in (self.task, self.valid) if task]
        try:
            for task in tasks:
                self.hooks.fire("task_start", task)
            self._settle()
            while self.stop_reason is None:
                self._move(self.task)
                self._settle()
        finally:
            self._schedule.leave()
            if self.best is not None and self.loop.allow_rollback:
                self.state.roll_back(self.best.values)
            elif self.state.read_if_finite() is None:
                self.state.roll_back(self._safe.values)
        for task in tasks:
            self.hooks.fire("task_end", task, task.history)

    def evaluate(self) -> None:
        task = self.loop.eval_task
        if task is not None and not self._agreed().interrupt:
            self.hooks.fire("task_start", task)
            self._finish_pass(task)
            self.hooks.fire("task_end", task, task.history)
            self._save_history()
        if self.asked.interrupt:
            self.stop_reason = "interrupted"

    def _move(self, task: Task) -> None:
        """Run the training task's next batch, or end its pass."""
        if not self._run_batch(task):
            self._secure()
            self.hooks.fire("epoch_end", task, task.end_pass(task.step))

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
        if task is not self.task or self._is_sound(results):
            task.totals.add(results, rows, task.parts)
        fire("batch_end", task, results)
        return True

    def _finish_pass(self, task: Task) -> None:
        """Validate or evaluate, unless that is interrupted."""
        if (
            task is self.valid
            and task.data is self.task.data
            and self.task.is_in_pass
            and _has_one_iterator(task)
        ):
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

    def _agreed(self) -> Requests:
        """What has been asked. Every decision to stop, save or roll back is read from here."""
        return self.asked

    def _settle(self) -> None:
        """Validate if it is due, and then do what has been asked."""
        task = self.task
        is_done = task.epoch >= self.loop.epochs and not task.is_in_pass
        if self.valid is not None and self._is_validation_due(self.valid, is_done):
            self._validate(self.valid)
        asked = self._agreed()
        if asked.rollback:
            self._roll_back()
        if asked.save and not self._secure():
            asked = self._agreed()  # that may have been one NaN too many
        if asked.interrupt or asked.stop or is_done:
            self._end("interrupted" if asked.interrupt else asked.stop or "finished")
        elif asked.save:
            self._save(is_last=False)

    def _is_validation_due(self, valid: Task, is_done: bool) -> bool:
        task = self.task
        if valid.is_in_pass or (is_done and task.step > self._validated["step"]):
            return True
        # After an epoch's last batch it waits for the epoch to end.
        is_due = self.loop.valid_freq.is_due(task, self._validated) and task.batch != task.batches
        return is_due and task.step > self._validated["step"]

    def _validate(self, valid: Task) -> None:
        if not valid.is_in_pass:
            if self._agreed().rollback:
                self._roll_back()
            self._secure()
        passes = valid.epoch
        self._finish_pass(valid)
        if valid.epoch > passes:
            self._validated = Timer.reading(self.task)

    def _roll_back(self) -> None:
        self.asked.rollback = False
        if self.best is not None:
            self.state.roll_back(self.best.values)
            self._safe = self.best
            self.loop.say(f"Rolling back to the best model, of step {self.best.step}")

    # Keeping NaN out

    def _is_sound(self, results: Results) -> bool:
        """Whether a training step counts. If not, it has been undone."""
        self._holds_best = False
        values = results.values()
        # Only the first output is the loss. A NaN metric, such as a precision of 0/0, is harmless.
        if not all(map(is_finite, values)) and (
            not is_finite(next(iter(values))) or self.state.read_if_finite() is None
        ):
            self._undo()
            return False
        return self._secure() if self.task.step % STEPS_BETWEEN_SNAPSHOTS == 0 else True

    def _secure(self) -> bool:
        """Take a snapshot to come back to; or, if the state is not finite, go back to the last."""
        values = self.state.read_if_finite()
        if values is None:
            self._undo()
        else:
            self._safe = Snapshot(self.task.step, values)
        return values is not None

    def _undo(self) -> None:
        self.state.roll_back(self._safe.values)
        if self.state.read_if_finite() is None:  # the learning rate itself has gone bad
            self.state.write(self._safe.values)
        self._detector._undone(self.task, self._safe.step)

    # Checkpoints

    def _end(self, reason: str) -> None:
        self.stop_reason = reason
        if self.state.read_if_finite() is None:
            if reason == "interrupted":
                return  # the checkpoint before leads to the same bits, and this one would not
            self._undo()
        if not self._is_saved:
            self._save(is_last=reason != "interrupted")

    def _save(self, is_last: bool) -> None:
        """A checkpoint's variables hold the weights that whoever loads it will want."""
        wants_best = self.checkpoints.is_one_file or (is_last and self.loop.allow_rollback)
        shown = self.best.values if self.best is not None and wants_best else None
        latest = self.state.read()
        with self.state.showing(shown):
            self.checkpoints.save(self._record(latest), self._holds_best or shown is not None)
        self._save_history()
        self._is_saved, self.asked.save = True, False
        if self.checkpoints.path is not None:
            self.loop.say(f"Saved {self._place()}", verbose=3)

    def _save_history(self) -> None:
        self.checkpoints.save_history(self.loop.history)

    def _place(self) -> Any:
        return self.checkpoints.latest or "memory"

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
            "mode": self._judge and self._judge.monitor.mode,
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
        if self._judge and record["best"]:
            self._judge.monitor.check_mode(record["best"]["monitor"], record.get("mode"))
        pairs = ((self.task, record["train"]), (self.valid, record["valid"]))
        saved = [(task, state) for task, state in pairs if task and state]
        for task, state in saved:
            task.check_state(state)
        self.seed = record["seed"]
        for task, state in sorted(saved, key=lambda pair: pair[1]["batch"] is not None):
            task.set_state(state, self.seed)
        generators.set_states(record["generators"])
        outline.report_changes(record.get("outline", self._outline), self._outline)

        def ours(values: Values) -> Values:
            pairs = zip(places, self.state.read(), strict=True)
            return [own if place is None else values[place] for place, own in pairs]

        shown = [variable.read() for variable in theirs]
        latest, safe, best = patched(record["latest"], shown), record["safe"], record["best"]
        self._safe = Snapshot(safe["step"], ours(patched(safe["values"], latest)))
        self.best = best and Snapshot(**best | {"values": ours(patched(best["values"], shown))})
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


def _has_one_iterator(task: Task) -> bool:
    return getattr(task.data, "persistent_workers", False)

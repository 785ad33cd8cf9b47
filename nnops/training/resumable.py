"""Where a run stands: how that is written into a checkpoint's record, and taken up again."""

import math
from typing import NamedTuple

from nnops import kernels
from nnops.archive import deserialize
from nnops.backend.optimizers import Optimizer
from nnops.graph.passes.gradients import has_gradients
from nnops.roles import LearningRate, has_roles
from nnops.training import generators, outline
from nnops.training.callbacks import Hooks
from nnops.training.checkpoints import Checkpoints, Record
from nnops.training.isolation import Isolation
from nnops.training.notices import warn
from nnops.training.rates import Rates
from nnops.training.scoring import KeepBest, LRdecay
from nnops.training.sharding import Sharding
from nnops.training.state import (
    State,
    Values,
    difference,
    find_holders,
    patched,
    steps_of,
    variables_of,
)
from nnops.training.tasks import Loop
from nnops.training.timers import Timer


class Snapshot(NamedTuple):
    """Values that are known to be finite, and for the best ones, their score."""

    step: int
    values: Values
    monitor: str = ""
    score: float = math.inf


class Resumable:
    """All of a run that a checkpoint keeps. `Run` adds the training."""

    def __init__(
        self, loop: Loop, hooks: Hooks, checkpoints: Checkpoints, sharding: Sharding
    ) -> None:
        self._sharding = sharding
        self.loop, self.hooks, self.checkpoints = loop, hooks, checkpoints
        self.task, self.valid, self.seed = loop.train_task, loop.valid_task, loop.seed
        self.best: Snapshot | None = None
        self._keeper = next((c for c in hooks.callbacks if isinstance(c, KeepBest)), None)
        self._validated = Timer.reading(None)
        self._training_version: int | None = None
        self._is_saved = False

        own, others = find_holders(self.task.func), loop.tasks[1:]
        rest = find_holders(*(task.func for task in others), checkpoints.obj, checkpoints.extras)
        trained = variables_of(own)
        variables = variables_of([*trained, *rest])
        steps = steps_of(own)
        rates = [v for v in variables if has_roles(v, LearningRate)]
        setters = (x for x in (*own, *rest, *hooks.callbacks) if isinstance(x, Optimizer | LRdecay))
        self._rates = Rates(steps, [*rates, *(x.lr for x in setters if x.lr is not None)])
        self._outline = outline.outline(steps if checkpoints.path else [], self.task.model)
        self.state = State(variables, trained, self._rates.variables)
        self._isolations = {task: Isolation(task.func, self.state, trained) for task in others}
        self._safe = Snapshot(0, self.state.read())

    def _find_training_version(self) -> None:
        """That of the training arithmetic, if gradients are taken on `exact`. It compiles."""
        if self.checkpoints.path:
            steps = steps_of(find_holders(self.task._twin or self.task.func))
            engines = {step.engine for step in steps if has_gradients(step.program())}
            self._training_version = kernels.TRAINING_VERSION if engines == {"exact"} else None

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
            "rates": self._rates.get_state(self.state.variables),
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
                self._rates.resume(variable, theirs[place], rates[place])
        self._validated = record["validated"]
        self.hooks.set_state(record["callbacks"])
        # Should the run end here, its last file must still show the best weights.
        final = self.best.values if self.best and self.loop.allow_rollback else shown
        self._is_saved = self.state.are_alike(final, shown)


def _warn_of_other_arithmetic(saved: int | None, now: int | None) -> None:
    if now is not None and saved != now:
        before = "on another engine or by release 1" if saved is None else f"under version {saved}"
        warn(
            f"the checkpoint was trained {before}, and this run uses version {now} of the exact "
            "engine's training arithmetic; it goes on, but will not end on the bits of an unbroken "
            "run. For those, resume with the nnops and the engine that wrote it"
        )

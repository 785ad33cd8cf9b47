"""Running a program on PyTorch: eagerly, or on a GPU by replaying a capture of the same step."""

import functools
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch

from nnops import settings
from nnops.engines.torch import flags
from nnops.engines.torch.capture import CapturedStep, FrequencyCache
from nnops.engines.torch.plan import Plan, Results
from nnops.engines.torch.storage import from_array, pack, storage_of, to_array
from nnops.engines.torch.table import TABLE
from nnops.errors import EngineError, FallbackWarning, NNOpsError, OutOfRangeError
from nnops.graph import Program, Tensor

CAPTURES_PER_FUNCTION = 16

Outcome = tuple[list[np.ndarray], Callable[[], None]]  # the outputs, and the call that assigns

# PyTorch's switches, the variables' memory and the graphs' pool all belong to the whole process.
_turn = threading.RLock()
_caches: "weakref.WeakSet[FrequencyCache[CapturedStep]]" = weakref.WeakSet()


def supports(node: Tensor) -> bool:
    return node.primitive in TABLE


def has_gpu() -> bool:
    return torch.cuda.is_available()


def compile_program(program: Program, device: str) -> "EagerFunction":
    on_gpu = device == "gpu"
    place = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    with _turn, torch.inference_mode(False), flags.on_default_stream(place):
        return (CapturingFunction if on_gpu else EagerFunction)(program, place)


class EagerFunction:
    def __init__(self, program: Program, device: torch.device) -> None:
        self._device, self._tf32 = device, settings.current().tf32
        self._plan = Plan(program, device)
        self._storages = {v: storage_of(v, device) for v in program.variables}
        self._assigned = {variable: self._storages[variable] for variable, _ in program.updates}
        for variables in self._plan.packs:
            storages = [self._storages[variable] for variable in variables]
            # Functions may want different layouts, and then the one that trains gets its way.
            if variables[0] in self._assigned or not any(s.is_packed for s in storages):
                pack(storages)
        self.implementation = {"device": "gpu" if device.type == "cuda" else "cpu"}
        if self._plan.rnn_kinds:
            self.implementation["rnn"] = ", ".join(sorted(self._plan.rnn_kinds))

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with _turn, torch.inference_mode(False), flags.on_default_stream(self._device):
            for variable, storage in self._storages.items():
                variable.refresh(storage)
            try:
                outputs, assign = self._run(list(map(from_array, arrays)))
            except NNOpsError:
                raise
            except IndexError as error:
                raise OutOfRangeError(str(error)) from error
            except RuntimeError as error:
                raise EngineError(f"PyTorch failed: {error}") from error
            try:
                assign()
            finally:
                for variable, storage in self._assigned.items():
                    variable.changed_in(storage)
        return outputs

    def _run(self, fed: Sequence[torch.Tensor]) -> Outcome:
        return self._finish(*self._compute(fed))

    def _compute(self, fed: Sequence[torch.Tensor]) -> tuple[Results, list[torch.Tensor]]:
        with flags.arithmetic(self._device, self._tf32):
            results = self._start(fed, [x.to(self._device) for x in fed])
            return results, results.new_values()

    def _start(self, fed: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> Results:
        return self._plan(fed, inputs, [storage.tensor for storage in self._storages.values()])

    def _finish(self, results: Results, new_values: Sequence[torch.Tensor]) -> Outcome:
        results.check(list(map(to_array, results.extremes)))
        return list(map(to_array, results.outputs)), functools.partial(self._assign, new_values)

    def _assign(self, values: Sequence[torch.Tensor]) -> None:
        # One launch copies a whole list, if it is contiguous and of one dtype.
        lists: dict[Hashable, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        for storage, new in zip(self._assigned.values(), values, strict=True):
            storage.resize(new.shape)
            targets, sources = lists.setdefault((new.dtype, new.is_contiguous()), ([], []))
            targets.append(storage.tensor)
            sources.append(new)
        for targets, sources in lists.values():
            torch._foreach_copy_(targets, sources)


class CapturingFunction(EagerFunction):
    """The first call with given shapes runs eagerly, as the warm-up. Later ones are replays.

    `implementation["step"]` says how the latest call ran.
    """

    def __init__(self, program: Program, device: torch.device) -> None:
        super().__init__(program, device)
        self._captures = FrequencyCache[CapturedStep](CAPTURES_PER_FUNCTION)
        _caches.add(self._captures)
        self._warm: dict[Hashable, threading.Thread] = {}  # where each warm-up ran
        self._obstacle = self._plan.obstacle
        self.implementation["step"] = f"eager: {self._obstacle or 'not yet called'}"

    def _run(self, fed: Sequence[torch.Tensor]) -> Outcome:
        try:
            return self._attempt(fed)
        except torch.OutOfMemoryError:
            if not any(_caches):
                raise
        # Captures hold on to memory that nothing else can use, and they can be made again.
        for cache in _caches:
            cache.clear()
        gc.collect()
        return self._attempt(fed)

    def _attempt(self, fed: Sequence[torch.Tensor]) -> Outcome:
        key = self._signature(fed)
        captured, reason = self._captures.use(key), self._obstacle
        if captured is None and reason is None and key in self._warm:
            captured = self._capture(key, fed)
            reason = self._obstacle or "more frequent shapes fill the cache"
        if captured is not None:
            self.implementation["step"] = "captured"
            return captured.compute(fed), captured.assign

        results, new_values = self._compute(fed)
        reason = reason or self._obstacle_in(results, new_values)
        if reason is None:
            self._warm[key] = threading.current_thread()
            if len(self._warm) > 64 * CAPTURES_PER_FUNCTION:
                del self._warm[next(iter(self._warm))]
        self.implementation["step"] = f"eager: {reason or 'first call with these shapes'}"
        return self._finish(results, new_values)

    def _signature(self, fed: Sequence[torch.Tensor]) -> Hashable:
        """All that a capture fixes: the shapes, the lengths and the variables' addresses."""
        return (
            *[x.shape for x in fed],
            *[fed[i].numpy().tobytes() for i in self._plan.length_inputs],
            *[storage.place for storage in self._storages.values()],
        )

    def _obstacle_in(self, results: Results, new_values: Sequence[torch.Tensor]) -> str | None:
        if results.is_ragged:
            return "ragged lengths"
        pairs = zip(self._assigned.values(), new_values, strict=True)
        resizes = any(storage.tensor.shape != new.shape for storage, new in pairs)
        return "a variable changes its shape" if resizes else None

    def _capture(self, key: Hashable, fed: Sequence[torch.Tensor]) -> CapturedStep | None:
        try:
            return self._captures.admit(key, functools.partial(self._record, key, fed))
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) and any(_caches):
                raise
            self._obstacle = f"capture failed ({str(error).splitlines()[0]})"
            warnings.warn(
                f"this step runs eagerly: {self._obstacle}", FallbackWarning, stacklevel=2
            )
            return None

    def _record(self, key: Hashable, fed: Sequence[torch.Tensor]) -> CapturedStep:
        if self._warm[key] is not threading.current_thread():
            # cuBLAS and cuDNN start up once in each thread, and cannot do so in a recording.
            self._compute(fed)
        assign = self._assign if self._assigned else None
        with flags.arithmetic(self._device, self._tf32):
            return CapturedStep(functools.partial(self._start, fed), assign, fed, self._device)

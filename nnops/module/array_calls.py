"""Calling an op on data: on NumPy arrays, compiling once, or on TensorFlow's tensors."""

import operator
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnops import backend as K
from nnops.errors import ShapeError
from nnops.graph import Spec, Tensor, as_tensor, make_placeholder
from nnops.graph.spec import as_array, as_dtype, common_shape, covers
from nnops.graph.traversal import leaves, map_leaves, map_tensors, tensors_in, with_tensors
from nnops.module import calling, generalizing, structure
from nnops.module.op import Op, Record, place
from nnops.module.signature import DATA_KEYWORDS, Arguments

_COMPILED_KEPT = 32


def _is_tensorflow(value: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(value, tf.Tensor | tf.Variable)


def _is_data(value: Any) -> bool:
    return isinstance(value, np.ndarray) or _is_tensorflow(value)


def _as_input(op: Op, value: Any) -> Any:
    """One array or tensor, or a structure of them if `op` takes several."""
    if isinstance(value, Tensor) or _is_data(value):
        return value
    if isinstance(value, dict):
        return {key: _one(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and value:
        first_input = op._record.input
        if tensors_in(value) or isinstance(first_input, list | tuple):
            return [_one(item) for item in value]
        if first_input is None and op._takes_many() and all(map(_is_data, value)):
            return list(value)
    return _one(value)


def _one(value: Any) -> Any:
    if tensors_in(value) or _is_data(value):
        return value
    array = as_array(value, what="the input")
    return np.asarray(value) if array.dtype.kind == "f" else array  # rounded once, further on


def _is_one_list(keyword: str, value: Any) -> bool:
    """Whether `value` spells one array. A `step_mask` may list a mask for each input instead."""
    if not isinstance(value, list | tuple):
        return False
    return keyword != "step_mask" or not any(x is None or getattr(x, "ndim", 0) > 1 for x in value)


def normalised(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    """The call, with all data as arrays. Floats take the dtypes that `op` was built for."""
    given = _as_input(op, args[0])
    built = [x.dtype if x.dtype.kind == "f" else None for x in tensors_in(op._record.input)]
    wanted = iter(built if len(built) == len(leaves(given)) else ())
    first = map_leaves(lambda value: _converted(value, next(wanted, None)), given)
    keywords = {
        name: _one(value) if name in DATA_KEYWORDS and _is_one_list(name, value) else value
        for name, value in kwargs.items()
        if value is not None or name not in DATA_KEYWORDS
    }
    floats = next((dtype for dtype in built if dtype is not None), None)
    floats = np.dtype(np.float64) if op._keeps_float64() else floats
    rest, keywords = map_leaves(
        lambda x: _converted(x, floats if getattr(x, "dtype", None) == "float64" else None),
        [list(args[1:]), keywords],
    )
    return [[first, *rest], keywords]


def _converted(value: Any, dtype: np.dtype | None) -> Any:
    return as_array(value, dtype, "the input") if isinstance(value, np.ndarray) else value


def _constant(op: Op, value: Any) -> Tensor:
    is_kept = op._keeps_float64() and isinstance(value, np.ndarray)
    return as_tensor(value, value.dtype if is_kept else None)


def dispatch(op: Op, args: Sequence[Any], kwargs: dict[str, Any], training: bool | None) -> Any:
    """Tensors give tensors, arrays give arrays, and TensorFlow's tensors give TensorFlow's."""
    record, x = op._record, args[0]
    form: object = None
    given = x if type(x) is list else [x]
    if not kwargs and len(args) == 1:
        # One frame of a stream takes less time than reading a call's arguments does.
        if type(x) is np.ndarray:
            form = x.shape, x.dtype, training
        elif all(type(part) is np.ndarray for part in given):
            form = [(part.shape, part.dtype) for part in given], training
    for compiled in record.compiled if form else ():
        if compiled.latest_form == form and compiled.is_current(record):
            if not calling.inside_op():
                return compiled.run(op, [[x], kwargs], [*given], training)
            break
    arguments = normalised(op, args, kwargs)
    if tensors_in(arguments) or calling.inside_op():
        args, kwargs = map_leaves(lambda x: _constant(op, x) if _is_data(x) else x, arguments)
        return calling.call(op, args, kwargs, training)

    data = [leaf for leaf in leaves(arguments) if _is_data(leaf)]
    compiled = _compiled_for(op, arguments, data, training)
    if any(map(_is_tensorflow, data)):
        from nnops.engines.tensorflow import call_program

        return compiled.arranged(call_program(compiled.function.program(), data))
    is_as_given = len(data) == len(given) and all(map(operator.is_, data, given))
    if form and is_as_given and compiled.function.training == training:
        compiled.latest_form = form
    outputs = compiled.run(op, arguments, data, training)
    if objection := compiled.objection:
        compiled.objection = None
        outcome = "It ran all the same, and the result is wrong if the graph relies on that size"
        warnings.warn(f"{objection}. {outcome}", RuntimeWarning, stacklevel=3)
    return outputs


@dataclass(eq=False)
class _Compiled:
    key: str
    function: K.Function
    outputs: Any
    below: list[Record]
    revision: int
    latest_form: object = None  # of a call with arrays that needed no conversion
    objection: str | None = None  # the op's, to sizes that it does not see once they are unknown

    def is_current(self, record: Record) -> bool:
        revision = record.revision
        for below in self.below:
            revision += below.revision
        return revision == self.revision

    def run(self, op: Op, arguments: Arguments, data: list[Any], training: bool | None) -> Any:
        try:
            return self.arranged(self.function._run(data))
        except ShapeError as error:
            with calling.trial():  # With every size known, the op itself can say what is wrong.
                _compile(op, on_placeholders(arguments), training)
            error.blame(place(op))
            raise

    def arranged(self, results: list[Any]) -> Any:
        is_one = isinstance(self.outputs, Tensor)
        return results[0] if is_one else with_tensors(self.outputs, results)

    def covers(self, specs: list[Spec], training: bool | None) -> bool:
        if self.function.training not in (training, K.is_training()):
            return False  # It holds one mode only, since the op's modes differ.
        pairs = zip(self.function.inputs, specs, strict=True)
        return all(covers(tensor.shape, spec.shape) for tensor, spec in pairs)


def _spec(value: Any) -> Spec:
    if isinstance(value, np.ndarray):
        return Spec(value.shape, value.dtype)
    if value.shape.rank is None:
        raise ShapeError("an op needs TensorFlow tensors of known rank; use tf.ensure_shape")
    return Spec(value.shape.as_list(), as_dtype(value.dtype))


def _compiled_for(
    op: Op, arguments: Arguments, data: list[Any], training: bool | None
) -> _Compiled:
    record, specs = op._record, list(map(_spec, data))
    kinds = iter([(len(spec.shape), spec.dtype.char) for spec in specs])
    key = repr((map_leaves(lambda x: next(kinds) if _is_data(x) else x, arguments), training))
    for compiled in record.compiled:
        if compiled.key == key and compiled.covers(specs, training) and compiled.is_current(record):
            return compiled

    def attempt(general: Arguments) -> tuple[K.Function, Any] | None:
        is_sound = general is any_batch or generalizing.keeps_meaning(op, general, exact)
        return _compile(op, general, training) if is_sound else None

    with calling.building:
        current = [compiled for compiled in record.compiled if compiled.is_current(record)]
        exact = on_placeholders(arguments)
        any_batch = generalizing.loosened(exact, lambda x: (0,))
        widened = [_widened(exact, c.function.inputs) for c in current if c.key == key][-1:]
        made = generalizing.most_general(attempt, [*widened, any_batch])
        function, outputs = made or _compile(op, exact, training)
        below = [member._record for member in structure.walk(op)[1:]]
        compiled = _Compiled(key, function, outputs, below, structure.revision(op))
        compiled.objection = _objection(op, exact, training) if widened else None
        record.compiled = [*current, compiled][-_COMPILED_KEPT:]  # the more specific come first
        return compiled


def _objection(op: Op, arguments: Arguments, training: bool | None) -> str | None:
    """Release 1 let a `Model` take other sizes than its own after a first call, so this warns."""
    try:
        calling.try_out(op, arguments, K.is_training() if training is None else training)
    except ShapeError as error:
        return str(error)
    return None


def _widened(arguments: Arguments, earlier: list[Tensor]) -> Arguments:
    """The call, with every size unknown that differs from an earlier call's."""
    shapes = (x.shape for x in earlier)
    return map_tensors(
        lambda x: make_placeholder(Spec(common_shape(next(shapes), x.shape), x.dtype)), arguments
    )


def on_placeholders(arguments: Arguments) -> Arguments:
    return map_leaves(lambda x: make_placeholder(_spec(x)) if _is_data(x) else x, arguments)


def _compile(op: Op, arguments: Arguments, training: bool | None) -> tuple[K.Function, Any]:
    args, kwargs = arguments
    try:
        outputs, _ = calling.evaluate(op, args, kwargs, training)
    except calling.ModesDiffer:
        training = K.is_training()
        outputs, _ = calling.evaluate(op, args, kwargs, training)
    return K.function(tensors_in(arguments), tensors_in(outputs), training=training), outputs

"""An op as a Keras layer. Importing this module imports Keras."""

import base64
from typing import Any, Self

import keras
import tensorflow as tf

from nnops import backend as K
from nnops.archive import deserialize, serialize
from nnops.engines.tensorflow import call_program
from nnops.errors import EngineError
from nnops.graph import Spec, Tensor, Variable, lower, make_placeholder
from nnops.graph.spec import as_dtype
from nnops.graph.traversal import leaves, map_leaves, tensors_in, with_tensors
from nnops.module import calling, structure
from nnops.module.penalties import weight_penalties
from nnops.ops import NNOps
from nnops.roles import RandomState, has_roles


class SharedVariable(keras.Variable):
    """A Keras variable on an nnops variable's own storage, so a change to either shows in both."""

    def __init__(self, variable: Variable, trainable: bool) -> None:
        self._storage = K.as_tf_variable(variable)
        name = (variable.name or "variable").replace("/", ".")
        super().__init__("zeros", tuple(variable.shape), variable.dtype.name, trainable, name=name)

    def _initialize_with_initializer(self, initializer: Any) -> None:
        # Keras has no public way to adopt a `tf.Variable`; its constructor copies the value.
        self._initialize(self._storage)


@keras.saving.register_keras_serializable("nnops")
class OpLayer(keras.layers.Layer):
    """See `as_keras_layer`. The op is `layer.op`."""

    autograph_info__ = None  # as on `NNOps`

    def __init__(self, op: NNOps, **settings: Any) -> None:
        if keras.backend.backend() != "tensorflow":
            raise EngineError(
                f"as_keras_layer needs KERAS_BACKEND=tensorflow, got {keras.backend.backend()}"
            )
        super().__init__(**{"autocast": False, "trainable": op.trainable, **settings})
        self.op = op
        self.shared: list[SharedVariable] = []
        if op.is_built:
            self.build(None)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # `build` is told only shapes, and an op also needs to know the dtypes.
        if not self.op.is_built:
            self.op(map_leaves(_stand_in, inputs))
        return super().__call__(inputs, *args, **kwargs)

    def build(self, input_shape: Any) -> None:
        if self.op.is_built and not self.shared:
            for variable in self.op.variables:
                if None not in variable.shape and not has_roles(variable, RandomState):
                    self.shared.append(SharedVariable(variable, variable.is_learned))

    def call(self, inputs: Any, training: bool | None = None, **kwargs: Any) -> Any:
        arguments = [[inputs], kwargs]
        symbolic = map_leaves(lambda x: _stand_in(x) if tf.is_tensor(x) else x, arguments)
        outputs, activity = calling.evaluate(self.op, symbolic[0], symbolic[1], bool(training))
        penalties = [term for op in structure.walk(self.op) for term in weight_penalties(op)]
        penalties += [term for _, term in activity.values()]
        wanted = [*tensors_in(outputs), *penalties]
        program = lower(tensors_in(symbolic), wanted, training=bool(training))
        values = iter(call_program(program, list(filter(tf.is_tensor, leaves(arguments)))))
        results = with_tensors(outputs, values)
        for penalty in values:
            self.add_loss(penalty)
        return results

    def get_config(self) -> dict[str, Any]:
        settings = {"name": self.name, "trainable": self.trainable}
        return {**settings, "op": base64.b64encode(serialize(self.op)).decode()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        settings = dict(config)
        return cls(deserialize(base64.b64decode(settings.pop("op"))), **settings)


def _stand_in(x: Any) -> Tensor:
    dtype = as_dtype(x.dtype)
    is_array = not tf.is_tensor(x) and dtype.kind == "f"  # NumPy's float64 means `floatX`
    return make_placeholder(Spec(tuple(x.shape), as_dtype(None) if is_array else dtype))

"""`NNOps`, the base of every op."""

import copy
from typing import Any, Self, cast

from numpy.typing import ArrayLike

from nnops.errors import ArgumentError, DTypeError, UnsupportedError
from nnops.graph import Tensor, Variable
from nnops.graph.arguments import capture
from nnops.graph.traversal import map_tensors
from nnops.module import array_calls, calling, configs, penalties, registry, state, structure
from nnops.module import summary as summaries
from nnops.module.op import Op, Record, place, type_name
from nnops.module.parameters import Config, check_replaceable, is_freezable, replace_parameter
from nnops.module.penalties import Regularizer, regularize
from nnops.module.signature import Arguments
from nnops.roles import Parameter, add_roles, has_roles


class NNOps(Op):
    """The base class of every op: a function of tensors that owns its parameters.

    A subclass keeps its settings in `__init__`, makes its parameters in `_initialize(self)`, which
    runs at the first call, and computes its output in `_apply(self, X, ...)`.

    Args:
        name: A label for errors and summaries, kept as `op.name`. It need not be unique. `None`
            means the class's name.
        W_regularizer: A penalty on the op's own weights.
        b_regularizer: A penalty on the op's own biases.
        activity_regularizer: A penalty on the op's output.
    """

    # Keeps `tf.function` from rewriting the library's source, which takes seconds and warns.
    autograph_info__ = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        op = super().__new__(cls)
        vars(op).update(_record=Record(capture(cls, args, kwargs)), name=cls.__name__)
        return op

    def __init__(
        self,
        name: str | None = None,
        *,
        W_regularizer: Regularizer = None,
        b_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
    ) -> None:
        if name is not None and (not isinstance(name, str) or not name):
            raise ArgumentError(f"an op's name must be a non-empty string, got {name!r}")
        self.name = name or type_name(self)
        regularize(self, W=W_regularizer, b=b_regularizer, activity=activity_regularizer)

    def __call__(self, X: Any, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        """Apply the op, and build it if this is its first call.

        Tensors give tensors, NumPy arrays give arrays, and TensorFlow's tensors give TensorFlow's.

        Args:
            X: The input. An op that has several takes a list or a dict.
            *args: Further inputs, such as an attention's memory.
            training: `True` or `False` fixes the mode for this call. With `None`, the mode is
                chosen by `K.function(training=...)` or `K.set_training`.
            **kwargs: The op's own keywords, such as `lengths`. Every op takes `step_mask`.
        """
        return array_calls.dispatch(self, (X, *args), kwargs, training)

    @property
    def config(self) -> Config:
        """The op's own parameters, as a mapping by name. Its `create_params` makes them.

        Each parameter is also an attribute of the op, such as `dense.W`.
        """
        return Config(self)

    @property
    def input_shape(self) -> Any:
        """The shape of the first call's input (a list for several), or `None` before that call."""
        return map_tensors(lambda tensor: tensor.shape, self._record.input)

    @property
    def output_shape(self) -> Any:
        """The shape of the first call's output, or `None` before that call."""
        return map_tensors(lambda tensor: tensor.shape, self._record.output)

    @property
    def children(self) -> list["NNOps"]:
        """The ops that this op calls or holds in its attributes, directly or in lists and dicts."""
        return cast("list[NNOps]", structure.children(self))

    @property
    def variables(self) -> list[Variable]:
        """The parameters and state of this op and all below it, each once, in a stable order."""
        return structure.all_variables(self)

    @property
    def parameters(self) -> list[Variable]:
        """Those of `variables` that have a `Parameter` role, whether or not they are frozen."""
        return [variable for variable in self.variables if has_roles(variable, Parameter)]

    @property
    def trainable_parameters(self) -> list[Variable]:
        """Those of `parameters` that are not frozen."""
        return [parameter for parameter in self.parameters if parameter.is_learned]

    @property
    def trainable(self) -> bool:
        """Whether the op learns, which it does by default.

        Setting it freezes or unfreezes this op and all below it. That holds for functions that are
        made afterwards, and is saved with the op.
        """
        return self._record.trainable

    @trainable.setter
    def trainable(self, flag: bool) -> None:
        for op in structure.walk(self):
            op._record.trainable = bool(flag)
            op._record.revision += 1
        for variable in filter(is_freezable, self.variables):
            variable.trainable = bool(flag)

    @property
    def losses(self) -> list[Tensor]:
        """A scalar tensor for each regularizer of this op and all below it.

        An activity penalty is divided by the batch size, and belongs to the op's latest call on
        tensors. So read `losses` after the call that you train on.
        """
        terms = []
        for op in structure.walk(self):
            terms += penalties.weight_penalties(op)
            if op.activity_regularizer is not None and op._record.activity is not None:
                terms.append(op._record.activity)
        return terms

    def reset_states(self, rows: ArrayLike | None = None) -> None:
        """Forget the state that this op, and all below it, carry from one call to the next.

        Args:
            rows: The indices of the batch's rows to reset. `None` resets them all, after which the
                batch size may change.
        """
        state.reset(self.variables, rows, place(self))

    @property
    def T(self) -> "NNOps":
        """The transposed op, which maps this op's output shape back to its input shape.

        Its weights are tied to this op's. You can ask for it before this op is built, as long as
        this op is called first. An op that has no transpose raises `UnsupportedError`.
        """
        record = self._record
        if record.transposed is None:
            waits = not self.is_built and type(self)._transpose is not Op._transpose
            record.transposed = registry.make("Transposed", self) if waits else self._transpose()
        return record.transposed

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments as JSON-ready data, for `N.from_config`.

        A variable among the arguments is stored by value. So tied weights stay tied only if `T` was
        asked for before the op was built.
        """
        return configs.get_config(self)

    def summary(self) -> str:
        """Print and return a table of the ops, with their shapes, roles and parameter counts.

        A notebook displays an op as the same table.
        """
        print(text := summaries.table(self))
        return summaries.Printed(text)

    def _try_out(self, arguments: Arguments, training: bool) -> None:
        calling.try_out(self, arguments, training)

    def _repr_html_(self) -> str:
        return summaries.html_table(self)

    def __repr__(self) -> str:
        return summaries.one_line(self)

    def __getattr__(self, name: str) -> Any:
        # Parameters are looked up last, so no name in a file can hide a method.
        record = vars(self).get("_record")
        if record is not None and name in record.params:
            return record.params[name]
        if isinstance(member := getattr(type(self), name, None), property):
            return member.__get__(self)  # It raised an AttributeError of its own; let that out.
        owner = type(self).__name__ if record is None else type_name(self)
        hint = "" if record is None or self.is_built else " (parameters are made at the first call)"
        raise AttributeError(f"{owner} has no attribute {name!r}{hint}")

    def __setattr__(self, name: str, value: Any) -> None:
        record = self._record
        if record.slots is not None and name != "name" and not hasattr(NNOps, name):
            check_replaceable(self, name)
        record.revision += 1
        if name in record.params:
            replace_parameter(self, name, value)
            return
        if isinstance(member := getattr(type(self), name, None), property) and not member.fset:
            raise UnsupportedError(
                f"cannot set {type_name(self)}.{name}: the op provides that itself; "
                "choose another name"
            )
        if name in record.arguments and (registry.is_built_in(self) or _is_edit(self, name)):
            record.arguments[name] = value  # so a saved config is never stale
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._record.params]

    def __getstate__(self) -> dict[str, Any]:
        spent = configs.spent_initializers(self, only_functions=True)
        record = copy.copy(self._record)
        kept = {key: spent[key] for key in spent if vars(self).get(key) is record.arguments[key]}
        record.arguments = record.arguments | spent
        return vars(self) | kept | {"_record": record}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An earlier release's pickle lacks the arguments that were added since.
        vars(self).update(registry.added_arguments(type(self)) | state)
        for key, old in registry.entry_of(type(self)).added.items():
            self._record.arguments.setdefault(key, old)


def _is_edit(op: Op, name: str) -> bool:
    """Whether a subclass kept this argument as it came, and it is now set from outside."""
    is_outside = op.is_built and not calling.inside_op()
    return is_outside and name in vars(op) and vars(op)[name] is op._record.arguments[name]


def add_trainable_weights(op: NNOps, *variables: Variable | list[Variable]) -> NNOps:
    """Make variables that were created elsewhere part of `op`, and return `op`.

    They get the `Parameter` role, and are listed, trained, frozen and saved with the op.
    """
    listed = [v for item in variables for v in (item if isinstance(item, list | tuple) else [item])]
    if not isinstance(op, NNOps) or not all(isinstance(v, Variable) for v in listed):
        raise DTypeError(f"add_trainable_weights takes an op and variables, got {op!r}, {listed}")
    for variable in listed:
        add_roles(variable, Parameter).trainable &= op.trainable
    op._record.attached = list(dict.fromkeys([*op._record.attached, *listed]))
    return op

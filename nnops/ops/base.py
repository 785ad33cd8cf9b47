"""`NNOps`, the base of every op."""

from typing import Any, Self

from nnops import backend as K
from nnops.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from nnops.graph import Tensor, Variable
from nnops.graph.arguments import capture, construct, defaults
from nnops.graph.traversal import map_tensors
from nnops.ops import calling, carried, data_calls, penalties, structure
from nnops.ops.record import HasRecord, Record, is_built_in
from nnops.ops.registry import Config, is_freezable, replace_parameter
from nnops.roles import Parameter, add_roles, has_roles

_UNSET = {"name": ["None"], "activation": ["linear"]}  # other spellings of these defaults


class NNOps(HasRecord):
    """A function of tensors that owns parameters.

    A subclass writes `__init__`, whose arguments are captured as its config; `_initialize`, which
    runs once, at the first call, with `self.input_shape` known; and `_apply`. If `_apply` has a
    `training` argument it always receives `True` or `False`.

    Ops held in attributes, or in lists and dicts there, are its children.
    """

    W_regularizer: Any = None
    R_regularizer: Any = None
    b_regularizer: Any = None
    activity_regularizer: Any = None

    name: str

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
        W_regularizer: Any = None,
        b_regularizer: Any = None,
        activity_regularizer: Any = None,
    ) -> None:
        from nnops.ops.functions import as_regularizer

        if name is not None and (not isinstance(name, str) or not name):
            raise ArgumentError(f"an op's name must be a non-empty string, got {name!r}")
        self.name = name or self._type_name
        self.W_regularizer = as_regularizer(W_regularizer)
        self.b_regularizer = as_regularizer(b_regularizer)
        self.activity_regularizer = as_regularizer(activity_regularizer)

    def _initialize(self) -> None:
        """Make the parameters, with `self.config.create_params`."""

    def _apply(self, X: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{self._type_name} must define _apply")

    def __call__(self, X: Any, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        """Tensors give tensors; arrays give arrays. `training` pins the mode for this call."""
        given = {name: value for name, value in kwargs.items() if not self._is_unset(name, value)}
        return data_calls.dispatch(self, (X, *args), given, training)

    @property
    def config(self) -> Config:
        """The registry of this op's own parameters."""
        return Config(self)

    @property
    def is_built(self) -> bool:
        return self._record.input is not None

    @property
    def input_shape(self) -> Any:
        """The shape of the first call's input (a list for several), or `None` before it."""
        return map_tensors(lambda tensor: tensor.shape, self._record.input)

    @property
    def output_shape(self) -> Any:
        """The shape of the first call's output, or `None` before it."""
        return map_tensors(lambda tensor: tensor.shape, self._record.output)

    @property
    def children(self) -> list["NNOps"]:
        return structure.children(self)

    @property
    def variables(self) -> list[Variable]:
        """Parameters and state, children's included, each once and in a stable order."""
        return structure.all_variables(self)

    @property
    def parameters(self) -> list[Variable]:
        return [variable for variable in self.variables if has_roles(variable, Parameter)]

    @property
    def trainable_parameters(self) -> list[Variable]:
        return [parameter for parameter in self.parameters if parameter.is_learned]

    @property
    def trainable(self) -> bool:
        """Setting it freezes or unfreezes this op and all below it, for functions made later."""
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
        """A term for each regularizer here and below. Activity terms are the latest call's."""
        terms = []
        for op in structure.walk(self):
            terms += op._weight_penalties()
            if op.activity_regularizer is not None and op._record.activity is not None:
                terms.append(op._record.activity)
        return terms

    def reset_states(self, rows: Any = None) -> None:
        """Forget the carried state of every stateful op here and below, or of some rows."""
        carried.reset(self.variables, rows, self._place())

    @property
    def T(self) -> "NNOps":
        """The transposed op, with tied weights. Before this op is built, it waits for that."""
        from nnops.ops.transposed import transpose_of

        return transpose_of(self)

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments as JSON-ready data, for `N.from_config`."""
        from nnops.ops.configs import get_config

        return get_config(self)

    def summary(self) -> str:
        """Print, and return, a table of ops, shapes, roles and parameter counts."""
        from nnops.ops.summary import table

        print(text := table(self))
        return text

    # What follows is for the library's own ops to override.

    @property
    def _type_name(self) -> str:
        return type(self).__name__

    def _attributes(self) -> dict[str, Any]:
        """Where children and variables are looked for."""
        return vars(self)

    def _place(self) -> str:
        return self.name if self.name == self._type_name else f"{self.name} ({self._type_name})"

    def _call_on_tensors(self, args: Any, kwargs: dict[str, Any], training: bool | None) -> Any:
        return calling.call(self, args, kwargs, training)

    def _call_target(self) -> Any:
        """The function whose parameters a call fills."""
        return self._apply

    def _keywords(self) -> tuple[set[str], bool]:
        """The keywords that a call takes, and whether it takes any other too."""
        return calling.keywords_of(self._apply)

    def _accepts(self, keyword: str) -> bool:
        named, takes_any = self._keywords()
        return takes_any or keyword in named

    def _is_unset(self, keyword: str, value: Any) -> bool:
        return value is None and keyword in calling.DATA_KEYWORDS

    def _takes_mode(self) -> bool:
        return "training" in self._keywords()[0]

    def _takes_many(self) -> bool:
        """Whether the input may be a list of tensors."""
        return not is_built_in(self)

    def _runs_user_code(self) -> bool:
        return not is_built_in(self)

    def _batch_size(self, output: Tensor) -> Any:
        return K.shape(output)[0] if output.ndim else 1

    def _state_outputs(self) -> int:
        """How many of the last outputs are recurrent states, which have the batch on axis 1."""
        return 0

    def _check_replaceable(self, name: str) -> None:
        """Raise if the op would ignore a new value for this attribute or parameter."""

    def _weight_penalties(self) -> list[Tensor]:
        return penalties.weight_penalties(self)

    def _transpose(self) -> "NNOps":
        """The transpose of this op, which is built."""
        raise UnsupportedError(f"{self._place()} has no transpose")

    def _arguments(self) -> dict[str, Any]:
        """The config that files and `get_config` store."""
        return dict(self._record.arguments)

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        return construct(cls, arguments)

    def _expect(self, X: Tensor, rank: int | None = None, features: int | None = None) -> None:
        """Check the input's rank (by default, that it has an axis) and its last axis."""
        if X.ndim != rank if rank is not None else not X.ndim:
            raise ShapeError(f"expects an input of rank {rank or '1 or more'}, got shape {X.shape}")
        if features is not None and X.shape[-1] not in (features, None):
            raise ShapeError(f"expects {features} input features, got shape {X.shape}")

    def _features(self, rank: int | None = None) -> int:
        """For `_initialize`: the size of the input's last axis, which must be known."""
        self._expect(self._record.input, rank)
        if not self.input_shape[-1]:
            raise ShapeError(f"needs a known, non-empty last axis, got shape {self.input_shape}")
        return self.input_shape[-1]

    def __getattr__(self, name: str) -> Any:
        # Parameters are looked up last, so no name in a file can hide a method.
        record = vars(self).get("_record")
        if record is not None and name in record.params:
            return record.params[name]
        if isinstance(member := getattr(type(self), name, None), property):
            return member.__get__(self)  # It raised an AttributeError of its own; let that out.
        hint = "" if record is None or self.is_built else " (parameters are made at the first call)"
        raise AttributeError(f"{self._type_name} has no attribute {name!r}{hint}")

    def __setattr__(self, name: str, value: Any) -> None:
        record = self._record
        self._check_replaceable(name)
        record.revision += 1
        if name in record.params:
            replace_parameter(self, name, value)
            return
        if isinstance(member := getattr(type(self), name, None), property) and not member.fset:
            raise UnsupportedError(
                f"cannot set {self._type_name}.{name}: the op provides that itself; "
                "choose another name"
            )
        if name in record.arguments and (is_built_in(self) or self._is_edit_of_argument(name)):
            record.arguments[name] = value  # so a saved config is never stale
        super().__setattr__(name, value)

    def _is_edit_of_argument(self, name: str) -> bool:
        """Whether a subclass kept this argument as it came, and it is now set from outside."""
        is_outside = self.is_built and not calling.inside_op()
        return (
            is_outside and name in vars(self) and vars(self)[name] is self._record.arguments[name]
        )

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._record.params]

    def __getstate__(self) -> dict[str, Any]:
        from nnops.ops.configs import copyable_state

        return copyable_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        inherited = [cls for cls in type(self).__mro__ if issubclass(cls, NNOps)][::-1]
        usual = {key: value for cls in inherited for key, value in defaults(cls).items()}
        usual["name"] = self._type_name
        shown = [
            f"{key}={_brief(value)}"
            for key, value in sorted(self._record.arguments.items(), key=lambda a: a[0] in usual)
            if key not in usual or _brief(value) not in (_brief(usual[key]), *_UNSET.get(key, ()))
        ]
        return f"{self._type_name}({', '.join(shown)})"


def _brief(value: Any) -> str:
    if isinstance(value, list | tuple) and len(value) > 8:
        return f"[{_brief(value[0])}, ... {len(value) - 1} more]"
    if getattr(value, "ndim", 0) and not isinstance(value, Tensor):
        return f"<array {value.shape}>"
    return value.__name__ if callable(value) and hasattr(value, "__name__") else repr(value)


def add_trainable_weights(op: NNOps, *variables: Any) -> NNOps:
    """Make variables from elsewhere part of `op`: listed, trained, frozen and saved with it."""
    listed = [v for item in variables for v in (item if isinstance(item, list | tuple) else [item])]
    if not isinstance(op, NNOps) or not all(isinstance(v, Variable) for v in listed):
        raise DTypeError(f"add_trainable_weights takes an op and variables, got {op!r}, {listed}")
    for variable in listed:
        add_roles(variable, Parameter).trainable &= op.trainable
        if variable not in op._record.attached:
            op._record.attached.append(variable)
    return op

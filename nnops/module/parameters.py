"""`op.config`: the one place where an op's parameters are made."""

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnops import backend as K
from nnops import roles as R
from nnops.backend import initializers
from nnops.backend.state import scoped
from nnops.errors import ArchiveError, ArgumentError, DTypeError, ShapeError, UnsupportedError
from nnops.graph import Spec, Tensor, Variable
from nnops.graph.spec import as_dtype, compatible, covers
from nnops.graph.traversal import tensors_in
from nnops.module.op import Op, place
from nnops.roles import Role, Roles, add_roles, as_roles, has_roles
from nnops.validate import is_integer

Init = ArrayLike | Tensor | Callable[..., Any] | Sequence[Any]
Given = TypeVar("Given", bound=Init | None)


class Config(Mapping[str, Tensor]):
    """An op's parameters by name, in the order they were made."""

    def __init__(self, op: Op) -> None:
        self._op = op

    def __getitem__(self, name: str) -> Tensor:
        return self._op._record.params[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._op._record.params)

    def __len__(self) -> int:
        return len(self._op._record.params)

    def __repr__(self) -> str:
        return f"Config({dict(self)})"

    def create_params(
        self,
        spec: Init,
        shape: int | Sequence[int | None],
        name: str,
        nnops: Op | None = None,
        roles: Roles = (),
        nb_params: int = 1,
        dtype: DTypeLike | None = None,
    ) -> Tensor:
        """Make a parameter, register it with its op, and set it as `op.<name>`.

        Using a name again replaces that parameter, and so does assigning a tensor to `op.<name>`.
        To change only the value, use `K.set_value`.

        Args:
            spec: A number fills the parameter, and an array is copied. An initializer, its name or
                any function of the shape is called, and a Keras initializer gets a new seed each
                time. A variable is shared. An expression such as `other.W.T` gives a tied
                parameter, which gets no roles, and of which only the rank is checked.
            shape: The parameter's shape. Every size must be known.
            name: Its key in `op.config`, and the name of the attribute.
            nnops: The op that owns it. `None` means the op whose `config` this is.
            roles: One or several of `K.role`. The default is `Parameter`, unless `spec` is a
                variable that has roles already.
            nb_params: Join this many values of `shape` on the last axis. `spec` may then be a list
                with one entry for each, and variables are copied, not shared.
            dtype: `None` means the dtype of the op's float input, or else the `floatX` setting.
        """
        op = self._op if nnops is None else nnops
        _check_name(op, name)
        check_replaceable(op, name)
        sizes: tuple[Any, ...] = tuple(shape) if isinstance(shape, list | tuple) else (shape,)
        if not all(is_integer(size) and size > 0 for size in sizes):
            raise ShapeError.of_op(f"needs positive, known sizes for {name}, got shape {sizes}")
        if not is_integer(nb_params) or nb_params < 1 or (nb_params > 1 and not sizes):
            raise ArgumentError(f"cannot join nb_params={nb_params!r} of shape {sizes} for {name}")
        sizes = tuple(map(int, sizes))
        joined = (*sizes[:-1], sizes[-1] * nb_params) if sizes else ()
        parameter = _saved(op, name, joined)
        if parameter is None:
            floats = (x.dtype for x in tensors_in(op._record.input) if x.dtype.kind == "f")
            chosen = as_dtype(next(floats, None) if dtype is None else dtype)
            maker = _Maker(op, name, sizes, as_roles(roles), chosen)
            parameter = maker.one(spec) if nb_params == 1 else maker.joined(spec, nb_params)
        return _register(op, name, parameter)


def check_init(value: Given, what: str, optional: bool = False) -> Given:
    """Something that `create_params` takes. Its shape is checked when the op is built."""
    is_data = isinstance(value, numbers.Real | list | tuple | Tensor) or hasattr(value, "__array__")
    if isinstance(value, str):
        initializers.named(value)
    elif not (is_data or callable(value) or (optional and value is None)):
        raise ArgumentError(
            f"{what} must be a number, an array, an initializer or a tensor, got {value!r}"
        )
    return value


def check_replaceable(op: Op, name: str) -> None:
    """An op that runs a saved trace would ignore a new value for what the trace has used."""
    record = op._record
    if record.slots is None or not op.is_built:
        return
    held = (path.partition("/")[0] for path in record.slots)
    if name in record.params or name in record.arguments or name in held:
        raise UnsupportedError(
            f"{place(op)} runs a saved trace, in which {name} is fixed; change values with "
            "K.set_value, or load it with classes="
        )


def create_state(op: Op, name: str, spec: Spec, role: type[Role]) -> Tensor:
    """A zeroed variable whose axes of unknown size start empty."""
    state = _saved(op, name, spec.shape)
    if state is None:
        empty = np.zeros([size or 0 for size in spec.shape], spec.dtype)
        state = add_roles(Variable(empty, spec, scoped(f"{op.name}/{name}")), role)
    return _register(op, name, state)


def replace_parameter(op: Op, name: str, value: object) -> None:
    """`op.<name> = value`. A variable with no role takes those of the one that it replaces."""
    if not isinstance(value, Tensor):  # The op would use it, but no file or optimizer would see it.
        raise DTypeError(
            f"{place(op)} needs a tensor for its parameter {name}, got {type(value).__name__}; "
            f"change the value with K.set_value(op.{name}, value)"
        )
    if isinstance(value, Variable) and not value.roles:
        _tagged(op, value, op._record.params[name].roles)
    _register(op, name, value)


def _tagged(op: Op, variable: Variable, roles: tuple[type[Role], ...]) -> Variable:
    add_roles(variable, roles or variable.roles or R.Parameter)
    if not op._record.trainable and is_freezable(variable):
        variable.trainable = False
    return variable


def is_freezable(variable: Variable) -> bool:
    """Freezing stops learning, which batch statistics are part of. Other state keeps moving."""
    return not has_roles(variable, R.State) or has_roles(variable, R.BatchNormStatistic)


def _check_name(op: object, name: str) -> None:
    if not isinstance(op, Op):
        raise DTypeError(f"a parameter's owner must be an op, got {type(op).__name__}")
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"a parameter needs a name, got {name!r}")
    if name in ("name", "_record") or getattr(type(op), name, None) is not None:
        raise ArgumentError(f"cannot name a parameter {name!r}: the op uses that name itself")


def _saved(op: Op, name: str, shape: Sequence[int | None]) -> Tensor | None:
    """While `op` is being loaded, the parameter that the file holds. Nothing is allocated."""
    saved = op._record.saved_params
    if saved is None:
        return None
    # A variable that left a size unknown could hold less than the config asks for.
    fits = covers if isinstance(saved.get(name), Variable) else compatible
    if name not in saved or not fits(shape, saved[name].shape):
        found = f"shape {saved[name].shape}" if name in saved else "none"
        raise ArchiveError.of_op(
            f"needs {name} of shape {tuple(shape)}, but the file holds {found}"
        )
    return saved[name]


def _register(op: Op, name: str, parameter: Tensor) -> Tensor:
    vars(op).pop(name, None)  # `NNOps.__getattr__` now finds it
    op._record.params[name] = parameter
    op._record.revision += 1
    return parameter


@dataclass
class _Maker:
    op: Op
    name: str
    shape: tuple[int, ...]
    roles: tuple[type[Role], ...]
    dtype: np.dtype

    def one(self, spec: Any) -> Tensor:
        value = self._resolve(spec)
        if isinstance(value, Variable):
            return _tagged(self.op, value, self.roles)
        if isinstance(value, Tensor):
            return value
        made = self._variable(value)
        if isinstance(spec, int | float) or initializers.is_built_in(spec):
            made.initial = spec
        return made

    def joined(self, spec: Any, count: int) -> Tensor:
        specs = list(spec) if isinstance(spec, list | tuple) else [spec] * count
        if len(specs) != count:
            raise ArgumentError.of_op(f"needs {count} specs for {self.name}, got {len(specs)}")
        values = [self._resolve(item) for item in specs]
        values = [value.read() if isinstance(value, Variable) else value for value in values]
        if not tensors_in(values):
            return self._variable(np.concatenate(values, axis=-1))
        parts = [value if isinstance(value, Tensor) else self._variable(value) for value in values]
        return K.concatenate(parts, axis=-1)

    def _resolve(self, spec: Any) -> Any:
        """A new array, or the checked variable or expression."""
        if not isinstance(spec, Tensor):
            return initializers.draw(spec, self.shape, self.dtype, self.name)
        if spec.ndim != len(self.shape) or (
            isinstance(spec, Variable) and spec.shape != self.shape
        ):
            raise ShapeError.of_op(f"expects {self.name} of shape {self.shape}, got {spec!r}")
        return spec

    def _variable(self, value: np.ndarray) -> Variable:
        name = scoped(f"{self.op.name}/{self.name}")
        return _tagged(self.op, Variable(value, Spec(value.shape, value.dtype), name), self.roles)

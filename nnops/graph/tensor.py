"""The symbolic tensor: an immutable node with a static shape and a dtype."""

from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NoReturn

import numpy as np

from nnops.errors import DTypeError, ShapeError
from nnops.graph.sizes import Dim, Size, known
from nnops.graph.spec import BOOL, Shape, Spec, may_hold_sizes
from nnops.roles import Role

_NO_ATTRS: Mapping[str, Any] = MappingProxyType({})


def _compose() -> Any:
    # The operators are built from primitives, which are themselves defined on `Tensor`.
    from nnops.graph import compose

    return compose


def _backend() -> Any:
    from nnops import backend

    return backend


def _reduction(name: str) -> Callable[..., "Tensor"]:
    def method(self: "Tensor", axis: Any = None, keepdims: bool = False) -> "Tensor":
        return getattr(_backend(), name)(self, axis, keepdims)

    method.__doc__ = f"`K.{name}` of this tensor."
    return method


def _is_one_size(value: object) -> bool:
    return not isinstance(value, list | tuple) and getattr(value, "ndim", 0) == 0


def _operator(primitive: str, reflected: bool = False) -> Callable[["Tensor", Any], "Tensor"]:
    def method(self: "Tensor", other: Any) -> "Tensor":
        return _compose().binary(primitive, *((other, self) if reflected else (self, other)))

    return method


def _identified(spec: Spec) -> Spec:
    return Spec([Size.unknown() if n is None else n for n in spec.shape], spec.dtype)


class Tensor:
    """An immutable symbolic value, with a dtype and a static shape.

    Tensors come from `K.placeholder`, `K.constant`, `K.variable` and any function of them. Do not
    call the constructor. A tensor has no value until a function runs it, and `repr` never computes.

    It has NumPy's operators and indexing, but an array may index only one axis at a time. `sum`,
    `mean`, `max` and `min` are also methods, which take `axis` and `keepdims`. `a == b` compares
    elements, but its truth value is `a is b`, so tensors can be dictionary keys and be looked for
    in lists. Any other tensor has no truth value.

    Attributes:
        shape (Shape): A tuple of sizes, with `None` for an axis of any size. Like TensorFlow's
            shapes, it has `as_list()` and `ndims`.
        dtype (numpy.dtype): The element type.
        name (str | None): The name that it was given, if any.
    """

    __slots__ = (
        "__dict__",  # Keras hangs attributes on the tensors that pass through it
        "__weakref__",
        "attrs",
        "compiled",
        "dtype",
        "inputs",
        "name",
        "origin",
        "parts",
        "primitive",
        "roles",
        "shape",
        "sizes",
        "symbolic",
    )

    # NumPy defers `array * tensor` to the tensor's reflected operator.
    __array_ufunc__ = None
    on_tensorflow_use: ClassVar[Callable[[], None]] = staticmethod(lambda: None)

    def __init__(
        self,
        primitive: str,
        inputs: tuple["Tensor", ...],
        attrs: Mapping[str, Any] | None,
        spec: Spec | list[Spec],
        name: str | None = None,
    ) -> None:
        self.primitive = primitive
        self.inputs = inputs
        self.attrs = attrs or _NO_ATTRS
        # A primitive with several results gives a node whose `parts` describe them.
        self.parts = tuple(map(_identified, spec)) if isinstance(spec, list) else None
        sizes, dtype = ((), BOOL) if isinstance(spec, list) else _identified(spec)
        self.sizes: tuple[Dim, ...] = tuple(sizes)  # with an identity for each unknown size
        self.shape = Shape(map(known, sizes))
        self.dtype: np.dtype = dtype
        self.symbolic: np.ndarray | None = None  # the same for a short integer tensor's entries
        if may_hold_sizes(self.shape, dtype):
            if primitive == "constant":
                self.symbolic = self.attrs["value"].astype(object)
            elif not sizes:
                self.symbolic = np.array(Size.unknown(from_data=True), object)
        self.name = name
        self.roles: tuple[type[Role], ...] = ()
        self.origin: Any = None  # the op call that returned this tensor, if any
        self.compiled: Any = None  # the functions that `K.eval` made for it

    @property
    def spec(self) -> Spec:
        """The shape and the dtype, as a pair."""
        return Spec(self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def T(self) -> "Tensor":
        """The tensor with its axes reversed."""
        return _compose().transpose(self)

    def get_shape(self) -> Shape:
        """`shape`, under TensorFlow's name."""
        return self.shape

    def reshape(self, *shape: Any) -> "Tensor":
        """`K.reshape`, with the sizes given one after another or as one list."""
        is_listed = len(shape) == 1 and not _is_one_size(shape[0])
        return _backend().reshape(self, shape[0] if is_listed else shape)

    def astype(self, dtype: Any) -> "Tensor":
        """The tensor in another dtype, as `K.cast` gives it."""
        return _compose().cast(self, dtype)

    sum, mean, max, min = map(_reduction, ("sum", "mean", "max", "min"))

    def numpy(self) -> np.ndarray:
        """The present value of a tensor that needs no feed, as `K.eval` gives it."""
        return np.array(_backend().eval(self))

    def item(self) -> bool | int | float:
        """`numpy()` of a tensor with one element, as a Python number."""
        if (value := self.numpy()).size != 1:
            raise ShapeError(
                f"item() needs one element, and {self!r} has {value.size}; use numpy()"
            )
        return value.item()

    def __repr__(self) -> str:
        label = self.primitive if self.name is None else f"{self.primitive} {self.name!r}"
        return f"<{label} {tuple(self.shape)} {self.dtype}>"

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)

    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Any:
        return _Comparison(self, other, True) if isinstance(other, _OPERANDS) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return _Comparison(self, other, False) if isinstance(other, _OPERANDS) else NotImplemented

    def __xor__(self, other: Any) -> "Tensor":
        return (self | other) & ~(self & other)

    __rxor__ = __xor__

    def __pow__(self, other: Any) -> "Tensor":
        return _compose().power(self, other)

    def __rpow__(self, other: Any) -> "Tensor":
        return _compose().power(other, self)

    def __matmul__(self, other: Any) -> "Tensor":
        return _compose().matmul(self, other)

    def __rmatmul__(self, other: Any) -> "Tensor":
        return _compose().matmul(other, self)

    def __pos__(self) -> "Tensor":
        return self

    def __neg__(self) -> "Tensor":
        return _compose().unary("negative", self)

    def __abs__(self) -> "Tensor":
        return _compose().unary("abs", self)

    def __invert__(self) -> "Tensor":
        return _compose().unary("not", self)

    def __getitem__(self, index: Any) -> "Tensor":
        return _compose().getitem(self, index)

    def __iter__(self) -> Iterator["Tensor"]:
        if not self.shape or self.shape[0] is None:
            raise ShapeError(f"cannot iterate over {self!r}: its first axis has no known size")
        return (self[row] for row in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        raise DTypeError(f"{self!r} is symbolic and has no truth value; choose with K.where")

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        # If this worked, `tf.norm(w)` would silently become a constant.
        Tensor.on_tensorflow_use()
        raise DTypeError(f"{self!r} is symbolic; get its value with K.eval or K.get_value")

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> NoReturn:
        # TensorFlow answers a TypeError by asking its dispatchers, and ours is now among them.
        Tensor.on_tensorflow_use()
        raise DTypeError(f"this TensorFlow function cannot take the symbolic {self!r}")

    def __copy__(self) -> "Tensor":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        parts = [Spec(Shape(map(known, sizes)), dtype) for sizes, dtype in self.parts or ()]
        spec = self.spec if self.parts is None else parts
        arguments = (self.primitive, self.inputs, dict(self.attrs), spec, self.name)
        return Tensor, arguments, (None, {"roles": self.roles, "origin": self.origin})


_OPERANDS = (Tensor, int, float, list, np.ndarray, np.number, np.bool_)


class _Comparison(Tensor):
    """`a == b` or `a != b`. Most come from a search of a list, so the node is made at first use."""

    __slots__ = ("_pending", "_truth")

    def __init__(self, a: Tensor, b: Any, equal: bool) -> None:
        self._pending = a, (b.copy() if isinstance(b, list | np.ndarray) else b), equal
        self._truth = (a is b) == equal

    def __bool__(self) -> bool:  # type: ignore[override]
        return self._truth

    def __getattr__(self, name: str) -> Any:
        if name not in Tensor.__slots__:
            raise AttributeError(f"a tensor has no attribute {name!r}")
        a, b, equal = self._pending
        node = _compose().binary("equal", a, b)
        node = node if equal else ~node
        super().__init__(node.primitive, node.inputs, node.attrs, Spec(node.sizes, node.dtype))
        return getattr(self, name)

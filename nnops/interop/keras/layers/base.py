"""What every converted layer has: checked settings, weights, ops and a way with masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, dataclass_transform

import numpy as np

from nnops import backend as K
from nnops.errors import IncompatibleWeightsError
from nnops.graph import Tensor, as_tensor, make_placeholder
from nnops.graph.spec import compatible
from nnops.graph.traversal import leaves, map_leaves, pre_order
from nnops.interop.arrays import LazyArray
from nnops.interop.keras.config import Config, Place
from nnops.interop.keras.settings import DataFormat
from nnops.module.functions import function_name
from nnops.module.mask_tracking import masks_of
from nnops.ops import Lambda, Model, NNOps, Unmask

MAX_CALLS = 20_000  # of layers and operations. Nested models multiply them.

Made = TypeVar("Made")
Penalty = K.regularizers.L1L2 | None


@dataclass(eq=False)
class Value:
    """A tensor, and the mask that Keras attaches to it.

    Keras's masks follow other rules than nnops's, so each is an ordinary tensor of the graph.
    """

    tensor: Tensor
    mask: Tensor | None = None
    sizes: Any = None  # if it comes from `shape`: a size or several, as ints where they are known


@dataclass
class Source:
    """What the layers of one model have in common."""

    version: tuple[int, int]  # of the Keras that saved it, whose rules it was trained under
    is_version_guessed: bool = False
    is_theano: bool = False
    calls: int = 0

    @property
    def is_keras3(self) -> bool:
        return self.version >= (3, 0)

    def count(self, calls: int) -> None:
        self.calls += calls
        if self.calls > MAX_CALLS:
            raise IncompatibleWeightsError(f"it makes over {MAX_CALLS:,} calls of layers")


@dataclass
class Site:
    """One layer's identity, and the settings that every layer has."""

    name: str
    kind: str
    place: Place
    source: Source
    dtype: str = "float32"
    penalties: dict[str, Penalty] = field(default_factory=dict)  # by what they act on
    live: Any = None  # the Keras layer itself, if the model is a live one

    def __str__(self) -> str:
        return f"{'/'.join(self.place.names) or self.name} ({self.kind})"


class PartReader(Protocol):
    def layer(self, entry: Config, place: Place) -> "Layer": ...

    def refuse(self, site: Site, problem: str) -> None: ...

    def note(self, site: Site, what: str) -> None: ...


class _Scope(NamedTuple):
    model: Model
    outputs: Any  # the `Value`s that placeholders gave
    kept_masks: list[bool]  # for each input
    calls: int


LAYERS: dict[str, type["Layer"]] = {}


@dataclass_transform(kw_only_default=True, eq_default=False)
class _Declared:
    def __init_subclass__(cls) -> None:
        dataclass(kw_only=True, eq=False, repr=False)(cls)


def converts(kinds: str) -> Callable[[type[Made]], type[Made]]:
    """Enter a class as the converter of these classes of Keras."""

    def enter(cls: Any) -> Any:
        LAYERS.update(dict.fromkeys(kinds.split(), cls))
        return cls

    return enter


class Layer(_Declared):
    """A subclass's fields are the config's keys, and their types are the values that it knows.

    The parameters of its `call` are the arguments that it knows. A call gives `Value`s.
    """

    site: Site
    ignored: ClassVar[str] = ""  # keys that change no result
    # Whether Keras 3 may store `training=False` for a call that left it open.
    records_training: ClassVar[bool] = False
    takes_penalties: ClassVar[bool] = False  # whether its ops get the regularizers

    def __post_init__(self) -> None:
        self.arrays: dict[str, LazyArray] = {}
        self.parts: list[Layer] = []
        self.training: bool | None = None  # what the present call pins
        self.is_mask_passed = False  # whether it has `mask=`, and not just its input's mask
        self._made: dict[object, Any] = {}

    def read(self, reader: PartReader) -> None:
        """Read the layers inside into `parts`, and refuse settings that do not go together."""

    def variables(self) -> list[str]:
        """The names of its own weights, in Keras's order. A sublayer's start with its attribute."""
        return []

    call: ClassVar[Callable[..., Any]]

    @property
    def is_keras3(self) -> bool:
        return self.site.source.is_keras3

    def since(self, major: int, minor: int) -> bool:
        return self.site.source.version >= (major, minor)

    def walk(self) -> list["Layer"]:
        """This layer and those inside it, each once, in the order in which Keras saves them."""
        return pre_order(self, lambda layer: layer.parts)

    def weight(self, name: str, *shape: int | None) -> np.ndarray:
        """An array of the file, whose shape is checked before it is read."""
        array = self.arrays[name]
        if not compatible(array.shape, shape) or 0 in array.shape:
            raise IncompatibleWeightsError(
                f"its config and input call for a {name} of shape {shape}, but the weights have "
                f"{array.shape}"
            )
        return array.read().astype(self.site.dtype, copy=False)

    def optional(self, name: str, *shape: int | None) -> np.ndarray | None:
        return self.weight(name, *shape) if name in self.arrays else None

    def variable(self, name: str, role: type[K.role.Role], *shape: int | None) -> Tensor:
        """A weight as a parameter, for layers that no op stands for."""
        dtype = self.site.dtype
        return self.once(name, lambda: K.variable(self.weight(name, *shape), dtype, name, role))

    def regularizers(self, W: str = "kernel", b: str = "bias") -> dict[str, Any]:
        """An op's keywords for the penalties on these two weights, and on the output."""
        names = {"W": W, "b": b, "activity": "activity"}
        found = {f"{kind}_regularizer": self.site.penalties.get(names[kind]) for kind in names}
        return {key: penalty for key, penalty in found.items() if penalty is not None}

    def floats(self, value: Any) -> Tensor:
        return K.cast(as_value(value).tensor, self.site.dtype)

    def once(self, key: object, make: Callable[[], Made]) -> Made:
        """What the first call made, so that the calls of a shared layer share it."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def share_with(self, twin: "Layer") -> None:
        self.arrays, self._made = twin.arrays, twin._made

    def function(self, func: Callable[..., Any]) -> Lambda:
        return Lambda(anonymous(func), self.site.name)

    def run(self, op: NNOps, X: Any, mask: Tensor | None = None, **kwargs: Any) -> Any:
        """Call `op`. It obeys `mask`, which then ends."""
        if mask is None:
            outputs = op(X, training=self.training, **kwargs)
        else:
            outputs = op(X, training=self.training, step_mask=mask, **kwargs)
            outputs = map_leaves(lambda y: Unmask()(y) if masks_of(y) else y, outputs)
        if self.site.place.frozen and op.trainable:
            op.trainable = False
        return outputs

    def scoped(self, compute: Callable[..., Any], *args: Any) -> Any:
        """`compute(*args)`, as the call of one op that has the layer's name."""
        given = list({id(leaf): leaf for leaf in leaves(args) if isinstance(leaf, Value)}.values())

        def form(leaf: Any) -> object:
            if not isinstance(leaf, Value):
                return leaf
            return given.index(leaf), [(x.shape, x.dtype) for x in _tensors([leaf])]

        source, before = self.site.source, self.site.source.calls
        scope = self.once(repr(map_leaves(form, args)), lambda: self._scope(compute, args, given))
        source.count(before + scope.calls - source.calls)
        inputs = _tensors(given)
        results = iter(leaves(self.run(scope.model, inputs if inputs[1:] else inputs[0])))
        for value, kept in zip(given, scope.kept_masks, strict=True):
            value.mask = value.mask if kept else None
        return map_leaves(lambda value: _like(value, lambda _: next(results)), scope.outputs)

    def _scope(self, compute: Callable[..., Any], args: Any, given: list[Value]) -> _Scope:
        twins = {value: _like(value, lambda x: make_placeholder(x.spec)) for value in given}
        inputs, before = _tensors(list(twins.values())), self.site.source.calls
        pinned, self.training = self.training, None  # The call of the whole pins its parts.
        outputs = compute(*map_leaves(lambda x: twins[x] if isinstance(x, Value) else x, args))
        self.training = pinned
        ends = [tensors if tensors[1:] else tensors[0] for tensors in (inputs, _tensors(outputs))]
        kept = [twin.mask is not None for twin in twins.values()]
        model = Model(ends[0], ends[1], self.site.name, keys_by_name=True)
        return _Scope(model, outputs, kept, self.site.source.calls - before)


class OneOp(Layer):
    """A layer that is one op on one tensor."""

    keeps_mask: ClassVar[bool] = False
    takes_floats: ClassVar[bool] = True

    def make(self, x: Tensor) -> NNOps:
        """The op, for the first call's input."""
        raise NotImplementedError

    def apply(self, x: Tensor) -> Tensor:
        return self.run(self.once("op", lambda: self.make(x)), x)

    def call(self, inputs: Value) -> Value:
        inputs = as_value(inputs)
        x = self.floats(inputs) if self.takes_floats else inputs.tensor
        return Value(self.apply(x), inputs.mask if self.keeps_mask else None)


class Spatial(OneOp):
    """A 1-D or 2-D layer, whose op has the channels last."""

    data_format: DataFormat = None

    @property
    def rank(self) -> int:
        return 1 if "1D" in self.site.kind else 2

    def per_axis(self, sizes: Any) -> list[Any]:
        if isinstance(sizes, list) and len(sizes) != self.rank:
            raise IncompatibleWeightsError(f"expected {self.rank} sizes, found {sizes}")
        return sizes if isinstance(sizes, list) else [sizes] * self.rank

    def apply(self, x: Tensor) -> Tensor:
        expect_rank(x, self.rank + 2)
        if self.data_format != "channels_first":
            return self.apply_channels_last(x)
        return K.moveaxis(self.apply_channels_last(K.moveaxis(x, 1, -1)), -1, 1)

    def apply_channels_last(self, x: Tensor) -> Tensor:
        return super().apply(x)


def anonymous(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`function`, such that a pickle holds its trace, and no path into the importer."""

    def twin(x: Any) -> Any:
        return function(x)

    twin.__name__ = function.__name__
    return function if function_name(function) else twin


def as_value(argument: Any) -> Value:
    """One tensor of a call, which may be a constant, or alone in a list."""
    if isinstance(argument, Value):
        return argument
    if names := [leaf for leaf in leaves(argument) if isinstance(leaf, str)]:
        raise IncompatibleWeightsError(f"its input comes from {names[0]!r}, which its model lacks")
    found = [leaf for leaf in leaves(argument) if isinstance(leaf, Value)]
    if found and len(leaves(argument)) > 1:
        raise IncompatibleWeightsError(f"it takes one tensor, but is given {len(leaves(argument))}")
    return found[0] if found else Value(as_tensor(argument))


def as_values(argument: Any) -> list[Value]:
    return list(map(as_value, argument if isinstance(argument, list) else [argument]))


def expect_rank(x: Tensor, rank: int) -> None:
    if x.ndim != rank:
        raise IncompatibleWeightsError(f"it takes {rank} axes, but is given shape {x.shape}")


def named_if(**flags: object) -> list[str]:
    return [name for name, flag in flags.items() if flag]


def _tensors(values: Sequence[Value] | Value) -> list[Tensor]:
    return [x for value in leaves(values) for x in (value.tensor, value.mask) if x is not None]


def _like(value: Value, make: Callable[[Tensor], Tensor]) -> Value:
    return Value(*map(make, _tensors(value)))

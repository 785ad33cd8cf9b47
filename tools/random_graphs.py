"""Random graphs over every primitive and dtype."""

import math
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import numpy as np
from node_by_node import UndecidedError, Values, evaluate

from nnops import backend as K
from nnops.errors import NNOpsError
from nnops.graph import Tensor, Variable, apply, geometry, items, make_constant, topological_order
from nnops.graph.build import apply_sized
from nnops.graph.primitives.loops import Loop
from nnops.graph.spec import DTYPES, compatible

_DTYPES = [*DTYPES, *["float32"] * 13]
_LENGTHS = [0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 7, 17, 33, 70, 300, 600]
_MOST_ELEMENTS = 30_000
_UNARY = [
    *("exp", "expm1", "log", "log1p", "sqrt", "sigmoid", "erf", "sin", "cos", "floor", "round"),
    *("softmax", "log_softmax", "negative", "abs", "sign", "identity", "stop_gradient", "not"),
    *("relu", "tanh") * 2,
]
_BINARY = [
    *("divide", "power", "floor_divide", "mod", "maximum", "minimum", "less", "less_equal"),
    *("equal", "and", "or"),
    *("add", "subtract", "multiply") * 4,
]


class RandomGraph:
    """`values` has each node's value for the first arrays, for which every node is valid."""

    def __init__(self, seed: int) -> None:
        self.random, self._numbers = Random(seed), np.random.default_rng(seed)
        self.values: Values = {}
        self.inputs: list[Tensor] = []
        self.variables: list[Variable] = []
        self._pool: list[Tensor] = []
        self._unknown = self.random.choice([0, 0.3, 0.9])  # the chance that a size is not declared
        self._depth = 0
        self._pool.append(self.leaf(self._shape(), self.random.choice(_DTYPES)))
        steps = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("_grow_")]
        self._steps = self.random.sample(steps, self.random.randint(2, len(steps)))
        self._steps += [
            self._grow_unary,
            self._grow_binary,
            self._grow_binary,
        ] * self.random.choice([1, 3, 30])
        if is_network := self._chance(0.3):  # whose layers would seldom find an input that fits
            shape = [*self.random.choices([1, 2, 3, 5, 13], k=3), 3][: self.random.randint(3, 4)]
            self._pool.append(self.leaf(shape, self.random.choice(["float32"] * 9 + ["float64"])))
            layers = [self._grow_conv, self._grow_pool, self._grow_matmul, *[self._grow_rnn] * 2]
            self._steps = [*self.random.choices(self._steps, k=6), *layers]
        self._grow(self.random.choice([3, 8] if is_network else [3, 8, 8, 20, 20, 90]))
        self.outputs = [
            self._pool[-1],
            *self.random.choices(self._pool, k=self.random.randrange(4)),
        ]
        self.outputs += self._gradients() if self._chance(0.7 if is_network else 0.3) else []
        self.updates = self._updates() if self._chance(0.5) else []

    def array(self, shape: Sequence[int], dtype: Any) -> np.ndarray:
        x = self._numbers.normal(size=shape) * 2
        if np.dtype(dtype).kind != "f":
            return np.array(x > 0 if dtype == "bool" else np.array(x * 2, int), dtype)
        special = self._numbers.choice([0, -0.0, 1, 1e-40, np.inf, -np.inf, np.nan], shape)
        is_special = self._numbers.random(shape) < self.random.choice([0, 0, 0, 0.1])
        return np.where(is_special, special, x).astype(dtype)

    def other_arrays(self) -> list[np.ndarray]:
        """Inputs whose unknown sizes are changed, mostly all alike, and sometimes not to fit."""
        changed = {n: self.random.choice([n, n, n, 0, 1, 1, 2, n + 1]) for n in range(1000)}
        misfit, arrays = self.random.choice([0, 0, 0.2]), []
        for x in self.inputs:
            old = self.values[x]
            shape = [
                n
                if known is not None
                else self.random.randrange(4)
                if self._chance(misfit)
                else changed.get(n, n)
                for n, known in zip(old.shape, x.shape, strict=True)
            ]
            keeps_values = old.dtype.kind != "f" and self._chance(0.8)  # indices or sizes
            arrays.append(np.resize(old, shape) if keeps_values else self.array(shape, x.dtype))
        return arrays

    def leaf(self, shape: Sequence[int], dtype: Any, value: np.ndarray | None = None) -> Tensor:
        value = self.array(shape, dtype) if value is None else np.array(value, dtype)
        declared = tuple(None if self._chance(self._unknown) else n for n in shape)
        kind = self.random.choice(["input"] * 4 + ["variable"] * 3 + ["resizable", "constant"])
        if kind == "constant":
            x = make_constant(value)
        elif kind == "input":
            self.inputs.append(x := K.placeholder(declared, dtype))
        else:
            spec = K.placeholder(declared if kind == "resizable" else shape, dtype).spec
            self.variables.append(x := Variable(value, spec))
        self.values[x] = value
        return x

    def _grow(self, count: int) -> None:
        for _ in range(count):
            x = self._pool[-1] if self._chance(0.65) else self.random.choice(self._pool)
            try:
                y = self.random.choice(self._steps)(x)
                if y is not None and evaluate([y], self.values)[0].size <= _MOST_ELEMENTS:
                    self._pool.append(y)
            except (NNOpsError, UndecidedError):
                continue

    def _chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def _shape(self) -> list[int]:
        shape = self.random.choices(_LENGTHS, k=self.random.choice([0, 1, 2, 2, 2, 3, 3, 4, 4]))
        return shape if math.prod(n or 1 for n in shape) <= _MOST_ELEMENTS else self._shape()

    def _real_shape(self, x: Tensor) -> tuple[int, ...]:
        return evaluate([x], self.values)[0].shape

    def _axis(self, x: Tensor) -> int:
        return self.random.randrange(x.ndim or 1)

    def _pair(self, most: int) -> tuple[int, int]:
        return self.random.randint(1, most), self.random.randint(1, most)

    def _operand(self, shape: Sequence[int], dtype: Any) -> Tensor:
        """An earlier tensor of that shape, or a new one, which may be a strided view."""
        fitting = [x for x in self._pool if self._real_shape(x) == tuple(shape)]
        if fitting and self._chance(0.7):
            return K.cast(self.random.choice(fitting), dtype)
        if shape and self._chance(0.3):
            return self.leaf(shape[::-1], dtype).T[:: self.random.choice([1, -1])]
        return self.leaf(shape, dtype)

    def _broadcasting(self, shape: Sequence[int], dtype: Any) -> Tensor:
        if self._chance(0.5):
            shape = [1 if self._chance(0.4) else n for n in shape][self.random.randrange(3) :]
        return self._operand(shape, dtype)

    def _size(self, length: int) -> int | Tensor:
        """As a number, as the size of some axis, or from data."""
        axes = [
            (x, i) for x in self._pool for i, n in enumerate(self._real_shape(x)) if n == length
        ]
        if axes and self._chance(0.5):
            x, axis = self.random.choice(axes)
            return apply("size", x, axis=axis)
        from_data = not self._depth and self._chance(0.25)
        return self.leaf((), "int64", length) if from_data else length

    def _indices(self, shape: Sequence[int], limit: int) -> Tensor:
        dtype = self.random.choice(["int64", "int32", "uint8"])
        return self.leaf(shape, dtype, self._numbers.integers(0, limit or 1, shape))

    def _grow_unary(self, x: Tensor) -> Tensor:
        return apply(self.random.choice(_UNARY), x)

    def _grow_binary(self, x: Tensor) -> Tensor:
        other = self.random.choice(self._pool[-6:]) if self._chance(0.4) else None
        other = self._broadcasting(self._real_shape(x), x.dtype) if other is None else other
        return apply(
            self.random.choice(_BINARY), *self.random.sample([x, K.cast(other, x.dtype)], 2)
        )

    def _grow_where(self, x: Tensor) -> Tensor:
        shape = self._real_shape(x)
        return apply(
            "where", self._broadcasting(shape, "bool"), x, self._broadcasting(shape, x.dtype)
        )

    def _grow_cast(self, x: Tensor) -> Tensor:
        return K.cast(x, self.random.choice(_DTYPES))

    def _grow_row_sum(self, x: Tensor) -> Tensor:
        name = self.random.choice(["sum", "blocked_sum"])
        total = apply(name, x, axes=(x.ndim - 1,), keepdims=self._chance(0.8))
        return self.random.choice([total, total * 2 if x.ndim else x, x - total])

    def _grow_reduction(self, x: Tensor) -> Tensor:
        name = self.random.choice(["sum", "blocked_sum", "max", "min", "argmax", "cumsum"])
        if name in ("argmax", "cumsum"):
            options = {"reverse": self._chance(0.3)} if name == "cumsum" else {}
            return apply(name, x, axis=self._axis(x), **options)
        axes = tuple(axis for axis in range(x.ndim) if self._chance(0.5))
        return apply(name, x, axes=axes, keepdims=self._chance(0.5))

    def _grow_index(self, x: Tensor) -> Tensor:
        def entry() -> Any:
            ends = self.random.choices([None] * 9 + [0, 1, 2, -1, -2, 5, -9, 2**62], k=2)
            step = self.random.choice([None, None, None, None, -1, -1, 2, -3, 2**40])
            return self.random.randint(-2, 1) if self._chance(0.15) else (*ends, step)

        entries = [entry() for _ in range(x.ndim)]
        if self._chance(0.2):
            entries.insert(self.random.randint(0, x.ndim), None)
        return apply("index", x, entries=tuple(entries))

    def _grow_transpose(self, x: Tensor) -> Tensor:
        return apply("transpose", x, axes=tuple(self.random.sample(range(x.ndim), x.ndim)))

    def _grow_reshape(self, x: Tensor) -> Tensor:
        shape, at = list(self._real_shape(x)), self._axis(x)
        merged = math.prod(shape[at : at + 2])
        factor = self.random.choice([n for n in (1, 2, 3, 5) if not merged % n])
        shape[at : at + 2] = self.random.choice(
            [[merged], [-1], [factor, -1], [merged // factor, factor]]
        )
        return apply_sized("reshape", x, list(map(self._size, shape)))

    def _grow_broadcast(self, x: Tensor) -> Tensor:
        wider = [self._real_shape(y) for y in self._pool if y.ndim == x.ndim]
        pairs = zip(self._real_shape(x), self.random.choice(wider), strict=True)
        shape = [*[3] * self._chance(0.3), *(other if n == 1 else n for n, other in pairs)]
        return apply_sized("broadcast_to", x, list(map(self._size, shape)))

    def _grow_concatenate(self, x: Tensor) -> Tensor:
        axis = self._axis(x)
        shape = [
            self.random.randrange(4) if i == axis else n for i, n in enumerate(self._real_shape(x))
        ]
        return apply(
            "concatenate", *self.random.sample([x, x, self._operand(shape, x.dtype)], 2), axis=axis
        )

    def _grow_pad(self, x: Tensor) -> Tensor:
        return apply(
            "pad", x, widths=tuple(tuple(self.random.choices([0, 0, 1, 2], k=2)) for _ in x.shape)
        )

    def _grow_take(self, x: Tensor) -> Tensor | None:
        if not x.ndim:
            return None
        axis, shape = self._axis(x), self.random.choices(range(5), k=self.random.randrange(3))
        indices = self._indices(shape, self._real_shape(x)[axis])
        taken = apply("take", x, indices, axis=axis)
        return taken if self._chance(0.7) else apply("scatter_add", x, indices, taken, axis=axis)

    def _grow_carry(self, x: Tensor) -> Tensor:
        shape = list(self._real_shape(x))
        shape[:1] = self.random.choice([shape[:1], [0]])
        return apply("carry", self._operand(shape, x.dtype), x, axis=0)

    def _grow_from_sizes(self, x: Tensor) -> Tensor:
        size = apply("size", x, axis=self._axis(x))
        size = self.random.choice([size, size // 2, size % 3, size * size - 1, K.maximum(size, 2)])
        return x * K.cast(size, x.dtype) if self._chance(0.5) else apply("arange", size)

    def _grow_random(self, x: Tensor) -> Tensor:
        key, sizes = (
            K.identity(self.leaf((2,), "int64")) + 99,
            list(map(self._size, self._real_shape(x))),
        )
        distribution = self.random.choice(["uniform", "normal"])
        return apply_sized("random", key, sizes, distribution=distribution, dtype=x.dtype.name)

    def _finished(self, y: Tensor) -> Tensor:
        y = y + self._operand(self._real_shape(y)[-1:], y.dtype) if self._chance(0.5) else y
        return K.relu(y) if self._chance(0.5) else y

    def _grow_matmul(self, x: Tensor) -> Tensor | None:
        if x.ndim < 2:
            return None
        *batch, rows, depth = self._real_shape(x)
        batch = [1 if self._chance(0.3) else n for n in batch] if self._chance(0.4) else []
        other = self.random.choice(_LENGTHS[:-2])
        if self._chance(0.3):
            return self._finished(self._operand([*batch, other, rows], x.dtype) @ x)
        return self._finished(x @ self._operand([*batch, depth, other], x.dtype))

    def _windows(self) -> Mapping[str, Any]:
        return {"strides": self._pair(2), "padding": self.random.choice(["same", "valid"])}

    def _grow_conv(self, x: Tensor) -> Tensor | None:
        if x.ndim not in (3, 4) or (channels := self._real_shape(x)[-1]) > 70:
            return None
        x, filters = x[None] if x.ndim == 3 else x, self.random.choice([1, 3, 17])
        attrs = {**self._windows(), "dilation": self._pair(2)}
        if self._chance(0.3):
            kernel = self._operand([*self._pair(3), filters, channels], x.dtype)
            return apply("conv_transpose", x, kernel, size=(None, None), **attrs)
        kernel = self._operand([*self._pair(3), channels, filters], x.dtype)
        y = self._finished(apply("conv", x, kernel, **attrs))
        return self._grow_pool(y) if self._chance(0.4) else y

    def _grow_pool(self, x: Tensor) -> Tensor:
        mode = self.random.choice(["max", "avg"])
        return apply(
            "pool",
            x[None] if x.ndim == 3 else x,
            window=self._pair(3),
            mode=mode,
            **self._windows(),
        )

    def _grow_rnn(self, x: Tensor) -> Tensor | None:
        if x.ndim != 3 or x.dtype != "float32":
            return None
        batch, time, width = self._real_shape(x)
        x = K.reshape(x, [K.shape(x)[0], K.shape(x)[1], width])  # its width must be known
        mode, units = self.random.choice(list(geometry.GATES)), self.random.choice([1, 3, 17])
        layers, ways = self._pair(2)
        count = geometry.rnn_params_size(len(geometry.GATES[mode]), width, units, layers, ways)
        rest = [
            self._operand([layers * ways, batch, units], x.dtype)
            for _ in range(1 + (mode == "lstm"))
        ]
        rest += [self._indices([batch], time + 1)] if self._chance(0.5) else []
        attrs = {"mode": mode, "units": units, "layers": layers, "bidirectional": ways == 2}
        params = K.reshape(self.leaf([count], x.dtype), [count])
        return self.random.choice(items(apply("rnn", x, params, *rest, **attrs)))

    def _grow_scan(self, x: Tensor) -> Tensor | None:
        if not x.ndim or self._depth > 1 or not 0 < (shape := self._real_shape(x))[0] < 5:
            return None
        loop, firsts = (
            Loop(self._chance(0.5)),
            [self._operand(shape[1:], x.dtype) for _ in range(2)],
        )
        carries, step, outside = list(map(loop.carry, firsts)), loop.step(x), list(self._pool)
        self.values.update(
            zip([*carries, step], evaluate([*firsts, x[0]], self.values), strict=True)
        )
        self._pool, self._depth = [*outside[-3:], *carries, step], self._depth + 1
        self._grow(5)
        inside, self._pool, self._depth = self._pool, outside, self._depth - 1
        alike = [y for y in inside if (self._real_shape(y), y.dtype) == (shape[1:], x.dtype)]
        given = {n for y in (*carries, step) for n in y.sizes}  # a loop stacks no other unknowns
        stackable = [y for y in inside if all(isinstance(n, int) or n in given for n in y.sizes)]
        finals, stacked = loop.close([alike[-1], self.random.choice(alike)], stackable[-1:])
        return self.random.choice([*finals, *stacked])

    def _gradients(self) -> list[Tensor]:
        loss = self._pool[-1]
        sources = [x for x in topological_order([loss]) if x.dtype.kind == "f" and not x.parts]
        if loss.dtype.kind != "f" or not (leaves := [x for x in sources if not x.inputs]):
            return []
        found = K.gradients(loss * loss, [*leaves[:4], self.random.choice(sources)])
        self._pool += found
        return found

    def _updates(self) -> list[tuple[Variable, Tensor]]:
        updates = []
        for v in self.variables:
            fitting = [
                x
                for x in (*self._pool, *self.variables)
                if x.dtype == v.dtype and compatible(v.shape, self.values.get(x, x).shape)
            ]
            other = self.random.choice(fitting)
            choices = [other, v[::-1] if v.ndim else v]
            if v.dtype != "bool" and None not in v.shape:
                choices += [v + 1, v - other, v * other + 1, other * 2, choices[1] + v]
            if self._chance(0.6):
                updates.append((v, new := self.random.choice(choices)))
                self._pool.append(new)
                self.outputs += [self.random.choice([v, new])] * self._chance(0.15)
        return updates

"""The kernels as functions of arrays, by way of the exact engine."""

import functools

from nnops import backend as K
from nnops.graph import apply, items


def evaluate(build, *arrays):
    inputs = [K.placeholder(array.shape, array.dtype) for array in arrays]
    return K.function(inputs, build(*inputs))(*arrays)


def compute(primitive, *arrays, **attrs):
    return evaluate(functools.partial(apply, primitive, **attrs), *arrays)


@functools.cache
def _rnn_function(stack, is_ragged, wanted):
    """Of `(x, params, *states, lengths if ragged, *the results' gradients if any is wanted)`."""
    x, params = K.placeholder((None, None, stack.inputs)), K.placeholder((stack.size,))
    states = [K.placeholder((stack.cells, None, stack.units)) for _ in range(stack.states)]
    inputs = [x, params, *states, *[K.placeholder((None,), "int64")] * is_ragged]
    attrs = {key: getattr(stack, key) for key in ("mode", "units", "layers", "bidirectional")}
    results = items(apply("rnn", *inputs, **attrs))
    if not wanted:
        return K.function(inputs, results)
    upstream = [K.placeholder(y.shape) for y in results]
    found = apply("rnn_gradient", results[0], *upstream, *inputs, **attrs, needs_dx=wanted == "all")
    return K.function(inputs + upstream, results + items(found))


def rnn(stack, x, params, states, lengths, upstream=(), needs_dx=True):
    """`[y, *final states]`. With their gradients, `[dx if needed, dparams, *dstates]` follow."""
    wanted = ("all" if needs_dx else "weights") if upstream else None
    given = [] if lengths is None else [lengths]
    return _rnn_function(stack, bool(given), wanted)(x, params, *states, *given, *upstream)


def rnn_gradients(stack, *arguments, **options):
    return rnn(stack, *arguments, **options)[1 + stack.states :]

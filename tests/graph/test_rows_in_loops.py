"""The row analysis of loops, branches and looked-up indices."""

import pytest

from nnops import backend as K
from nnops.graph import lower
from nnops.graph.passes.rows import Rows


def running(x, step, **options):
    return K.scan(lambda total, frame: (step(total + frame),) * 2, x[:, 0], x, **options)[1]


def centred(x):
    return x - K.mean(x, axis=0)


INDEPENDENT = {
    "scan": lambda x: running(x, K.tanh, reverse=True),
    "a size in a loop": lambda x: running(x, lambda y: K.reshape(y, (K.shape(x)[0], 4))),
    "while_loop": lambda x: K.while_loop(lambda y: True, K.tanh, x, 3),
    "cond": lambda x: K.cond(K.variable(1.0) > 0, lambda: K.tanh(x), lambda: x),
}
MIXING = {
    "a mean in a loop": lambda x: running(x, centred),
    "a mean before a loop": lambda x: running(centred(x), K.tanh),
    "a loop over the rows": lambda x: K.swapaxes(running(K.swapaxes(x, 0, 1), K.tanh), 0, 1),
    "the number of rows": lambda x: running(x, lambda y: y / K.cast(K.shape(y)[0], "float32")),
    "a loop's end": lambda x: K.while_loop(lambda y: K.max(y) > 1, lambda y: y / 2, x, 9),
    "a branch's condition": lambda x: K.cond(K.sum(x) > 0, lambda: K.tanh(x), lambda: x),
    "indices": lambda x: K.take_along_axis(x, K.argsort(centred(x), axis=1), axis=1),
}


@pytest.mark.parametrize("name", INDEPENDENT | MIXING)
def test_whether_rows_depend_on_each_other(name):
    x = K.placeholder((None, None, 4))
    rows = Rows(lower([x], [(INDEPENDENT | MIXING)[name](x)], training=False), [0])
    assert (rows.obstacle is None) == (name in INDEPENDENT)

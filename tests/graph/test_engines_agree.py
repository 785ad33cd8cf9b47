"""The corners in which a framework, left to itself, would differ from the other engines."""

import numpy as np
import pytest
from support import randn, require_engine, run_python

from nnops import backend as K
from nnops import nnet as N

ROWS = np.array(
    [
        [np.nan, np.nan, np.nan, 28],
        [np.nan, 1, 2, 3],
        [1, 2, 3, np.nan],
        [np.inf, 1, 2, 3],
        [-np.inf] * 4,
        [-np.inf, 1, 2, 3],
        [0, 1, 2, 3],
    ],
    np.float32,
)


@pytest.mark.parametrize("copies", [1, 9])
def test_no_row_hides_a_nan(engine, copies):
    x, rows = K.placeholder((None, None)), np.tile(ROWS, copies)
    run = K.function(x, [K.softmax(x), K.log_softmax(x), K.pool(x[..., None])[..., 0]])
    with np.errstate(invalid="ignore"):
        shifted = rows - rows.max(1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    wanted = np.exp(logs), logs, rows.reshape(len(rows), -1, 2).max(2)
    for chosen in (slice(None), *(slice(i, i + 1) for i in range(len(rows)))):
        for found, expected in zip(run(rows[chosen]), wanted, strict=True):
            np.testing.assert_allclose(found, expected[chosen], rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("channels", [(3, 1), (1, 3), (1, 1)])
@pytest.mark.parametrize("convolve", [K.conv, K.conv_transpose])
def test_a_convolutions_gradient_with_one_filter(training_engine, convolve, channels, dtype):
    kernel = K.variable(randn(3, 2, *channels), dtype)
    x = randn(2, 5, 4, channels[convolve is K.conv_transpose]).astype(dtype)
    total = K.sum(convolve(K.constant(x, dtype), kernel))
    slope, value = K.eval([K.gradients(total, kernel), total])
    # The sum is linear in the kernel.
    assert np.sum(slope * K.get_value(kernel)) == pytest.approx(value, rel=1e-4)


def test_a_forked_process_runs_or_raises_but_never_hangs():
    require_engine("tensorflow"), require_engine("torch"), require_engine("exact")
    script = """
        import os, signal
        import numpy as np
        from nnops import EngineError, backend as K, nnet as N

        op, X, x = N.Dense(256), K.placeholder((None, 256)), np.ones((256, 256), "f4")
        y = K.tanh(op(X))
        step = K.function(X, [], K.optimizers.SGD().minimize(K.sum(y)), engine="tensorflow")
        on_torch = K.function(X, y, engine="torch")
        on_torch(x), step(x)
        if not os.fork():
            signal.alarm(30)
            for call in (step, K.function(X, y, engine="tensorflow")):
                try:
                    call(x)
                except EngineError as error:
                    print("spawn" in str(error))
            print(np.allclose(on_torch(x), np.tanh(op(x)), atol=1e-5), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    assert run_python(script, quick_start=True, NNOPS="threads=2").split() == ["True"] * 3


def test_summed_variables_are_cached_as_one_value():
    require_engine("exact")
    x, variables = K.placeholder((None, 2)), [K.variable(np.ones(2)) for _ in range(3000)]
    run = K.function(x, N.Lambda(K.relu)(x) * sum(variables))
    assert run([[1, 2]]).tolist() == [[3000, 6000]]
    K.set_value(variables[7], [2, 0])
    assert run([[1, 2]]).tolist() == [[3001, 5998]]

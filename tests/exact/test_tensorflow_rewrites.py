"""TensorFlow's graph optimizers must not change what a function means. NumPy is the judge."""

from support import require_engine, run_python

SCRIPT = """
    import numpy as np
    from nnops import backend as K

    def formulas(M, relu, conv, x, p, w, b, image):
        return {
            "a negated comparison": ~(x < 1),
            "all finite": M.all(M.isfinite(x)),
            "an epsilon after a difference": M.log(1 - p + 1e-8),
            "an epsilon after a sum": M.log(-(p + -1) + 1e-8),
            "an epsilon after a bias": M.log(-p[None] + np.ones(2) + np.full(2, 1e-8)),
            "an epsilon after a range": 1 / (M.max(w) - M.max(w.T) + 1e-8),
            "the maximum of a logarithm": M.max(M.log(b)),
            "a steep leak": M.maximum(b, b * 2),
            "a relu after a product": relu(x[None] @ w + b),
            "padded channels": conv(M.pad(image, [(1, 0), (0, 0), (0, 0), (1, 0)])) + b,
        }

    given = [[np.nan, 0, 2], [0.5, 1], [[1, 2], [3, 4], [5, 6]], [-1, 2], np.ones((1, 2, 2, 2))]
    given = [np.array(value, np.float32) for value in given]
    inputs, w = [K.placeholder(value.shape) for value in given], given[2]
    outputs = formulas(K, K.relu, lambda x: K.conv(x, w[None, None]), *inputs)
    found = K.function(inputs, outputs, engine="tensorflow")(*given)
    with np.errstate(invalid="ignore"):
        expected = formulas(np, lambda x: np.maximum(x, 0), lambda x: x @ w, *given)
    for name, value in expected.items():
        if not np.allclose(found[name], value, equal_nan=True):
            print(name, found[name], value)

    x, kernel = K.placeholder((None, 6, 6, 2)), K.variable(np.ones((3, 3, 2, 4)))
    features = K.conv(x, kernel)
    y = K.conv_transpose(features, kernel)
    step = K.function(x, [features, *K.gradients(y, [x, kernel])], engine="tensorflow")
    for batch in 0, 1:
        features, dx, dkernel = step(np.ones((batch, 6, 6, 2)))
        assert (features.shape, dx.shape) == ((batch, 4, 4, 4), (batch, 6, 6, 2))
        assert (dkernel == batch * 2 * 16 * 18).all()  # two uses, 16 windows, 18 terms

    bias = K.variable(np.ones(4))
    step = K.function(x, K.gradients(K.conv(x, kernel) + bias, [kernel, bias]), engine="tensorflow")
    for batch in 0, 1:
        assert all((found == batch * 16).all() for found in step(np.ones((batch, 6, 6, 2))))
"""


def test_no_rewrite_loses_a_nan_an_epsilon_or_an_empty_batch():
    require_engine("tensorflow")
    # oneDNN adds rewrites of its own, and is on by default only on some CPUs.
    assert run_python(SCRIPT, quick_start=True, TF_ENABLE_ONEDNN_OPTS="1").strip() == ""

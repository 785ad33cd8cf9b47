import itertools

import kernel_reference as reference
import numpy as np
import pytest
from kernel_calls import rnn as run
from kernel_calls import rnn_gradients as gradients
from kernel_reference import Stack, random_rnn
from support import assert_same_bits, cudnn_cases

import nnops

MODES = list(reference.GATES)
# (batch, time, inputs, units): each way of sharing out the work, with partial tiles and blocks.
SIZES = [(1, 30, 3, 1), (5, 7, 9, 21), (29, 23, 17, 83), (131, 3, 259, 18), (3, 4, 5, 371)]


@pytest.mark.parametrize("name", cudnn_cases())
def test_outputs_and_gradients_match_cudnn(name):
    case = cudnn_cases()[name]
    mode, layers, direction, _ = name.split("-")
    stack = Stack(mode, case["x"].shape[2], case["h"].shape[2], int(layers), direction == "bi")
    states = "hc" if mode == "lstm" else "h"
    arguments = case["x"], case["params"], [case[f"{s}0"] for s in states], case["lengths"]
    for key, actual in zip(f"y{states}", run(stack, *arguments), strict=True):
        np.testing.assert_allclose(actual, case[key], rtol=0, atol=3e-5)
    found = gradients(stack, *arguments, [case[f"d{key}"] for key in f"y{states}"])
    for key, actual in zip(["dx", "dparams", "dh0", "dc0"], found, strict=False):
        np.testing.assert_allclose(actual, case[key], rtol=0, atol=2e-4)


@pytest.mark.parametrize(("mode", "size"), list(itertools.product(MODES, SIZES)))
def test_odd_sizes_match_float64_forwards_and_backwards(mode, size):
    rng = np.random.default_rng(size)
    stack = Stack(mode, *size[2:], bidirectional=True)
    x, params, states, lengths = random_rnn(rng, stack, *size[:2], ragged=size[0] > 1)
    outputs = run(stack, x, params, states, lengths)
    for actual, expected in zip(
        outputs, reference.rnn(stack, x, params, states, lengths), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-6)

    upstream = [rng.normal(size=output.shape).astype("f4") for output in outputs]
    found = gradients(stack, x, params, states, lengths, upstream)
    for threads in (1, 7):
        nnops.configure(threads=threads)
        again = gradients(stack, x, params, states, lengths, upstream)
        for actual, expected in zip(again, found, strict=True):
            assert_same_bits(actual, expected)
    # A complex step gives the derivative along one direction, to float64's precision.
    for position, argument in enumerate([x, params, *states]):
        direction = rng.normal(size=argument.shape)
        moved = [x, params, *states]
        moved[position] = argument + 1e-20j * direction
        results = reference.rnn(stack, *moved[:2], moved[2:], lengths)
        slope = sum(np.sum(r.imag * u) for r, u in zip(results, upstream, strict=True)) * 1e20
        gradient = found[position]
        assert abs(np.sum(gradient * direction) - slope) <= 1e-5 * np.linalg.norm(gradient)


@pytest.mark.parametrize(("mode", "size"), list(itertools.product(MODES, SIZES[1:])))
def test_bits_depend_on_neither_threads_nor_batch_nor_tape(mode, size):
    stack = Stack(mode, *size[2:], layers=2, bidirectional=True)
    x, params, states, lengths = random_rnn(np.random.default_rng(0), stack, *size[:2])
    y, *final = run(stack, x, params, states, lengths)
    for threads in (1, 7):
        nnops.configure(threads=threads)
        assert_same_bits(run(stack, x, params, states, lengths, upstream=[y, *final])[0], y)
    for row in (0, len(x) - 1):
        real = x[[row], : lengths[row]]
        alone = run(stack, real, params, [state[:, [row]] for state in states], None)
        assert_same_bits(alone[0][0], y[row, : lengths[row]])
        assert_same_bits(alone[-1][:, 0], final[-1][:, row])


@pytest.mark.parametrize("ragged", [False, True])
def test_handing_rows_to_an_idle_thread_changes_no_bit(ragged):
    stack = Stack("lstm", 40, 100)
    arguments = random_rnn(np.random.default_rng(0), stack, 70, 60, ragged)
    nnops.configure(threads=1)
    expected = run(stack, *arguments)
    for threads in (2, 3, 4, 5) * 3:  # more threads than cores finish at very different times
        nnops.configure(threads=threads)
        for actual, wanted in zip(run(stack, *arguments), expected, strict=True):
            assert_same_bits(actual, wanted)


@pytest.mark.parametrize("mode", MODES)
def test_a_stream_in_chunks_equals_the_whole(mode):
    stack = Stack(mode, 7, 19, layers=2)
    x, params, states, _ = random_rnn(np.random.default_rng(1), stack, 2, 40)
    whole = run(stack, x, params, states, None)
    pieces = []
    for chunk in np.split(x, [1, 1, 14, 39], axis=1):
        y, *states = run(stack, chunk, params, states, None)
        pieces.append(y)
    for actual, expected in zip([np.concatenate(pieces, 1), *states], whole, strict=True):
        assert_same_bits(actual, expected)


def test_a_layer_at_a_time_equals_the_stack():
    stack = Stack("gru", 7, 19, layers=2, bidirectional=True)
    x, params, (h0,), lengths = random_rnn(np.random.default_rng(2), stack, 5, 9)
    y = x
    for first in (0, 2):
        pair = stack.split(params)[first : first + 2]
        blocks = [*pair[0][:2], *pair[1][:2], *pair[0][2:], *pair[1][2:]]
        flat = np.concatenate([block.ravel() for block in blocks])
        layer = Stack("gru", y.shape[2], 19, bidirectional=True)
        y, _ = run(layer, y, flat, [h0[first : first + 2]], lengths)
    assert_same_bits(y, run(stack, x, params, [h0], lengths)[0])


@pytest.mark.parametrize("mode", MODES)
def test_nan_padding_reaches_neither_outputs_nor_gradients(mode):
    stack = Stack(mode, 3, 5, layers=2, bidirectional=True)
    x, params, states, _ = random_rnn(np.random.default_rng(3), stack, 3, 6)
    lengths = np.array([4, 0, 6])
    padding = (np.arange(6) >= lengths[:, None])[..., None]
    clean = run(stack, x, params, states, lengths)
    dirty_x, dirty_dy = np.where(padding, np.nan, x), np.where(padding, np.nan, clean[0])
    expected = clean + gradients(stack, x, params, states, lengths, clean)
    actual = run(stack, dirty_x, params, states, lengths)
    actual += gradients(stack, dirty_x, params, states, lengths, [dirty_dy, *clean[1:]])
    for found, wanted in zip(actual, expected, strict=True):
        assert_same_bits(found, wanted)
    assert not clean[0][1].any()
    assert_same_bits(clean[1][:, 1], states[0][:, 1])


@pytest.mark.parametrize(("batch", "time"), [(0, 4), (3, 0), (0, 0)])
def test_empty_inputs_keep_the_states_and_give_zero_gradients(batch, time):
    stack = Stack("lstm", 3, 5, layers=2, bidirectional=True)
    arguments = random_rnn(np.random.default_rng(4), stack, batch, time)
    y, h, c = run(stack, *arguments)
    assert y.shape == (batch, time, 10)
    assert_same_bits(c, arguments[2][1])
    dx, dparams, dh0, _ = gradients(stack, *arguments, [y, h, c])
    assert dx.shape == (batch, time, 3) and not dparams.any()
    assert_same_bits(dh0, h)


def test_leaving_out_dx_changes_no_other_gradient():
    stack = Stack("lstm", 3, 5, layers=2)
    arguments = random_rnn(np.random.default_rng(5), stack, 4, 6)
    upstream = run(stack, *arguments)
    fewer = gradients(stack, *arguments, upstream, needs_dx=False)
    for actual, expected in zip(fewer, gradients(stack, *arguments, upstream)[1:], strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("lengths", [[-1, 2], [2, 5], [2, 2**32 + 1], [2]])
def test_bad_lengths_are_refused(lengths):
    stack = Stack("gru", 3, 5)
    x, params, states, _ = random_rnn(np.random.default_rng(6), stack, 2, 4)
    with pytest.raises(nnops.ShapeError, match="lengths"):
        run(stack, x, params, states, np.array(lengths))

"""Small models that use every layer that is imported, written for Keras 2 and 3 alike.

Each function takes the `keras` or `tf_keras` module. A model has an output for each thing that it
tries, so that one file and one run cover many.
"""

import numpy as np

MODELS = {}


def model(function):
    MODELS[function.__name__] = function
    return function


def is_keras3(keras):
    return hasattr(keras, "ops")


def build(name, keras):
    """The model with random weights, and inputs that have padding in front, within and behind."""
    made, rng = MODELS[name](keras), np.random.default_rng(0)
    for variable in made.weights:
        is_adapted = variable.name.rpartition("/")[2].startswith(("mean", "variance"))
        if "float" in str(variable.dtype) and not is_adapted:
            value = rng.normal(0, 0.5, tuple(variable.shape))
            variable.assign(np.abs(value) + 0.1 if "variance" in variable.name else value)
    inputs = []
    for turn, spec in enumerate(made.inputs):
        shape = [4, *(size or 6 for size in spec.shape[1:])]
        dtype = getattr(spec.dtype, "name", spec.dtype)
        x = rng.integers(1, 7, shape) if "int" in dtype else rng.normal(0, 1.5, shape)
        if "padded" in spec.name:
            x[0, -2:] = x[1, :2] = x[2, 1::2] = 0
            x = np.roll(x, turn, axis=0)
        inputs.append(x.astype(dtype))
    return made, inputs


def outputs_of(made, inputs):
    given = dict(zip(sorted(made.input), inputs, strict=True)) if made.name == "named" else inputs
    outputs = made(given if len(inputs) > 1 else inputs[0], training=False)
    return [np.asarray(y) for y in flat(outputs)]


def flat(value):
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    return [y for item in value for y in flat(item)] if isinstance(value, list | tuple) else [value]


@model
def activations(keras):
    L, x = keras.layers, keras.Input((3, 4))
    names = "relu elu selu gelu swish softplus softsign sigmoid tanh softmax hard_sigmoid mish"
    names += " exponential linear"
    layers = [L.ReLU(), L.ReLU(1.5, 0.1, 0.3), L.ReLU(6), L.LeakyReLU(), L.LeakyReLU(0.1)]
    layers += [L.ELU(0.5), L.Softmax(1), L.Softmax([1, 2]), L.PReLU(), L.PReLU(shared_axes=[1])]
    layers += [L.Dense(2, L.LeakyReLU(0.4)), L.Dense(2, "hard_sigmoid", use_bias=False)]
    if is_keras3(keras):
        names += " relu6 leaky_relu hard_silu log_softmax log_sigmoid celu glu hard_tanh"
        names += " hard_shrink soft_shrink tanh_shrink squareplus sparse_plus sparse_sigmoid"
    else:
        layers.append(L.ThresholdedReLU(0.5))
    return keras.Model(x, [layer(x) for layer in (*map(L.Activation, names.split()), *layers)])


@model
def core(keras):
    L, x, v = keras.layers, keras.Input((3, 4)), keras.Input((4,))
    on_steps = [
        *(L.Dropout(0.3), L.Dropout(0.3, (None, 1, 4)), L.SpatialDropout1D(0.2), L.Identity()),
        *(L.AlphaDropout(0.2), L.GaussianDropout(0.2), L.GaussianNoise(0.1)),
        *(L.Flatten(), L.Flatten("channels_first"), L.Reshape((-1, 2, 2)), L.Permute((2, 1))),
        L.EinsumDense("abc,cde->abde", (3, 2, 2), "tanh", "d"),
        L.EinsumDense("...c,cd->...d", 2),
        L.TimeDistributed(L.Dense(2)),
        L.TimeDistributed(keras.Sequential([L.Dense(2), L.BatchNormalization()])),
    ]
    other = L.Dense(4)(x)
    merges = [L.Add, L.Subtract, L.Multiply, L.Average, L.Maximum, L.Minimum, L.Concatenate]
    outputs = [layer(x) for layer in on_steps] + [merge()([x, other]) for merge in merges]
    outputs += [L.Average()([x, other, x]), L.Multiply()([x, v]), L.Concatenate(1)([x, other])]
    outputs += [L.Dot(1)([x, other]), L.Dot((2, 1))([x, v]), L.Dot(-1, normalize=True)([v, v])]
    return keras.Model([x, v], [*outputs, L.Dot((1, 2))([v, x]), L.RepeatVector(2)(v)])


@model
def sequences(keras):
    L, x = keras.layers, keras.Input((None, 4))
    layers = [
        L.Conv1D(2, 3, padding="causal", dilation_rate=2, activation="relu"),
        L.Conv1D(2, 4, 2, "same", use_bias=False),
        L.Conv1D(4, 2, groups=2),
        *(L.Conv1DTranspose(2, 3, 2, padding) for padding in ("valid", "same")),
        L.DepthwiseConv1D(3, depth_multiplier=2, padding="same"),
        L.SeparableConv1D(3, 2, 2, activation="tanh"),
        *(L.MaxPooling1D(), L.AveragePooling1D(4, 1, "same"), L.MaxPooling1D(3, 2, "same")),
        *(L.GlobalMaxPooling1D(), L.GlobalAveragePooling1D(keepdims=True)),
        *(L.ZeroPadding1D((1, 2)), L.Cropping1D((2, 0)), L.UpSampling1D(3)),
    ]
    return keras.Model(x, [layer(x) for layer in layers])


@model
def images(keras):
    L, x, first = keras.layers, keras.Input((7, 6, 4)), {"data_format": "channels_first"}
    layers = [
        L.Conv2D(2, (3, 2), (2, 1), "same"),
        L.Conv2D(2, 2, dilation_rate=2, groups=2),
        L.Conv2DTranspose(2, (3, 2), 2),
        L.Conv2DTranspose(2, (3, 4), 2, "same"),
        L.Conv2DTranspose(2, (3, 4), 3, "same", output_padding=(1, 2)),
        L.Conv2DTranspose(2, 2, 3, output_padding=(1, 0)),
        L.DepthwiseConv2D(3, 2, "same", 2, activation="relu"),
        L.SeparableConv2D(3, 2, depth_multiplier=2, use_bias=False),
        *(L.MaxPooling2D((2, 3)), L.AveragePooling2D(3, 2, "same")),
        *(L.GlobalMaxPooling2D(keepdims=True), L.GlobalAveragePooling2D()),
        *(L.GlobalMaxPooling2D(keepdims=True, **first), L.SpatialDropout2D(0.1)),
        *(L.ZeroPadding2D(((1, 0), (2, 1))), L.ZeroPadding2D((1, 2), **first)),
        *(L.Cropping2D(((0, 1), (2, 1))), L.Cropping2D(1, **first)),
        *(L.UpSampling2D((2, 3)), L.UpSampling2D(interpolation="bilinear")),
        *(L.UpSampling2D(**first), L.TimeDistributed(L.Conv1D(2, 3))),
        *(L.Resizing(3, 4, crop_to_aspect_ratio=True), L.CenterCrop(4, 3), L.RandomFlip()),
    ]
    return keras.Model(x, [layer(x) for layer in layers])


@model
def normalization(keras):
    L, x = keras.layers, keras.Input((2, 3, 4))
    layers = [
        *(L.BatchNormalization(), L.BatchNormalization(1, epsilon=0.1, scale=False)),
        *(L.LayerNormalization(), L.LayerNormalization([2, 3], center=False)),
        *(L.GroupNormalization(2), L.GroupNormalization(-1), L.UnitNormalization([1, 2])),
        *(L.Rescaling(1 / 255, -1), L.Rescaling([1.0, 2.0, 3.0, 4.0])),
        L.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1]),
        L.Normalization(None, 2.0, 3.0, invert=True),
        L.Normalization((1, 3)),
    ]
    layers += [L.RMSNormalization()] if is_keras3(keras) else [L.BatchNormalization([1, 3])]
    made = keras.Model(x, [layer(x) for layer in layers])
    layers[11].adapt(np.random.default_rng(1).normal(2, 3, (8, 2, 3, 4)).astype("float32"))
    return made


@model
def recurrent(keras):
    L, x, h = keras.layers, keras.Input((None, 2)), keras.Input((3,))
    every = {"return_sequences": True, "return_state": True}
    stacked = L.RNN([L.LSTMCell(2), L.GRUCell(3, "relu"), L.SimpleRNNCell(2)], **every)
    outputs = [
        L.LSTM(3, dropout=0.1, **every)(x, initial_state=[h, L.Dense(3)(h)]),
        L.LSTM(2, "softsign", "hard_sigmoid", go_backwards=True, return_sequences=True)(x),
        L.GRU(3, use_bias=False)(x, initial_state=h),
        L.GRU(3, reset_after=False, **every)(x, initial_state=h),
        L.GRU(2, recurrent_dropout=0.2)(x),
        *(L.SimpleRNN(2, activation)(x) for activation in ("relu", "sigmoid")),
        L.RNN(L.GRUCell(2), go_backwards=True)(x),
        stacked(x),
        L.Bidirectional(L.GRU(3, **every), merge_mode=None)(x, initial_state=[h, L.Dense(3)(h)]),
        L.Bidirectional(L.LSTM(2), "ave", backward_layer=L.GRU(2, go_backwards=True))(x),
    ]
    return keras.Model([x, h], flat(outputs))


@model
def masks(keras):
    L = keras.layers
    ids = keras.Input((None,), dtype="int32", name="padded_ids")
    frames = keras.Input((None, 3), name="padded_frames")
    a, b = L.Embedding(7, 3, mask_zero=True)(ids), L.Dense(3)(L.Masking()(frames))
    bare, steps = L.Dense(3)(frames), {"return_sequences": True}

    def shown(x):
        """The values at every step, and a mean that depends on the mask."""
        return [x, L.GlobalAveragePooling1D()(x)]

    passing = [
        *(L.Dropout(0.1), L.BatchNormalization(), L.LayerNormalization(), L.ReLU()),
        *(L.Conv1D(2, 3, padding="same"), L.MaxPooling1D(2, 1, "same"), L.Rescaling(2.0)),
        *(L.TimeDistributed(L.Dense(2)), L.TimeDistributed(L.LayerNormalization())),
        L.LSTM(2, **steps),
        L.GRU(2, go_backwards=True, reset_after=False, **steps),
        L.RNN(L.SimpleRNNCell(2), zero_output_for_mask=True, **steps),
        L.Bidirectional(L.GRU(2, **steps), "sum"),
        keras.Sequential([L.Dense(2), L.SimpleRNN(2, **steps)]),
    ]
    outputs = [shown(layer(a)) for layer in passing]
    for merge in L.Add, L.Multiply, L.Maximum, L.Concatenate:
        outputs += [shown(merge()([a, b])), shown(merge()([bare, a]))]
    outputs += [shown(L.Concatenate(1)([a, b])), L.GlobalMaxPooling1D()(b)]
    outputs += [L.LSTM(2, return_state=True)(b), L.Bidirectional(L.LSTM(2))(a)]
    real, state = keras_ops(keras).not_equal(ids, 0), L.Dense(2)(L.GlobalMaxPooling1D()(bare))
    outputs.append(L.GRU(2)(bare, mask=real, initial_state=state))
    outputs += [shown(L.GRU(2, **steps)(a, initial_state=state))]
    outputs.append(L.Bidirectional(L.SimpleRNN(2))(a, initial_state=[state, state]))
    return keras.Model([ids, frames], flat(outputs))


@model
def attention(keras):
    L, x, memory = keras.layers, keras.Input((None, 4)), keras.Input((5, 4))
    image, heads = keras.Input((2, 3, 4)), keras.layers.MultiHeadAttention
    scores, causal = {"return_attention_scores": True}, {"use_causal_mask": True}
    outputs = [
        heads(2, 3)(x, x, **causal),
        heads(2, 3, 2, dropout=0.1, output_shape=(2, 2))(x, memory, L.Dense(3)(memory), **causal),
        heads(1, 2, use_bias=False)(query=x, value=memory, **scores)
        if is_keras3(keras)
        else heads(1, 2, use_bias=False)(x, memory, **scores),
        heads(2, 2)(image, image),
        heads(2, 2, attention_axes=(1,))(image, image),
        L.Attention(use_scale=True)([x, memory], **scores),
        L.Attention(use_scale=True, score_mode="concat", dropout=0.1)([x, x], **causal),
        L.AdditiveAttention()([x, memory, L.Dense(4)(memory)]),
    ]
    return keras.Model([x, memory, image], flat(outputs))


@model
def masked_attention(keras):
    L, heads = keras.layers, keras.layers.MultiHeadAttention
    a, b = (keras.Input((6,), dtype="int32", name=f"padded_{name}") for name in "ab")
    embed, mean = L.Embedding(7, 4, mask_zero=True), L.GlobalAveragePooling1D
    x, y = embed(a), embed(b)
    block = L.Add()([x, heads(2, 2)(x, x, use_causal_mask=True)])
    hidden = keras_ops(keras).expand_dims(keras_ops(keras).not_equal(b, 0), 1)
    plain = L.Embedding(7, 4)(a)
    outputs = [
        *(block, mean()(block), mean()(heads(2, 2, dropout=0.1)(embed(a), y))),
        heads(2, 2, dropout=0.1)(embed(a), embed(b)),
        heads(2, 2)(plain, plain, attention_mask=hidden),
        L.Attention()([embed(a), embed(b)], use_causal_mask=True),
        mean()(L.AdditiveAttention()([embed(a), embed(b)])),
    ]
    return keras.Model([a, b], outputs)


@model
def nested(keras):
    L = keras.layers
    shared = L.Dense(3, name="shared")
    frozen = L.Dense(3, trainable=False)
    inner = keras.Sequential([frozen, L.BatchNormalization(), L.Dense(3)], name="inner")
    p, q = keras.Input((5, 3)), keras.Input((5, 3))
    both = [inner(shared(p)), L.Bidirectional(L.GRU(2))(L.Add()([inner(q), p]))]
    tower = keras.Model([p, q], both, name="tower")
    left, right = keras.Input((5, 3), name="left"), keras.Input((5, 3), name="right")
    first, second = tower([left, right]), tower([shared(shared(right)), left], training=False)
    outputs = {"z": first[0], "a": L.Subtract()([first[1], second[1]]), "m": second[0]}
    return keras.Model({"right": right, "left": left}, outputs, name="named")


@model
def sequential(keras):
    L = keras.layers
    layers = [L.Embedding(7, 3, mask_zero=True), L.LSTM(2, return_sequences=True), L.GRU(2)]
    return keras.Sequential([keras.Input((6,), dtype="int32", name="padded"), *layers, L.Dense(2)])


def keras_ops(keras):
    if is_keras3(keras):
        return keras.ops
    import tensorflow

    return tensorflow


@model
def operations(keras):
    x, o = keras.Input((None, 4)), keras_ops(keras)
    y, row = keras.layers.Dense(4)(x), np.arange(4, dtype="float32")
    outputs = [x + y, 2 * x - 1, 1 - x / 3, x * row, -(x**2), abs(y)]
    outputs += [x[:, -1], x[:, 1::2, None, :2]]
    outputs += [o.exp(x), o.tanh(x), o.maximum(x, 0.5), o.where(x > y, x, 0.0), o.square(y)]
    outputs += [o.expand_dims(x, 1), o.transpose(x, [0, 2, 1]), o.reshape(x, [-1, 2])]
    outputs += [o.stack([x, y], axis=1), o.split(x, 2, axis=-1)[1], o.tile(x, [1, 2, 1])]
    outputs += [o.cast(x > 0, "float32"), o.argmax(x, axis=-1), o.cumsum(x, axis=1)]
    outputs += [o.pad(x, [[0, 0], [1, 2], [0, 0]])]
    outputs += [o.squeeze(x[:, :, :1], axis=2), o.unstack(x, axis=2)[2], o.nn.leaky_relu(x, 0.1)]
    outputs += [o.nn.gelu(x, approximate=True), o.nn.softmax(x), o.nn.relu(x), o.zeros_like(x)]
    outputs += [o.nn.depth_to_space(o.tile(o.stack([x, y], axis=1), [1, 1, 1, 2]), 2)]
    if is_keras3(keras):
        outputs += [o.mean(x, axis=1), o.sum(x, [1, 2], True), o.max(x, -1), o.std(x, 1)]
        outputs += [o.concatenate([x, y], axis=1), o.clip(x, -1, 1), o.normalize(x), o.flip(x, 1)]
        outputs += [o.einsum("btf,bsf->bts", x, y)]
        outputs += [x @ o.swapaxes(y, 1, 2), o.split(x, [1, 3], axis=2)[1], o.hard_sigmoid(x)]
        outputs += [keras.activations.relu(x, 0.1, 1.0), o.repeat(x, 2, axis=1), x[..., 0]]
    else:
        batch, time = o.shape(x)[0], o.shape(x)[1]
        outputs += [o.reduce_mean(x, axis=1), o.reduce_sum(x, [1, 2], True), o.reduce_max(x, -1)]
        outputs += [o.concat([x, y], 1), o.clip_by_value(x, -1, 1), o.math.l2_normalize(x, -1)]
        outputs += [o.matmul(x, y, transpose_b=True), o.split(x, [1, -1, 1], axis=2)[1]]
        outputs += [o.reshape(x, (batch, time * 2, 2)), x[:, : time - 1], o.reverse(x, [1])]
        outputs += [x + o.cast(o.range(time), "float32")[:, None], o.gather(x, [2, 0], axis=2)]
        outputs += [o.reshape(y, o.shape(x)), o.norm(x, axis=-1), o.one_hot(o.argmax(x, 2), 4)]
        outputs += [o.nn.bias_add(x, row), o.nn.bias_add(x[:, :2], row[:2], data_format="NCW")]
        outputs += [o.image.resize(x[..., None], (time * 2, 3), method="nearest")]
    return keras.Model(x, outputs)

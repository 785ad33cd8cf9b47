"""A two-layer convolutional net on 28x28 images, against the same net in Keras."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Options, Table, factor, ms, take_turns
from nnops import backend as K
from nnops import nnet as N

IMAGE, CLASSES = (28, 28, 1), 10
NAMES = ["nnops", "Keras graph", "Keras XLA"]


def run(options: Options) -> Iterator[Table]:
    tf = harness.tensorflow(options.threads)
    table = Table("Convolutional net", ["ms", *NAMES, "speed over the faster Keras"])
    table.note = (
        "Two 3x3 convolutions of 32 and 64 filters, each with relu and pooling, then Dense."
    )
    for label, batch, make in [
        ("inference on `exact`, batch 1", 1, inference),
        ("inference on `exact`, batch 128", 128, inference),
        ("step with Adam on `tensorflow`, batch 128", 128, training),
    ]:
        images = np.random.default_rng(0).random((batch, *IMAGE), np.float32)
        calls = make(tf, images)
        first, *others = [call() for call in calls]
        for other in others:
            np.testing.assert_allclose(other, first, atol=1e-4)
        times = take_turns(dict(zip(NAMES, calls, strict=True)), 3 * options.rounds)
        gain = min(times["Keras graph"], times["Keras XLA"]) / times["nnops"]
        table.add(label, *map(ms, times.values()), factor(gain))
    yield table


def nnops_net() -> tuple[Any, Any, list[np.ndarray]]:
    """The input, the logits and the weights' values."""
    convolutions = [N.Conv(filters, 3, activation=K.relu) for filters in (32, 64)]
    stages = [op for convolution in convolutions for op in (convolution, N.Pool(2))]
    net = N.Sequence([*stages, N.Flatten(), N.Dense(CLASSES)])
    x = K.placeholder((None, *IMAGE))
    return x, net(x), [K.get_value(parameter) for parameter in net.parameters]


def keras_net(weights: list[np.ndarray]) -> Any:
    import keras
    from keras import layers

    convolutions = [layers.Conv2D(filters, 3, activation="relu") for filters in (32, 64)]
    stages = [layer for conv in convolutions for layer in (conv, layers.MaxPooling2D(2))]
    net = keras.Sequential([keras.Input(IMAGE), *stages, layers.Flatten(), layers.Dense(CLASSES)])
    net.set_weights(weights)
    return net


def inference(tf: Any, images: np.ndarray) -> list[Callable[[], Any]]:
    x, logits, weights = nnops_net()
    ours, net, given = (
        K.function(x, logits, engine="exact"),
        keras_net(weights),
        tf.constant(images),
    )
    graph, xla = (tf.function(lambda x: net(x), jit_compile=jit) for jit in (False, True))
    return [lambda: ours(images), lambda: graph(given).numpy(), lambda: xla(given).numpy()]


def training(tf: Any, images: np.ndarray) -> list[Callable[[], Any]]:
    import keras

    x, logits, weights = nnops_net()
    labels = np.eye(CLASSES, dtype=np.float32)[np.arange(len(images)) % CLASSES]
    y = K.placeholder((None, CLASSES))
    loss = K.losses.softmax_cross_entropy(y, logits)
    ours = K.function([x, y], loss, K.optimizers.Adam().minimize(loss))

    def keras_step(xla: bool) -> Callable[[], Any]:
        net, optimizer = keras_net(weights), keras.optimizers.Adam()
        optimizer.build(net.trainable_weights)
        objective = keras.losses.CategoricalCrossentropy(from_logits=True)

        @tf.function(jit_compile=xla)
        def step(x: Any, y: Any) -> Any:
            with tf.GradientTape() as tape:
                loss = objective(y, net(x, training=True))
            optimizer.apply(tape.gradient(loss, net.trainable_weights))
            return loss

        given = tf.constant(images), tf.constant(labels)
        return lambda: step(*given).numpy()

    return [lambda: ours(images, labels), keras_step(False), keras_step(True)]

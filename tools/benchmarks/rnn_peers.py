"""One recurrent layer, with the same weights and input, in nnops and in each peer."""

from typing import Any, NamedTuple

import numpy as np

from benchmarks import harness
from benchmarks.harness import Call
from nnops import backend as K

# Where each peer's gates lie in cuDNN's order. PyTorch's order is cuDNN's.
KERAS_GATES = {"lstm": [0, 1, 2, 3], "gru": [1, 0, 2]}
ONNX_GATES = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}


class Size(NamedTuple):
    batch: int
    time: int
    inputs: int
    units: int


class Case:
    """Each `*_infer` gives a call that returns `y`. A `*_train` call takes an Adam step on
    `mean(y**2)`, and returns that loss."""

    def __init__(self, mode: str, size: Size, threads: int) -> None:
        self.mode, self.size, self.threads = mode, size, threads
        self.label = f"{mode.upper()} {tuple(size)}"
        rng, gates = np.random.default_rng(0), len(KERAS_GATES[mode])
        self.x = rng.standard_normal(size[:3], np.float32)
        self.w, self.r, self.w_bias, self.r_bias = (
            (rng.uniform(-1, 1, (gates, size.units, *last)) / size.units**0.5).astype(np.float32)
            for last in ([size.inputs], [size.units], [], [])
        )

    def _stacked(self, order: Any) -> list[np.ndarray]:
        return [np.concatenate(a[order]) for a in (self.w, self.r, self.w_bias, self.r_bias)]

    def _nnops(self) -> tuple[K.Tensor, K.Tensor]:
        values = [*self.w, *self.r], [*self.w_bias, *self.r_bias]
        weights, biases = K.init_rnn(self.size.inputs, self.size.units, 1, self.mode, *values)
        x = K.placeholder((None, None, self.size.inputs))
        flat = K.params_to_cudnn(weights, biases)
        return x, K.cudnn_rnn(x, self.size.units, self.mode, parameters=flat)[0]

    def nnops_infer(self) -> Call:
        function = K.function(*self._nnops())
        return lambda: function(self.x)

    def nnops_train(self, engine: str) -> Call:
        x, y = self._nnops()
        loss = K.mean(K.square(y))
        function = K.function(x, loss, K.optimizers.Adam().minimize(loss), engine=engine)
        return lambda: function(self.x)

    def _keras(self) -> Any:
        import keras

        kind = keras.layers.LSTM if self.mode == "lstm" else keras.layers.GRU
        layer = kind(self.size.units, return_sequences=True)
        layer.build(self.x.shape)
        w, r, w_bias, r_bias = self._stacked(KERAS_GATES[self.mode])
        bias = w_bias + r_bias if self.mode == "lstm" else np.stack([w_bias, r_bias])
        layer.set_weights([w.T, r.T, bias])
        return layer

    def keras_infer(self) -> Call:
        tf, layer = harness.tensorflow(self.threads), self._keras()
        function, x = tf.function(lambda x: layer(x)), tf.constant(self.x)
        return lambda: function(x).numpy()

    def keras_train(self, xla: bool) -> Call:
        import keras

        tf, layer = harness.tensorflow(self.threads), self._keras()
        optimizer, x = keras.optimizers.Adam(), tf.constant(self.x)
        optimizer.build(layer.trainable_weights)

        @tf.function(jit_compile=xla)
        def step(x: Any) -> Any:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(layer(x, training=True)))
            optimizer.apply(tape.gradient(loss, layer.trainable_weights))
            return loss

        return lambda: step(x).numpy()

    def _torch(self) -> tuple[Any, Any]:
        import torch

        torch.set_num_threads(self.threads)
        kind = torch.nn.LSTM if self.mode == "lstm" else torch.nn.GRU
        module = kind(self.size.inputs, self.size.units, batch_first=True)
        arrays = map(torch.from_numpy, self._stacked(slice(None)))
        module.load_state_dict(dict(zip(module.state_dict(), arrays, strict=True)))
        return module, torch.from_numpy(self.x)

    def torch_infer(self) -> Call:
        import torch

        module, x = self._torch()
        return torch.inference_mode()(lambda: module(x)[0].numpy())

    def torch_train(self) -> Call:
        import torch

        module, x = self._torch()
        optimizer = torch.optim.Adam(module.parameters(), fused=True)

        def step() -> float:
            optimizer.zero_grad()
            loss = module(x)[0].square().mean()
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    def onnx_infer(self) -> Call:
        """ONNX Runtime gets its input time-major, as it prefers, and its output is only viewed."""
        from onnx import TensorProto, helper, numpy_helper

        w, r, *biases = self._stacked(ONNX_GATES[self.mode])
        constants = {"W": w, "R": r, "B": np.concatenate(biases)}
        extra = {"linear_before_reset": 1} if self.mode == "gru" else {}
        node = helper.make_node(
            self.mode.upper(), ["X", *constants], ["Y"], hidden_size=self.size.units, **extra
        )
        x = np.ascontiguousarray(self.x.swapaxes(0, 1))
        graph = helper.make_graph(
            [node],
            self.mode,
            [helper.make_tensor_value_info("X", TensorProto.FLOAT, x.shape)],
            [helper.make_tensor_value_info("Y", TensorProto.FLOAT, None)],
            [numpy_helper.from_array(array[None], name) for name, array in constants.items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
        session = harness.onnx_session(model.SerializeToString(), self.threads)
        return lambda: session.run(None, {"X": x})[0][:, 0].swapaxes(0, 1)

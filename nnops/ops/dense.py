"""The fully connected op."""

from nnops import backend as K
from nnops import validate
from nnops.graph import Tensor
from nnops.module import (
    Activation,
    Init,
    NNOps,
    Regularizer,
    as_activation,
    built_in,
    check_init,
    regularize,
)
from nnops.ops.inputs import check_input, input_features
from nnops.roles import Bias, Weight


@built_in()
class Dense(NNOps):
    """A fully connected layer on the last axis: `[..., in] -> [..., num_units]`.

    It computes `activation(X @ W + b)`, with the parameters `W [in, num_units]` and
    `b [num_units]`.
    """

    def __init__(
        self,
        num_units: int,
        W_init: Init = K.initializers.glorot_uniform,
        b_init: Init | None = 0.0,
        activation: Activation = None,
        name: str | None = None,
        *,
        W_regularizer: Regularizer = None,
        b_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
    ) -> None:
        super().__init__(name)
        regularize(self, W=W_regularizer, b=b_regularizer, activity=activity_regularizer)
        self.num_units = validate.positive(num_units, "num_units")
        self.W_init = check_init(W_init, "W_init")
        self.b_init = check_init(b_init, "b_init", optional=True)
        self.activation = as_activation(activation)

    def _initialize(self) -> None:
        self.config.create_params(
            self.W_init, (input_features(self), self.num_units), "W", roles=Weight
        )
        if self.b_init is not None:
            self.config.create_params(self.b_init, (self.num_units,), "b", roles=Bias)

    def _apply(self, X: Tensor) -> Tensor:
        check_input(X, features=self.W.shape[0])
        product = K.dot(X, self.W)
        return self.activation(product + self.b if "b" in self.config else product)

    def _transpose(self) -> "Dense":
        b_init = None if self.b_init is None else 0.0
        return Dense(self.W.shape[0], self.W.T, b_init, self.activation)

"""The look-up table."""

from nnops import backend as K
from nnops import validate
from nnops.errors import DTypeError, ShapeError
from nnops.graph import Tensor, apply
from nnops.module import Init, NNOps, Regularizer, built_in, check_init, first_input, regularize
from nnops.ops.dense import Dense
from nnops.ops.masking import masked
from nnops.roles import EmbeddingWeight


@built_in(added={"mask_zero": False})
class Embedding(NNOps):
    """A table of vectors, looked up by integer id: `[...] -> [..., output_size]`.

    It computes `W[ids]`, with the parameter `W [input_size, output_size]`.

    Args:
        input_size: The number of ids. An id outside `0 .. input_size - 1` is an error.
        output_size: The width of each vector.
        W_init: The default is uniform between -0.05 and 0.05.
        mask_zero: Treat the id 0 in `ids [B, T]` as padding, and start a step mask that leaves it
            out.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        W_init: Init = K.initializers.uniform,
        name: str | None = None,
        *,
        mask_zero: bool = False,
        W_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
    ) -> None:
        super().__init__(name)
        regularize(self, W=W_regularizer, activity=activity_regularizer)
        self.input_size = validate.positive(input_size, "input_size")
        self.output_size = validate.positive(output_size, "output_size")
        self.W_init = check_init(W_init, "W_init")
        self.mask_zero = validate.flag(mask_zero, "mask_zero")

    def _initialize(self) -> None:
        _check_ids(first_input(self))
        shape = (self.input_size, self.output_size)
        self.config.create_params(self.W_init, shape, "W", roles=EmbeddingWeight)

    def _apply(self, X: Tensor) -> Tensor:
        _check_ids(X)
        if self.mask_zero and X.ndim > 2:
            raise ShapeError.of_op(
                f"expects ids [batch, time] with mask_zero, got shape {X.shape}; put it in a "
                "TimeDistributed for nested sequences"
            )
        y = apply("take", self.W, X, axis=0)  # K.take would count a negative id from the end
        return masked(y, K.not_equal(X, 0)) if self.mask_zero and X.ndim == 2 else y

    def _transpose(self) -> Dense:
        return Dense(self.input_size, self.W.T, None)


def _check_ids(X: Tensor) -> None:
    if X.dtype.kind not in "iu":
        raise DTypeError.of_op(
            f"expects integer ids, got {X.dtype}; give the input an integer dtype"
        )

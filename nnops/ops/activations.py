"""Activations that have parameters."""

from collections.abc import Sequence

from nnops import backend as K
from nnops import validate
from nnops.errors import ShapeError
from nnops.graph import Tensor
from nnops.graph.spec import as_axes
from nnops.module import Init, NNOps, built_in, check_init, first_input
from nnops.ops.inputs import check_input, with_known_sizes
from nnops.roles import Parameter


@built_in()
class PReLU(NNOps):
    """A ReLU whose slope for negative inputs is learned. It keeps the input's shape.

    It gives `X` where that is positive, and `alpha * X` elsewhere.

    Args:
        shared_axes: The axes, besides the batch, along which one slope serves every entry. `"auto"`
            is every axis but the last, which gives `alpha [channels]`. Otherwise `alpha` has the
            shape of one sample, with size 1 on these axes.
    """

    def __init__(
        self,
        alpha_init: Init = 0.25,
        shared_axes: int | Sequence[int] | str = "auto",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.alpha_init = check_init(alpha_init, "alpha_init")
        is_plain = isinstance(shared_axes, str | list | tuple) and shared_axes in ("auto", (), [])
        self.shared_axes = shared_axes if is_plain else validate.axes(shared_axes, "shared_axes")

    def _initialize(self) -> None:
        check_input(first_input(self))
        shape = list(self.input_shape[-1:] if len(self.input_shape) > 1 else ())
        if self.shared_axes != "auto":
            shared = as_axes(self.shared_axes, len(self.input_shape))
            shape = [1 if i in shared else n for i, n in enumerate(self.input_shape)][1:]
        self.config.create_params(self.alpha_init, shape, "alpha", roles=Parameter)

    def _apply(self, X: Tensor) -> Tensor:
        wanted = (1,) * (X.ndim - self.alpha.ndim) + self.alpha.shape
        if X.ndim <= self.alpha.ndim or any(
            n != 1 and size not in (n, None) for n, size in zip(wanted, X.shape, strict=True)
        ):
            raise ShapeError.of_op(
                f"has slopes of shape {self.alpha.shape} for the last axes, got shape {X.shape}"
            )
        X = with_known_sizes(self, X, {axis: n for axis, n in enumerate(wanted) if n != 1})
        return K.where(X > 0, X, self.alpha * X)

    def _transpose(self) -> "PReLU":
        return PReLU(shared_axes=self.shared_axes)

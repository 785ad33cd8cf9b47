"""The backend, imported as `K`: symbolic tensors, and the functions that run them.

A function becomes public by its name in the `__all__` of its own module.
"""

# ruff: noqa: F403

from nnops import roles as role
from nnops.backend import (
    control,
    elementwise,
    functions,
    initializers,
    losses,
    metrics,
    optimizers,
    products,
    queries,
    random,
    reductions,
    regularizers,
    rnn,
    rnn_params,
    schedules,
    sequences,
    shapes,
    sorting,
    state,
    tensorflow_dispatch,
    windows,
)
from nnops.backend.control import *
from nnops.backend.elementwise import *
from nnops.backend.functions import *
from nnops.backend.products import *
from nnops.backend.queries import *
from nnops.backend.random import *
from nnops.backend.reductions import *
from nnops.backend.rnn import *
from nnops.backend.rnn_params import *
from nnops.backend.sequences import *
from nnops.backend.shapes import *
from nnops.backend.sorting import *
from nnops.backend.state import *
from nnops.backend.windows import *
from nnops.graph import Tensor, Variable
from nnops.settings import get_rng

__all__ = ["role", "initializers", "regularizers", "losses", "metrics", "optimizers", "schedules"]
__all__ += ["Tensor", "Variable", "get_rng"]
__all__ += functions.__all__
__all__ += elementwise.__all__
__all__ += control.__all__
__all__ += products.__all__
__all__ += sorting.__all__
__all__ += sequences.__all__
__all__ += queries.__all__
__all__ += random.__all__
__all__ += reductions.__all__
__all__ += rnn.__all__
__all__ += rnn_params.__all__
__all__ += shapes.__all__
__all__ += state.__all__
__all__ += windows.__all__

tensorflow_dispatch.install()

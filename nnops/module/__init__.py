"""What an op is: `NNOps`, with its parameters, calls, configs and traces.

Start with `op.py`. The other files work on its `Op`, and `base.py` joins them as `NNOps`.
"""

# ruff: noqa: F401

from nnops.module.base import NNOps, add_trainable_weights
from nnops.module.configs import from_config
from nnops.module.functions import Activation, OpLike, as_activation, as_op
from nnops.module.op import OutputLayout, arguments_of, first_input, place, type_name
from nnops.module.parameters import Init, check_init
from nnops.module.penalties import Regularizer, regularize
from nnops.module.registry import built_in
from nnops.module.wrappers import Lambda

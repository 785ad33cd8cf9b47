"""What an op is: `NNOps`, with its parameters, calls, configs and traces.

Start with `op.py`. The other files work on its `Op`, and `base.py` joins them as `NNOps`.
"""

from nnops.module.base import NNOps, add_trainable_weights
from nnops.module.configs import from_config
from nnops.module.functions import Activation, OpLike, as_activation, as_op
from nnops.module.op import OutputLayout, arguments_of, first_input, place, type_name
from nnops.module.parameters import Init, check_init
from nnops.module.penalties import Regularizer, regularize
from nnops.module.registry import built_in
from nnops.module.wrappers import Lambda

__all__ = [
    "Activation",
    "Init",
    "Lambda",
    "NNOps",
    "OpLike",
    "OutputLayout",
    "Regularizer",
    "add_trainable_weights",
    "arguments_of",
    "as_activation",
    "as_op",
    "built_in",
    "check_init",
    "first_input",
    "from_config",
    "place",
    "regularize",
    "type_name",
]

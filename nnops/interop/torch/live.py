"""What a live PyTorch module has besides its tensors: a training mode, and forward hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from nnops.errors import IncompatibleWeightsError
from nnops.graph.traversal import leaves

if TYPE_CHECKING:
    from torch.nn import Module


def _hooks(module: "Module") -> list[Callable[..., object]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def _computes_a_weight(hook: object) -> bool:
    """Whether `hook` is one of `torch.nn.utils`, whose tensors the importer knows."""
    from torch.nn.utils.prune import BasePruningMethod
    from torch.nn.utils.spectral_norm import SpectralNorm
    from torch.nn.utils.weight_norm import WeightNorm

    prunes = getattr(type(hook), "apply_mask", None) is BasePruningMethod.apply_mask
    return prunes or type(hook) in (WeightNorm, SpectralNorm)


def spectral_axes(module: "Module") -> dict[str, int]:
    """The `dim` of each spectral norm, which no tensor records."""
    from torch.nn.utils.spectral_norm import SpectralNorm

    return {hook.name: hook.dim for hook in _hooks(module) if isinstance(hook, SpectralNorm)}


def foreign_hooks(module: "Module") -> str:
    """The names of all other hooks."""
    others = (hook for hook in _hooks(module) if not _computes_a_weight(hook))
    return " and ".join(getattr(hook, "__name__", type(hook).__name__) for hook in others)


def refuse_changing_hooks(module: "Module", input_dim: int) -> None:
    """Call `module` without its foreign hooks and with them. Its weights stay as they were."""
    import torch

    shape = (3, input_dim) if isinstance(module, torch.nn.RNNCellBase) else (3, 3, input_dim)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 3
    x, cause = x.to(next(module.parameters())), None
    state = {name: value.clone() for name, value in module.state_dict().items()}
    try:
        for hook in filter(_computes_a_weight, _hooks(module)):
            hook(module, ())
        pairs = zip(leaves(module.forward(x.clone())), leaves(module(x)), strict=True)
        if all(torch.equal(*pair) for pair in pairs):
            return
    except Exception as error:  # it needs the model around it, so it cannot be judged
        cause = error
    module.load_state_dict(state, strict=False)
    raise IncompatibleWeightsError(
        f"its forward hook {foreign_hooks(module)} {'may change' if cause else 'changes'} what it "
        "computes. Remove the hook, or pass the state_dict() for the weights alone"
    ) from cause


@contextmanager
def evaluating(module: "Module") -> Iterator[None]:
    """Take `module` out of training mode for a while."""
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode

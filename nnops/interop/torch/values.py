"""Finding where a PyTorch module takes its inputs' values into Python, which no trace records."""

import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

_READS = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
    *("__bool__", "__int__", "__index__", "__float__", "__array__", "__contains__"),
}


def is_users_code(filename: str) -> bool:
    import torch

    return not Path(filename).is_relative_to(Path(torch.__file__).parent)


def value_reads(module: "torch.nn.Module", inputs: Sequence["torch.Tensor"]) -> list[str]:
    """The lines that do so on these inputs, each as `file:number`."""
    import torch
    from torch.utils._pytree import tree_leaves

    inputs = [x.clone() for x in inputs]
    derived = {id(x): x for x in inputs}  # alive, so that no id is used twice
    lines: dict[str, None] = {}

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **(kwargs or {}))
            if any(id(x) in derived for x in tree_leaves((args, kwargs))):
                name = getattr(func, "__name__", "")
                made = tree_leaves(args[0] if name == "__setitem__" else result)
                derived.update((id(y), y) for y in made if torch.is_tensor(y))
                if name in _READS:
                    *_, caller = (
                        frame
                        for frame in traceback.extract_stack()[:-1]
                        if frame.name not in (name, "handle_torch_function")
                    )
                    if is_users_code(caller.filename):
                        lines[f"{caller.filename}:{caller.lineno}"] = None
            return result

    with Watcher():
        module(*inputs)
    return list(lines)

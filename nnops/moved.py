"""Modules that have moved. Pickles name modules, so the old paths still import."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module, and the one that now has its classes and functions.
MOVED = {
    "nnops.interop.keras_layer": "nnops.interop.keras.layer",
    "nnops.interop.returned": "nnops.interop.keras.rnn_writer",
    "nnops.interop.to_onnx": "nnops.interop",
    "nnops.interop.to_onnx.model": "nnops.interop",
    "nnops.interop.to_tensorflow": "nnops.interop",
    "nnops.interop.weights": "nnops.interop.refusals",
    "nnops.ops.base": "nnops.module.base",
    "nnops.ops.configs": "nnops.module.configs",
    "nnops.ops.functions": "nnops.module.wrappers",
    "nnops.ops.record": "nnops.module.op",
    "nnops.ops.registry": "nnops.module.parameters",
    "nnops.ops.trace": "nnops.module.trace",
    "nnops.ops.traced": "nnops.module.loaded",
    "nnops.ops.tracing": "nnops.module.variants",
    "nnops.ops.transposed": "nnops.module.wrappers",
}


class _Redirect:
    """Finds and loads an old module, as a view of the new one."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name in MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, old: ModuleType) -> None:
        new = vars(importlib.import_module(MOVED[old.__name__]))
        vars(old).update({name: new[name] for name in new if not name.startswith("__")})


sys.meta_path.append(_Redirect())

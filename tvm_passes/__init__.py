"""Exact BatchNorm folding and fast CNN kernels for Apache TVM. Other modules are internal.

Each name is imported when it is first used, so that running a saved model needs no compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import installed, registration
from .errors import Error

if TYPE_CHECKING or installed.HAS_RELAY:
    from . import ops, relax, relay
    from .deploy.profile import target
    from .passes import FoldBatchNorm, LowerBatchNorm
if TYPE_CHECKING:
    from .build import compile
    from .quantization import quantize
    from .runtime.model import Model, load
elif installed.HAS_RELAY:
    Model, compile, load, quantize = (
        installed.unavailable(f"tvm_passes.{n}") for n in ("Model", "compile", "load", "quantize")
    )
registration.register()

_HOMES = {
    "FoldBatchNorm": ".passes",
    "LowerBatchNorm": ".passes",
    "Model": ".runtime.model",
    "compile": ".build",
    "load": ".runtime.model",
    "quantize": ".quantization",
    "target": ".deploy.profile",
}
_MODULES = ("gradient", "ops", "relax", "relay")
__all__ = [
    "Error",
    "FoldBatchNorm",
    "LowerBatchNorm",
    "Model",
    "compile",
    "load",
    "ops",
    "quantize",
    "relax",
    "relay",
    "target",
]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name], __name__), name)
    if name in _MODULES:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

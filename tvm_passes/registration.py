"""What `import tvm_passes` adds to TVM: the names of passes, and instance norm's gradient.

Importing us does not import TVM, so they are added once both are there, whichever came first. Each
is a stand-in that imports the real thing, since one of our own modules may be half imported.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from itertools import product
from types import ModuleType
from typing import Any

from .installed import HAS_RELAY, imported

PIPELINE = "tvm_passes"
_NORM = "relax.nn.instance_norm"


def _stand_in(module: str, function: str) -> Any:
    return lambda *args, **options: getattr(import_module(module, __package__), function)(
        *args, **options
    )


def _register(tvm: Any) -> None:
    add_function = tvm.register_func if HAS_RELAY else tvm.register_global_func
    # TVM looks under "transform." for the passes that another one lists as required.
    for prefix, name in product(("", "transform."), ("FoldBatchNorm", "LowerBatchNorm")):
        add_function(f"{prefix}tvm_passes.{name}", _stand_in(".passes", name), override=True)
    # TVM's runtime can be installed without its compiler.
    if HAS_RELAY or not hasattr(tvm, "relax"):
        return
    # TVM raises if the name is taken, as it is when this package is loaded again.
    if PIPELINE not in tvm.relax.pipeline.PIPELINE_MAP:
        tvm.relax.register_pipeline(PIPELINE)(_stand_in(".relax", "pipeline"))
    if tvm.ir.Op.get(_NORM).get_attr("FPrimalGradient") is None:
        # At the lowest level, so that a user's own comes first.
        tvm.relax.op.register_gradient(_NORM, _stand_in(".gradient", "gradient"), level=1)


class _AfterTvm:
    """A finder for `sys.meta_path`, which leaves the finding to the others."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "tvm":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _AfterTvm))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                with suppress(ValueError):
                    sys.meta_path.remove(self)
                _register(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register() -> None:
    if tvm := imported("tvm"):
        _register(tvm)
    else:
        sys.meta_path.insert(0, _AfterTvm())

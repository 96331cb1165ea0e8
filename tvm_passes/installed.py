"""The TVM that is installed, as far as can be known without importing it, which takes seconds."""

from __future__ import annotations

import runpy
import sys
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from .errors import Error


@cache
def folder(package: str) -> Path:
    if not (spec := find_spec(package)) or not spec.origin:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    return Path(spec.origin).parent


HAS_RELAY = PathFinder.find_spec("relay", [str(folder("tvm"))]) is not None


def imported(name: str) -> Any:
    """A module, if anyone has imported it. This waits for a thread that is still doing so."""
    return import_module(name) if sys.modules.get(name) else None


@cache
def tvm_version() -> str:
    """A wheel has it in a file that imports nothing."""
    if (file := folder("tvm") / "_version.py").exists():
        return str(runpy.run_path(str(file))["version"])
    import tvm

    return str(tvm.__version__)


def wrong_version(name: str) -> Error:
    """For a feature that needs the other version of TVM."""
    if HAS_RELAY:
        return Error(
            f"{name} needs the Relax of TVM 0.27, and TVM {tvm_version()} is installed: use "
            "tvm_passes.relay with this one, or `pip install apache-tvm` in another environment"
        )
    return Error(
        f"{name} needs Relay, which TVM {tvm_version()} does not have: use tvm_passes.relax with "
        "this one, or install tvm-passes with `pip install --no-deps` beside a TVM 0.19"
    )


def unavailable(name: str) -> Any:
    """Stands in for a function or a class that needs the other version of TVM."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise wrong_version(name)

    return refuse

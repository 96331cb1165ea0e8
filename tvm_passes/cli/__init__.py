"""The `tvm-passes` command."""

from __future__ import annotations

import signal
import sys
from typing import TYPE_CHECKING, NoReturn

from ..errors import Error
from ..installed import HAS_RELAY, wrong_version
from ..interrupts import interruptible

if TYPE_CHECKING or not HAS_RELAY:
    import typer

    from .output import printable


def _app() -> typer.Typer:
    from . import bench, compile, demo, explain, fold, quantize, run, targets, verify

    app = typer.Typer(
        help="Compile CNNs with TVM: BatchNorms folded, fast kernels, no tuning.",
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    running = demo.demo, compile.compile, run.run, verify.verify, bench.bench
    for command in (*running, explain.explain, fold.fold, quantize.quantize, targets.targets):
        app.command()(command)
    return app


def main() -> None:
    """Exit 0 on success, 1 if results differ, and 2 on bad input, with one line on stderr."""
    if HAS_RELAY:
        _refuse(str(wrong_version("the command line")))
    try:
        with interruptible():
            arguments = sys.argv[1:] or ["--help"]
            status = _app()(arguments, prog_name="tvm-passes", standalone_mode=False)
        sys.exit(status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Error as error:
        problem = str(error)
    except typer.TyperException as error:
        problem = error.format_message()
    _refuse(printable(" ".join(problem.split())))


def _refuse(problem: str) -> NoReturn:
    print(f"tvm-passes: error: {problem}", file=sys.stderr)
    sys.exit(2)

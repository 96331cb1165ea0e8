"""The `tvm-passes` command."""

import signal
import sys
from typing import TYPE_CHECKING, NoReturn

from ..errors import Error
from ..installed import HAS_RELAY, wrong_version
from ..interrupts import interruptible
from .text import printable

if TYPE_CHECKING or not HAS_RELAY:
    import typer

    from .commands import app


def main() -> None:
    """Exit 0 on success, 1 if results differ, and 2 on bad input, with one line on stderr."""
    if HAS_RELAY:
        _refuse(str(wrong_version("the command line")))
    try:
        with interruptible():
            arguments = sys.argv[1:] or ["--help"]
            status = app(arguments, prog_name="tvm-passes", standalone_mode=False)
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

"""The `tvm-passes` command."""

import signal
import sys
from typing import TYPE_CHECKING, Any, NoReturn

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
            status = _invoke(sys.argv[1:] or ["--help"])
        sys.exit(status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Error as error:
        problem = str(error)
    except typer.TyperException as error:
        problem = error.format_message()
    _refuse(printable(" ".join(problem.split())))


def _invoke(arguments: list[str]) -> int | None:
    """A command is called directly. By way of its group, typer would import pydantic before the
    command's --help, which takes as long as all the rest."""
    group: Any = typer.main.get_command(app)
    command, name = group, "tvm-passes"
    if arguments[0] in group.commands:
        command, name, arguments = (
            group.commands[arguments[0]],
            f"{name} {arguments[0]}",
            arguments[1:],
        )
    return command.main(arguments, prog_name=name, standalone_mode=False)


def _refuse(problem: str) -> NoReturn:
    print(f"tvm-passes: error: {problem}", file=sys.stderr)
    sys.exit(2)

"""Results on stdout, progress on stderr. Markup and escapes in a model's names stay plain text."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from rich.table import Column, Table

from ..files import is_stdout, is_stream
from ..fold.report import Report
from .text import printable, size

T = TypeVar("T")
_console = partial(Console, markup=False, emoji=False, highlight=False)
_out, _err = _console(), _console(stderr=True)


@contextmanager
def beside(destination: Path) -> Iterator[None]:
    """Print to stderr instead, if the command's output file is stdout."""
    with redirect_stdout(sys.stderr) if is_stdout(destination) else nullcontext():
        yield


def wrote(path: Path) -> None:
    say(f"Wrote {path}" if is_stream(path) else f"Wrote {path} ({size(path.stat().st_size)})")


def say(text: str) -> None:
    _out.print(printable(text), soft_wrap=True)


def note(text: str) -> None:
    _err.print(printable(text), soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    grid = Table(*(Column(h, overflow="fold") for h in headings), box=box.SIMPLE_HEAD)
    for row in rows:
        grid.add_row(*map(printable, row))
    # In a file or a pipe a row stays on one line, so that a name can be searched for.
    (_out if _out.is_terminal else _console(width=1 << 16)).print(grid)


@contextmanager
def working(what: str, done: str | None = None) -> Iterator[None]:
    """A spinner on a terminal, then `done` with the time. A failure prints nothing here."""
    start = time.perf_counter()
    with _err.status(what):
        yield
    if done:
        note(f"{done} in {time.perf_counter() - start:.1f} s")


def rounds(numbers: range) -> Iterator[int]:
    """A bar that is redrawn between rounds only, so that no thread runs while one is timed."""
    options = {"auto_refresh": False, "transient": True, "disable": not _err.is_terminal}
    with Progress(console=_err, **options) as progress:  # type: ignore[arg-type]
        yield from progress.track(numbers, description="Timing")


def tracked(what: str, items: Iterable[T], count: int | None) -> Iterator[T]:
    """A bar on a terminal, then a line with the time. A failure prints nothing here."""
    start = time.perf_counter()
    with Progress(console=_err, transient=True, disable=not _err.is_terminal) as progress:
        yield from progress.track(items, count, description=escape(printable(what)))
    note(f"{what}: {time.perf_counter() - start:.1f} s")


def by_shape(items: Sequence[T], heading: Callable[[T], str]) -> Iterator[T]:
    """Of several, each is announced, so that what is printed for it comes under its shapes."""
    for item in items:
        if len(items) > 1:
            say(f"For {heading(item)}:")
        yield item


def fates(report: Report, only_left: bool = False) -> None:
    """A table for each kind of record that the report has."""
    for heading, records in ("BatchNorm", report.batch_norms), ("Scale+shift", report.scale_shifts):
        rows = [
            (r.name, r.action, f"into {', '.join(r.into)}" if r.into else r.reason)
            for r in records
            if not (only_left and r.into)
        ]
        if rows:
            table((heading, "Fate", "Where, or why not"), rows)


def summarize(report: Report, warn: Callable[[str], None] = note) -> None:
    counts = Counter(record.action for record in report.batch_norms)
    say(
        f"BatchNorms: {counts['folded']} of {len(report.batch_norms)} folded, "
        f"{counts['lowered']} lowered to scale+shift, {counts['kept']} kept"
    )
    if runs := report.scale_shifts:
        say(f"Constant scales and shifts: {sum(bool(r.into) for r in runs)} of {len(runs)} folded")
    for warning in report.warnings:
        warn(f"warning: {warning}")

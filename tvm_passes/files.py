"""Writing a file whole or not at all."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import Error, reported_as


def check_writable(path: Path) -> None:
    """Find the usual mistakes before any long work is done."""
    if path.is_dir():
        raise Error(f"cannot write {path}: it is a folder")
    if not path.resolve().parent.is_dir():
        raise Error(f"cannot write {path}: there is no folder {path.parent}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` only if all goes well."""
    check_writable(path)
    with (
        reported_as(f"cannot write {path}"),
        tempfile.TemporaryDirectory(prefix=".tvm-passes-", dir=path.resolve().parent) as folder,
    ):
        draft = Path(folder, "draft" + path.suffix)
        yield draft
        draft.replace(path.resolve())

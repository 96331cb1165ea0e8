"""Writing a file whole or not at all."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import reported_as


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` only if all goes well."""
    with (
        reported_as(f"cannot write {path}"),
        tempfile.TemporaryDirectory(prefix=".tvm-passes-", dir=path.resolve().parent) as folder,
    ):
        draft = Path(folder, "draft" + path.suffix)
        yield draft
        draft.replace(path.resolve())

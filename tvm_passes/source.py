"""The model that `compile` is given. It is read only if the cache cannot answer for it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import Error
from .installed import imported

if TYPE_CHECKING:
    from .program import Program

_MOST_BYTES = 2 << 30
"""Of an ONNX file."""


class Source:
    def __init__(self, model: Any, read: Callable[[bytes | None], Program] | None = None) -> None:
        """`read` is in place of `read_program`, and is given the model's content, if known."""
        self._model, self._read = model, read
        self._program: Program | None = None
        self._content: bytes | None = None
        """Of an ONNX model that holds its own weights, as it was when its digest was taken."""
        self._stamps: dict[Path, object] = {}

    def program(self) -> Program:
        if self._program is None:
            from .program import read_program

            program = (self._read or partial(read_program, self._model))(self._content)
            for path, stamp in self._stamps.items():
                if _stamp(path) != stamp:
                    raise Error(f"{path} changed while it was being read")
            self._program, self._model, self._content = program, None, None
        return self._program

    def detach(self) -> None:
        """From now on the caller may change the model, or remove its files."""
        if self._content is None:
            self.program()

    def digest(self) -> str | None:
        """Of all its bytes. None if it has none, or has a fault that `program` will report."""
        onnx = imported("onnx")
        if onnx and isinstance(self._model, onnx.ModelProto):
            with suppress(Exception):  # It is over 2 GiB.
                self._content = content = self._model.SerializeToString(deterministic=True)
                return hashlib.sha256(content).hexdigest()
        elif isinstance(self._model, str | os.PathLike):
            with suppress(OSError, RuntimeError, ValueError, Error):
                return self._digest_of_files(Path(self._model).expanduser())
        return None

    def _digest_of_files(self, path: Path) -> str | None:
        if path.suffix.lower() == ".pt2":
            return self._digest_of_each([path])
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            return None
        # Each external tensor has a key of that name.
        stamp, content = _stamp(path), path.read_bytes()
        if b"location" in content:
            from .onnx.read import external_files

            if others := sorted(external_files(path)):
                self._stamps[path] = stamp
                return self._digest_of_each(others, content)
        self._content = content
        return hashlib.sha256(content).hexdigest()

    def _digest_of_each(self, paths: list[Path], first: bytes = b"") -> str | None:
        if not all(path.is_file() for path in paths):
            return None
        digest = hashlib.sha256(first)
        for path in paths:
            self._stamps[path] = _stamp(path)
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def _stamp(path: Path) -> object:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None

"""The folder of finished builds, which any number of processes share without locks.

An entry is one file, `KEY.CHECKSUM.SUFFIX`. It is made in a draft folder and renamed, so it appears
whole, and it is never written to again. Whatever goes wrong here costs only the caching.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
import stat
import tempfile
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import Error, reported_as

VARIABLE = "TVM_PASSES_CACHE"
LIMIT = 4_000_000_000
"""Bytes. Past it, the entries that were used longest ago are removed."""
_BUILD, _NOTE, _DRAFT = "so", "json", "tvm-passes-draft-"
_ENTRY = re.compile(rf"[0-9a-f]{{64}}\.[0-9a-f]{{8}}\.({_BUILD}|{_NOTE})")
_BLOCK = 4096
"""The least that a file is counted as, so that small ones are bounded in number too."""


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    last_used: float

    @property
    def is_build(self) -> bool:
        return self.path.suffix == f".{_BUILD}"


def folder() -> Path | None:
    """None if the cache is turned off."""
    if (named := os.environ.get(VARIABLE)) is not None:
        return Path(os.path.abspath(os.path.expanduser(named))) if named else None
    homes = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")
    return next((Path(home, "tvm-passes") for home in homes if os.path.isabs(home)), None)


def refusal(folder: Path) -> str | None:
    """Why a folder is not used. Its entries are code, which we run."""
    try:
        status = folder.stat()
    except FileNotFoundError:
        return None
    except OSError as error:
        return error.strerror
    return _not_private(status) if stat.S_ISDIR(status.st_mode) else "it is not a folder"


def _not_private(status: os.stat_result) -> str | None:
    if status.st_uid != os.geteuid():
        return "it belongs to another user"
    return "other users can write to it" if status.st_mode & 0o022 else None


def entries(folder: Path) -> list[Entry]:
    found = []
    for path in _listed(folder):
        # Another process may have just removed it.
        with suppress(OSError):
            if _ENTRY.fullmatch(path.name):
                found.append(Entry(path, (status := path.stat()).st_size, status.st_atime))
    return found


def _listed(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []


def clear(folder: Path) -> None:
    """Only our own files are removed. Models that are running keep theirs open."""
    with reported_as(f"cannot clear the cache {folder}"):
        _remove_abandoned_drafts(folder)
        for entry in entries(folder):
            entry.path.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    """A draft's lock ends with its process, even one that is killed. An empty draft is left, since
    its writer may be about to take the lock."""
    for path in _listed(folder):
        if path.name.startswith(_DRAFT) and _listed(path):
            with suppress(OSError), _locked(path):
                shutil.rmtree(path)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _checksum(file: BinaryIO) -> str:
    total, buffer = 0, bytearray(4 << 20)
    while size := file.readinto(buffer):  # type: ignore[attr-defined]
        total = zlib.crc32(memoryview(buffer)[:size], total)
    file.seek(0)
    return f"{total:08x}"


@dataclass(frozen=True)
class Cache:
    folder: Path

    @staticmethod
    def of_user() -> Cache | None:
        """None if it is turned off, or cannot be trusted."""
        if not (path := folder()):
            return None
        with suppress(OSError):
            path.mkdir(0o700, parents=True)
        if why := refusal(path):
            warnings.warn(f"the cache {path} is not used: {why}", stacklevel=1)
        return None if why else Cache(path)

    def find(self, key: str, suffix: str = _BUILD) -> BinaryIO | None:
        """The entry, checked and open. One that is damaged is removed."""
        for path in _listed(self.folder):
            if path.name.startswith(f"{key}.") and path.suffix == f".{suffix}":
                with suppress(OSError):
                    if file := self._opened(path):
                        return file
                    path.unlink()
        return None

    def _opened(self, path: Path) -> BinaryIO | None:
        # The open file's owner is checked, since the folder's path may since lead elsewhere.
        file = path.open("rb")
        status = os.fstat(file.fileno())
        if _not_private(status) or path.suffixes[0] != f".{_checksum(file)}":
            file.close()
            return None
        with suppress(OSError):
            os.utime(file.fileno(), ns=(time.time_ns(), status.st_mtime_ns))
        return file

    def store(
        self, key: str, write: Callable[[Path], object], suffix: str = _BUILD
    ) -> BinaryIO | None:
        """The new entry, open. `write` may keep other files beside the one that it is given."""
        with suppress(OSError, Error):
            _remove_abandoned_drafts(self.folder)
            with (
                tempfile.TemporaryDirectory(prefix=_DRAFT, dir=self.folder) as drafts,
                _locked(Path(drafts)),
            ):
                Path(drafts, "locked").touch()
                write(draft := Path(drafts, f"entry.{suffix}"))
                draft.chmod(0o600)
                file = draft.open("rb")
                if (size := draft.stat().st_size) <= LIMIT:
                    self._make_room(size)
                    draft.replace(self.folder / f"{key}.{_checksum(file)}.{suffix}")
                return file
        return None

    def _make_room(self, size: int) -> None:
        for entry in sorted(entries(self.folder), key=lambda entry: -entry.last_used):
            if (size := size + max(entry.size, _BLOCK)) > LIMIT:
                entry.path.unlink(missing_ok=True)

    def noted(self, key: str, find_out: Callable[[], Any]) -> Any:
        """A small fact, as JSON, that would otherwise need the model to be read."""
        if file := self.find(key, _NOTE):
            with file:
                return json.load(file)
        fact = find_out()
        if file := self.store(key, lambda path: path.write_text(json.dumps(fact)), _NOTE):
            file.close()
        return fact

"""Writing files whole or not at all, and never over an input or someone else's file."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .errors import Error, reported_as

MARK = "Written by tvm-passes"
"""A file in a bundle or a dump holds this, and so may be replaced."""


def is_stream(path: Path) -> bool:
    """A pipe, a device or this process's stdout: it is written to, and cannot be replaced."""
    return path.exists() and not path.is_dir() and (not path.is_file() or is_stdout(path))


def is_stdout(path: Path) -> bool:
    return path.exists() and Path("/dev/stdout").exists() and path.samefile("/dev/stdout")


def nearest_folder(path: Path) -> Path:
    """The first above `path` that exists. A draft made there can be renamed to `path`."""
    nearest = next(parent for parent in path.resolve().parents if parent.exists())
    if not nearest.is_dir():
        raise Error(f"cannot write {path}: {nearest} is not a folder")
    return nearest


def _drafts_for(path: Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=".tvm-passes-", dir=nearest_folder(path))


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Find the usual mistakes before any long work is done."""
    with reported_as(f"cannot write {path}"):
        if path.is_dir():
            raise Error(f"cannot write {path}: it is a folder")
        if not path.exists():
            nearest_folder(path)
        for each in inputs if path.is_file() else ():
            if os.path.exists(each) and each.samefile(path):
                raise Error(f"cannot write {path}: that would overwrite the input {each}")


@contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    with temporary_files(), tempfile.TemporaryDirectory("", "tvm-passes-", parent) as folder:
        yield Path(folder)


@contextmanager
def temporary_files() -> Iterator[None]:
    """Around work in the temporary folder, so that the user hears which disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise Error(
            f"cannot write in the temporary folder {tempfile.gettempdir()}: {error.strerror}; "
            "set TMPDIR to another"
        ) from error


def move_into_place(draft: Path, path: Path) -> None:
    """A file that is replaced keeps its mode."""
    if path.exists():
        shutil.copymode(path, draft)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.replace(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` only if all goes well."""
    check_writable(path)
    with reported_as(f"cannot write {path}"):
        if is_stream(path):
            with temporary_folder() as folder:
                yield (draft := folder / f"draft{path.suffix}")
                # Opening stdout anew would empty a file that the shell appends to.
                destination = os.dup(1) if is_stdout(path) else path
                with reported_as(f"cannot write {path}"), open(destination, "wb") as stream:
                    stream.write(draft.read_bytes())
            return
        with _drafts_for(path) as name:
            yield (draft := Path(name, f"draft{path.suffix}"))
            move_into_place(draft, path.resolve())


def check_folder(what: str, folder: Path, names: Iterable[str]) -> None:
    """That writing `names` in `folder` would replace no file but our own."""
    with reported_as(f"cannot write {folder}"):
        if folder.exists() and not folder.is_dir():
            raise Error(f"cannot write {what} to {folder}: it is a file")
        nearest_folder(folder / "file")
        for path in (folder / name for name in names):
            if path.exists() and not (path.is_file() and MARK.encode() in path.read_bytes()):
                raise Error(f"{path} was not written by tvm-passes: move it, or use another folder")


def replacing_files(folder: Path, files: Sequence[Path]) -> None:
    """Copy `files` into `folder`: all of them, or none."""
    folder, is_new = folder.resolve(), not folder.exists()
    with reported_as(f"cannot write {folder}"), _drafts_for(folder / "file") as spare:
        new, old = Path(spare, "new"), Path(spare, "old")
        new.mkdir()
        for file in files:
            shutil.copy(file, new)
        if is_new:
            move_into_place(new, folder)
        else:
            old.mkdir()
            _swap([file.name for file in files], folder, new, old)


def _swap(names: Sequence[str], folder: Path, new: Path, old: Path) -> None:
    try:
        for name in names:
            if (folder / name).exists():
                shutil.copymode(folder / name, new / name)
                (folder / name).rename(old / name)
            (new / name).rename(folder / name)
    except BaseException:
        for name in names:
            if (old / name).exists():
                (old / name).replace(folder / name)
            elif not (new / name).exists():
                (folder / name).unlink()
        raise

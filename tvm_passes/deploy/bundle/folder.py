"""Replacing some files of a folder: all of them or none, and never someone else's."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...errors import Error, reported_as
from ...files import move_into_place, nearest_folder


def check_folder(folder: Path, names: Iterable[str], mark: str) -> None:
    """A file is ours if it holds `mark`."""
    with reported_as(f"cannot write {folder}"):
        if folder.exists() and not folder.is_dir():
            raise Error(f"cannot write a bundle to {folder}: it is a file")
        nearest_folder(folder / "file")
        for path in (folder / name for name in names):
            if path.exists() and not (path.is_file() and mark.encode() in path.read_bytes()):
                raise Error(f"{path} was not written by tvm-passes: move it, or use another folder")


def replacing_files(folder: Path, files: Sequence[Path]) -> None:
    folder, is_new = folder.resolve(), not folder.exists()
    with (
        reported_as(f"cannot write {folder}"),
        tempfile.TemporaryDirectory(
            prefix=".tvm-passes-", dir=nearest_folder(folder / "file")
        ) as spare,
    ):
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

"""The samples that `--data` names, read one at a time: a `.npy`, a `.npz` or a folder of images."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import IO

import numpy as np

from ..errors import Error, reported_as
from ..signature import Input, Signature
from . import arrays
from .images import Images, Preparation, files_in


@dataclass(frozen=True)
class Data:
    samples: Iterator[dict[str, np.ndarray]]
    count: int
    description: str


@contextmanager
def opened(path: Path, signature: Signature, preparation: Preparation) -> Iterator[Data]:
    if path.is_dir():
        images, files = Images(signature, preparation), files_in(path)
        if not files:
            raise Error(f"there are no samples: the folder {path} has no images")
        port, batch = images.port, _batch(images.port, 3)
        samples = _batches(map(images.read, files), batch)
        count = math.ceil(len(files) / (batch or 1))
        yield Data(({port.name: x} for x in samples), count, f"{len(files)} images, {images}")
        return
    if not path.exists():
        raise Error(f"cannot read {path}: there is no such file or folder")
    if path.suffix.lower() not in (".npy", ".npz"):
        raise Error(f"--data takes a .npy, a .npz or a folder of images, and {path} is none")
    if preparation.has_numbers or preparation.is_bgr:
        raise Error(f"--scale, --mean, --std and --bgr are for images; {path} is used as it is")
    with ExitStack() as stack:
        with reported_as(problem := f"cannot read {path} as a {path.suffix} file"):
            files_of = _array_files(path, [port.name for port in signature.inputs], stack)
            stored = [_Stored(path, files_of[p.name], p, problem) for p in signature.inputs]
        if len({each.count for each in stored}) > 1:
            counts = {each.port.name: each.count for each in stored}
            raise Error(f"{path} has different numbers of samples for the inputs: {counts}")
        columns = zip(*(each.samples() for each in stored), strict=True)
        names = [port.name for port in signature.inputs]
        rows = (dict(zip(names, row, strict=True)) for row in columns)
        yield Data(rows, stored[0].count, f"{stored[0].shape[0]} samples")


def _array_files(path: Path, names: Sequence[str], stack: ExitStack) -> Mapping[str, IO[bytes]]:
    if not arrays.is_archive(path.name):
        if len(names) != 1:
            raise Error(f"a .npy file is for one input, and the model has {names}; use a .npz")
        return {names[0]: stack.enter_context(path.open("rb"))}
    archive = stack.enter_context(zipfile.ZipFile(path))
    members = {name.removesuffix(".npy"): name for name in archive.namelist()}
    keys = arrays.keys_for(str(path), list(members), names)
    if missing := [name for name in names if name not in keys]:
        raise Error(f"{path} has no array for the input {missing[0]!r}")
    return {name: stack.enter_context(archive.open(members[key])) for name, key in keys.items()}


def _batch(port: Input, rank: int) -> int | None:
    """How many items of that rank make one value of the input. None if one is a whole value."""
    if port.shape is None:
        return 1
    return (port.shape[0] or 1) if len(port.shape) == rank + 1 else None


def _batches(items: Iterator[np.ndarray], size: int | None) -> Iterator[np.ndarray]:
    """A last batch that is short is filled with its own items again."""
    while some := list(islice(items, size or 1)):
        yield np.stack(list(islice(cycle(some), size))) if size else some[0]


class _Stored:
    """One array in numpy's format. numpy would read it whole, or map all of it into memory."""

    def __init__(self, path: Path, file: IO[bytes], port: Input, problem: str) -> None:
        self.file, self.port, self.problem = file, port, problem
        npy = np.lib.format
        is_old = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        self.shape, self.is_fortran, self.dtype = header(file)
        if not self.shape or not self.shape[0]:
            raise Error(f"there are no samples: {path} has the shape {self.shape}")
        if self.dtype.name != port.dtype:
            raise Error(f"{path} holds {self.dtype.name}, and input {port.name!r} is {port.dtype}")
        self.batch = _batch(port, len(self.shape) - 1)
        try:
            port.fixed((self.batch, *self.shape[1:]) if self.batch else self.shape[1:])
        except Error:
            raise Error(
                f"{path} has the shape {self.shape}, whose first axis counts samples, and input "
                f"{port.name!r} has the shape {port.shown_shape}"
            ) from None
        self.count = math.ceil(self.shape[0] / (self.batch or 1))

    def samples(self) -> Iterator[np.ndarray]:
        return _batches(self._items(), self.batch)

    def _items(self) -> Iterator[np.ndarray]:
        if self.is_fortran:  # Each sample is then spread over the whole file.
            yield from self._next(self.shape[::-1]).T
        else:
            yield from (self._next(self.shape[1:]) for _ in range(self.shape[0]))

    def _next(self, shape: tuple[int, ...]) -> np.ndarray:
        with reported_as(self.problem):
            data = self.file.read(size := math.prod(shape) * self.dtype.itemsize)
            if len(data) < size:
                raise ValueError("it is truncated")
        return np.frombuffer(data, self.dtype).reshape(shape)

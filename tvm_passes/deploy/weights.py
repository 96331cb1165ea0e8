"""Packed weights, which a model's builds share, in memory or mapped from a library's file."""

from __future__ import annotations

import hashlib
import mmap
import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from ..errors import Error
from ..sizes import size_in_bytes
from .manifest import Type


def digest_of(content: np.ndarray, kind: Type) -> str:
    digest = hashlib.sha256(repr(kind).encode())
    digest.update(content.data)
    return digest.hexdigest()[:32]


@dataclass(frozen=True, eq=False)
class Weight:
    content: np.ndarray
    """Its bytes, aligned."""
    kind: Type
    file: MappedFile | None = None


class MappedFile:
    """Its pages are read when they are first used, and are shared with other processes."""

    def __init__(self, file: BinaryIO, name: object) -> None:
        self.name, self._descriptor = name, os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._size, self._time = self._stamp()
        self.content = mmap.mmap(self._descriptor, self._size, access=mmap.ACCESS_READ)
        self._places: Mapping[str, tuple[int, Type]] = {}

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def weights(self, places: Mapping[str, tuple[int, Type]]) -> dict[str, Weight]:
        self._places = places
        return {d: Weight(self._bytes(at, kind), kind, self) for d, (at, kind) in places.items()}

    def _bytes(self, offset: int, kind: Type) -> np.ndarray:
        return np.frombuffer(self.content, np.uint8, size_in_bytes(kind[1], kind[0]), offset)

    def check_unchanged(self) -> None:
        """A file that is written over would give other weights, or a crash. One that is replaced,
        removed or merely touched does no harm."""
        size, time = self._stamp()
        if (size, time) == (self._size, self._time):
            return
        places = self._places.items()
        if size != self._size or any(digest_of(self._bytes(*at), at[1]) != d for d, at in places):
            raise Error(
                f"{self.name} was written over while its model was in use: load it again, and "
                "next time move the new file into place, or remove the old one first"
            )
        self._time = time


class SharedWeights:
    """One copy of each, for as long as some build has it."""

    def __init__(self) -> None:
        self._known = weakref.WeakValueDictionary[str, Weight]()

    def share(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        return {digest: self._known.setdefault(digest, each) for digest, each in weights.items()}

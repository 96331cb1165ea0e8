"""Run a model in ONNX Runtime and read its tensors, with results that no thread count changes.

Each run, and each call of BLAS, has one thread. The parallel work is whole runs or whole layers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from ..compare.peers import ONNX_RUNTIME, onnx_session
from ..errors import reported_as
from ..runtime.threads import thread_count
from .samples import Sample

T = TypeVar("T")
U = TypeVar("U")
Tensors = dict[str, np.ndarray]
Progress = Callable[[str, Iterable[Any], int | None], Iterable[Any]]
"""Takes the name of a phase, its items and how many there are, and yields the items."""
_MOST_THREADS = 8
"""Each may hold a copy of the model."""


class Session:
    def __init__(self, model: ir.Model, tensors: Iterable[str]) -> None:
        self._names = list(dict.fromkeys(tensors))
        with reported_as("cannot write the model as one ONNX file, which must be under 2 GB"):
            proto = ir.to_proto(model)
            del proto.graph.output[:]
            for name in self._names:
                proto.graph.output.add(name=name)
            serialized = proto.SerializeToString()
        del proto
        # Its own int8 kernels saturate on some CPUs, so QDQ nodes are to run as they are written.
        self._session = onnx_session(serialized, 1, config={"session.disable_quant_qdq": "1"})

    def run(self, sample: Sample) -> Tensors:
        with reported_as(f"{ONNX_RUNTIME} cannot run the model on sample {sample.number}"):
            results = self._session.run(self._names, sample.load())
        return dict(zip(self._names, results, strict=True))


class Workers:
    def __init__(self, pool: ThreadPoolExecutor, progress: Progress) -> None:
        self._pool, self._progress = pool, progress

    def track(self, what: str, items: Sequence[T]) -> Iterable[T]:
        return self._progress(what, items, len(items))

    def runs(
        self, what: str, session: Session, samples: Sequence[Sample]
    ) -> Iterator[tuple[Sample, Tensors]]:
        """The next sample is run while the caller works on this one's tensors."""
        coming = self._pool.submit(session.run, samples[0])
        for i, sample in enumerate(self.track(what, samples), 1):
            tensors = coming.result()
            if i < len(samples):
                coming = self._pool.submit(session.run, samples[i])
            yield sample, tensors

    def map(self, what: str, work: Callable[[T], U], items: Sequence[T]) -> list[U]:
        return list(self._progress(what, self._pool.map(work, items), len(items)))

    def each(self, work: Callable[[T], U], items: Sequence[T]) -> list[U]:
        """As `map`, for work that is too short to show."""
        return list(self._pool.map(work, items))


def silent(what: str, items: Iterable[T], count: int | None) -> Iterable[T]:
    return items


@contextmanager
def start_workers(threads: int | None, progress: Progress) -> Iterator[Workers]:
    count = min(thread_count(threads), _MOST_THREADS)
    pool = ThreadPoolExecutor(count, initializer=lambda: np.seterr(all="ignore"))
    with threadpool_limits(1, "blas"), np.errstate(all="ignore"):
        try:
            yield Workers(pool, progress)
        finally:
            # A second Ctrl-C during a wait would let Python exit under ONNX Runtime, which aborts.
            pool.shutdown(wait=False, cancel_futures=True)

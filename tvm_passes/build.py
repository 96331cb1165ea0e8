"""`compile`: from a user's model to something that runs."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, lru_cache, partial
from typing import Any

from tvm.ir.transform import PassContext
from tvm.target import Target

from ._tvm.runtime import release_idle_memory
from .deploy import cpu, profile
from .dump import Dump
from .fold.plan import Options
from .interrupts import interruptible
from .kernels.backends import checked_precision
from .program import Program, read_program
from .request import Request
from .runtime.model import Build, Model, of_build
from .runtime.threads import check_threads
from .signature import Signature

_SHAPES_KEPT = 8


@interruptible()
def compile(
    model: Any,
    target: str | os.PathLike[str] | Target = "host",
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int | None = None,
    zero_variance: str = "keep",
    precision: str | None = None,
) -> Model:
    """Compile an ONNX or a .pt2 file, an `onnx.ModelProto`, a `torch.export` program or Relax.

    `target` is a profile's name, a profile's path or a TVM target. `input_shapes` fixes open
    dimensions by input name; if some stay open, `run` builds for each new shape on first use.
    `threads` defaults to every core that the process may use. `zero_variance="repair"` gives a
    BatchNorm's dead channels the mean variance of the others, which can change results.
    `precision="float16"` stores the weights in float16, and multiplies in it where that is faster.
    """
    precision, program = checked_precision(precision), read_program(model)
    return compile_program(program, target, input_shapes, threads, zero_variance, precision)


def compile_program(
    program: Program,
    target: str | os.PathLike[str] | Target,
    input_shapes: Mapping[str, Sequence[int]] | None,
    threads: int | None,
    zero_variance: str,
    precision: str | None,
    dump: Dump | None = None,
) -> Model:
    check_threads(threads)
    options = Options(zero_variance=zero_variance)
    resolved = profile.resolve(target)
    signature = program.signature.with_shapes({} if input_shapes is None else input_shapes)
    if not cpu.runs_here(resolved):
        signature.require_fixed()
    request = partial(Request, program, target=resolved, options=options, precision=precision)
    if signature.is_fixed:
        return of_build(request([signature], dump=dump).library(), threads)
    report = cache(lambda: program.report(signature, options))
    context = PassContext.current()

    @interruptible()
    def build_later(fixed: Signature) -> Build:
        with nullcontext() if context.same_as(PassContext.current()) else context:
            return request([fixed]).library()

    return Model(signature, _keeping(build_later), report, threads)


def _keeping(build_for: Callable[[Signature], Build]) -> Callable[[Signature], Build]:
    """Keep the latest builds. Threads that ask for the same new shape share one."""
    lock = threading.Lock()

    @lru_cache(_SHAPES_KEPT)
    def kept(signature: Signature) -> Build:
        release_idle_memory()
        return build_for(signature)

    def locked(signature: Signature) -> Build:
        with lock:
            return kept(signature)

    return locked

"""`compile`: from a user's model to something that runs, by way of the cache if it can.

TVM and onnx are imported only when the cache has no answer.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, BinaryIO

from .deploy.manifest import signature_from_dict
from .deploy.weights import SharedWeights
from .errors import Error, reported_as, short_of_memory
from .fold.report import Report, report_from_dict
from .installed import imported
from .interrupts import interruptible
from .runtime import fingerprint, loader
from .runtime.builds import Build, check_runs_here
from .runtime.cache import Cache
from .runtime.forks import unforked
from .runtime.memory import Workspaces, give_back
from .runtime.model import Model
from .runtime.pool import the_pool
from .runtime.shapes import Listed, OnDemand
from .runtime.threads import check_threads
from .signature import InputShapes, Signature
from .source import Source

if TYPE_CHECKING:
    from tvm.target import Target

    from .deploy.executable import Executable
    from .dump import Dump
    from .kernels.kernel import KernelCall
    from .request import Request

_KERNELS_WORTH_LINKING = 10
"""In a model's only build."""


@interruptible()
def compile(
    model: Any,
    target: str | os.PathLike[str] | Target = "host",
    input_shapes: InputShapes | None = None,
    threads: int | None = None,
    zero_variance: str = "keep",
    precision: str | None = None,
) -> Model:
    """Compile an ONNX or a .pt2 file, an `onnx.ModelProto`, a `torch.export` program or Relax.

    `target` is a profile's name, a profile's path or a TVM target. `input_shapes` fixes open
    dimensions by input name, and a list of such dicts puts several shapes in one model. If some
    stay open, `run` builds what a new shape needs on first use.
    `threads` defaults to every core that the process may use. `zero_variance="repair"` gives a
    BatchNorm's dead channels the mean variance of the others, which can change results.
    `precision="float16"` stores the weights in float16, and multiplies in it where that is faster.
    """
    with unforked(), short_of_memory("cannot compile the model"):
        compiler = Compiler(Source(model), target, threads, zero_variance, precision)
        result = compiler.model(input_shapes)
        # Unless dimensions are open, this was the last reference to the model's own weights.
        del compiler
        if (build := result._latest) and build.is_new:  # noqa: SLF001
            give_back(build.is_large)
        return result


def _callers_context() -> Any:
    """The `PassContext` that the caller is in, unless it is TVM's default."""
    if not (tvm := imported("tvm")):
        return None
    now, default = tvm.transform.PassContext.current(), tvm.transform.PassContext()
    settings = now.instruments, now.config, now.required_pass, now.disabled_pass
    return now if any(map(len, settings)) or now.opt_level != default.opt_level else None


def _import_compiler() -> None:
    """Before any part of it. Threads that enter a package by different modules can deadlock."""
    import_module(".request", __package__)


def _shrink(executable: Executable, least_kernels: int) -> None:
    """Let go of LLVM's IR, which is megabytes for each kernel. It stays if there is no linker."""
    from .deploy.library import linker

    the_pool()
    with suppress(Error), reported_as("cannot link the kernels"):
        for part in executable.parts:
            if not part.is_linked and len(part.symbols) >= least_kernels:
                part.link(linker(executable.target))


def _in_memory(executable: Executable) -> Build:
    from .deploy.library import link

    manifest, weights = executable.manifest, executable.weights
    return Build(manifest, weights, executable.module, partial(link, executable), executable)


class Compiler:
    """Makes one model's builds. They share their weights, and kernels that are equal."""

    def __init__(
        self,
        source: Source,
        target: Any,
        threads: int | None,
        zero_variance: str,
        precision: str | None,
        dump: Dump | None = None,
        may_cache: bool = True,
    ) -> None:
        check_threads(threads)
        if not fingerprint.is_known_by_name(target):
            _import_compiler()
            from .deploy.profile import resolve

            target = resolve(target)
        self._source, self._target, self._dump = source, target, dump
        self._threads = threads and int(threads)
        self._zero_variance, self._precision = zero_variance, precision
        self._context, self._weights = _callers_context(), SharedWeights()
        self._is_open = False
        self._layouts: dict[str, Sequence[str]] = {}
        # Whoever has instruments wants to see the passes run.
        self._cache = Cache.of_user() if may_cache and not (self._context or dump) else None
        if self._cache and (digest := source.digest()):
            self._key = fingerprint.key(
                digest, str(target), self._threads, zero_variance, precision
            )
        else:
            self._cache = None
        facts = self._noted(self._facts, "facts")
        self.signature = signature_from_dict(facts["signature"])
        self._runs_here, self._is_for_gpu = facts["runs_here"], facts["is_for_gpu"]

    def model(self, input_shapes: InputShapes | None) -> Model:
        first, *_ = signatures = self.signature.with_each(input_shapes)
        workspaces = Workspaces()
        if first.is_fixed:
            return Model(Listed(self.build(signatures)), self._threads, workspaces)
        if not self._runs_here and not first.with_rows(1).is_fixed:
            first.require_fixed()
        self._source.detach()
        self._is_open = True
        return Model(OnDemand(first, self, workspaces.clear), self._threads, workspaces)

    @cached_property
    def _request(self) -> Request:
        _import_compiler()
        from .deploy.profile import resolve
        from .fold.plan import Options
        from .kernels.backends import checked_precision
        from .request import Request

        options = Options(zero_variance=self._zero_variance)
        precision = checked_precision(self._precision)
        program, target = self._source.program(), resolve(self._target)
        return Request(program, (), target, options, self._dump, precision)

    def _facts(self) -> dict[str, Any]:
        request = self._request
        from .deploy import cpu, gpu

        return {
            "signature": asdict(request.program.signature),
            "runs_here": cpu.runs_here(request.target),
            "is_for_gpu": bool(gpu.architecture(request.target)),
        }

    def _key_of(self, *facts: object) -> str:
        return fingerprint.digest(self._key, facts)

    def _noted(self, find_out: Callable[[], Any], *about: object) -> Any:
        return self._cache.noted(self._key_of(*about), find_out) if self._cache else find_out()

    def report(self, signature: Signature) -> Report:
        def find_out() -> Any:
            return self._request.program.report(signature, self._request.options).to_dict()

        return report_from_dict(self._noted(find_out, "report", signature))

    def why_rows_mix(self, signature: Signature, batched: Sequence[str]) -> str | None:
        def find_out() -> str | None:
            return self._request.program.why_rows_mix(signature, batched)

        if self._is_for_gpu:
            return "a GPU needs the whole batch at once"
        return self._noted(find_out, "rows", signature)

    @interruptible()
    def build(self, signatures: Sequence[Signature], open_batch: Sequence[str] = ()) -> Build:
        cache = self._cache if self._runs_here else None
        # One that follows the layouts of earlier shapes is not what these would get by themselves.
        follows = bool(self._layouts) and not open_batch
        key = self._key_of("build", signatures, open_batch, follows) if cache else ""
        if build := cache and self._from(cache.find(key)):
            build = replace(build, weights=self._weights.share(build.weights))
        else:
            executable, calls = self._compiled(signatures, open_batch)
            stored = cache and self._stored(cache, key, executable)
            if self._runs_here and not self._is_for_gpu and (self._is_open or not stored):
                _shrink(executable, 1 if self._is_open else _KERNELS_WORTH_LINKING)
            weights = self._weights.share((stored or executable).weights)
            build = stored or _in_memory(replace(executable, weights=weights))
            build = replace(build, weights=weights, calls=calls, is_new=True)
        self._layouts |= build.manifest.layouts
        return build

    def _compiled(
        self, signatures: Sequence[Signature], open_batch: Sequence[str]
    ) -> tuple[Executable, Sequence[Sequence[KernelCall]]]:
        request = replace(self._request, signatures=signatures)
        from tvm.ir.transform import PassContext

        context = self._context or PassContext()
        with nullcontext() if context.same_as(PassContext.current()) else context:
            return request.library(self._threads, open_batch, self._layouts)

    def _stored(self, cache: Cache, key: str, executable: Executable) -> Build | None:
        """The same build, as a later process will get it."""
        from .deploy.library import link

        with suppress(Error), reported_as("cannot cache the build"):
            check_runs_here(executable.manifest)
            return self._from(cache.store(key, lambda path: link(executable, path, path.parent)))
        return None

    def _from(self, file: BinaryIO | None) -> Build | None:
        if file:
            with file, suppress(Error), reported_as("cannot load a cached build"):
                return loader.read(file, "a build in the cache")
        return None

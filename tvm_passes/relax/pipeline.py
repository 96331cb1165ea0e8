"""The Relax pipeline that is registered as "tvm_passes"."""

from __future__ import annotations

import warnings

import tvm
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline as cpu_pipeline
from tvm.relax.backend.cuda import pipeline as cuda_pipeline
from tvm.target import Target

from .._tvm import Call, contains, keeping_errors, operator
from ..errors import Error
from ..fold.plan import Options
from ..fold.report import Report, joined
from ..kernels import backends
from ..kernels.backends import Backend
from ..kernels.cpu.machine import Machine
from ..kernels.kernel import KernelCall
from .batch_norm import rewrite_batch_norms
from .canonical.channels_first import channels_first
from .canonical.float16 import widen_float16
from .canonical.spellings import canonicalize, fold_constants
from .claim.batches import slice_batches
from .claim.write import claim
from .graph import functions
from .lower.concat_views import share_memory
from .lower.fallback import fuse_ops, keep_scalars, schedule_rest
from .lower.host import share_with_host
from .lower.memory import plan_memory
from .lower.target_workarounds import fit_to
from .lower.wide_sums import widen_sums
from .values import AVERAGE_POOLS, CONVS, MAX_POOLS, TRANSPOSED_CONVS, static_shape

NAME = "tvm_passes"
_TVMS = {"llvm": cpu_pipeline, "cuda": cuda_pipeline}


def _passes(target: Target, log: list[KernelCall], may_share: bool) -> list[tvm.transform.Pass]:
    """From after the BatchNorms to a list of allocations and kernel calls."""
    backend, stock, theirs = Backend.of(target), relax.transform, _TVMS[target.kind.name]
    is_cpu = isinstance(backend.device, Machine)
    return [
        # Canonicalize
        stock.ConvertToDataflow(min_size=1),
        stock.CanonicalizeBindings(),
        channels_first(),
        canonicalize(),
        widen_float16(),
        stock.CanonicalizeBindings(),
        # Our kernels
        *([slice_batches(backend.device)] if isinstance(backend.device, Machine) else []),
        claim(backend, log),
        stock.InlinePrivateFunctions(),
        stock.CanonicalizeBindings(),
        # Fallback
        widen_sums(),
        keep_scalars(),
        *([] if is_cpu else [share_with_host()]),
        *theirs.library_dispatch_passes(target),
        stock.LegalizeOps(),
        stock.AnnotateTIROpPattern(),
        stock.FoldConstant(),
        fuse_ops(),
        stock.FuseTIR(),
        stock.DeadCodeElimination(),
        # Lower. Reshapes become views, so they are not scheduled.
        *theirs.dataflow_lower_passes(target),
        *([share_memory()] if is_cpu and may_share else []),
        stock.DeadCodeElimination(),
        schedule_rest(backend),
        *([fit_to(target)] if is_cpu else []),
    ]


def _for_virtual_machine(target: Target, has_branches: bool) -> list[tvm.transform.Pass]:
    ours = [plan_memory()] if target.kind.name == "llvm" else []
    return ours + [
        step
        for step in _TVMS[target.kind.name].finalize_passes(target)
        # That plan lets one branch use storage that only the other allocates, which crashes.
        if not (has_branches and step.info.name == "StaticPlanBlockMemory")
    ]


@tvm.transform.module_pass(opt_level=0, name=NAME)
class Pipeline:
    def __init__(self, options: Options, for_bundle: bool = False) -> None:
        self._options, self._for_bundle = options, for_bundle
        self.report = Report()
        self.shape_warnings: tuple[str, ...] = ()
        self.claimed: list[KernelCall] = []

    @keeping_errors()
    def transform_module(self, module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        target = Target.current(allow_none=True) or Target("llvm")
        if target.kind.name not in backends.KINDS:
            raise Error(
                f"the pipeline has kernels for llvm and cuda only, not {target.kind.name}; "
                "run FoldBatchNorm and LowerBatchNorm before TVM's own pipeline instead"
            )
        module = fold_constants()(module)
        module, report = rewrite_batch_norms(module, self._options)
        self.shape_warnings = _symbolic_shapes(module)
        self.report = joined(report, Report(warnings=self.shape_warnings))
        has_branches = any(contains(f, relax.If) for f in module.functions.values())
        may_share = not any(contains(f, Call, _aliases) for f in module.functions.values())
        last = [] if self._for_bundle else _for_virtual_machine(target, has_branches)
        self.claimed = []
        with target:
            return tvm.transform.Sequential([*_passes(target, self.claimed, may_share), *last])(
                module
            )


def _aliases(call: relax.Expr) -> bool:
    """A module that writes in place, or has views of its own, must not be given ours."""
    name = operator(call) or ""
    return name == "view" or "inplace" in name


def _symbolic_shapes(module: tvm.IRModule) -> tuple[str, ...]:
    heavy = (*CONVS, *TRANSPOSED_CONVS, *MAX_POOLS, *AVERAGE_POOLS, "matmul", "instance_norm")
    names = [
        str(var.name)
        for _, graph in functions(module)
        for var in graph.values
        if graph.call(var, *heavy) and static_shape(var.ty) is None
    ]
    if not names:
        return ()
    warning = (
        f"operators with symbolic shapes are left to TVM and will be slow ({len(names)}, the first "
        f"being {names[0]!r}): fix the shapes to get the kernels of tvm_passes"
    )
    warnings.warn(warning, stacklevel=1)
    return (warning,)


def pipeline(zero_variance: str = "keep") -> tvm.transform.Pass:
    """A pass for `tvm.compile(..., relax_pipeline=...)`. Its `.report` describes its last run."""
    return Pipeline(Options(zero_variance=zero_variance))


if NAME not in relax.pipeline.PIPELINE_MAP:
    relax.register_pipeline(NAME)(pipeline)

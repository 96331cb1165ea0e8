"""The Relax pipeline that is registered as "tvm_passes"."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial

import tvm
from tvm import relax
from tvm.target import Target

from .._tvm import keeping_errors
from .._tvm.nodes import Call, contains, operator
from .._tvm.relax import PHASES
from ..errors import Error
from ..fold.plan import Options
from ..fold.report import Report, joined
from ..kernels import backends
from ..kernels.backends import Backend, checked_precision
from ..kernels.cpu.machine import Machine
from ..kernels.kernel import KernelCall
from ..registration import PIPELINE
from .batch_norm import rewrite_batch_norms
from .canonical.channels_first import channels_first
from .canonical.float16 import widen_float16
from .canonical.quantized import keep_quantized
from .canonical.spellings import canonicalize, fold_constants
from .claim.batches import slice_batches
from .claim.symbolic import claim_symbolic
from .claim.write import claim
from .graph import functions
from .lower.concat_views import share_memory
from .lower.fallback import fuse_ops, has_schedule, keep_scalars, scan_by_rows, schedule_rest
from .lower.host import share_with_host
from .lower.memory import plan_memory
from .lower.origins import Origins
from .lower.scratch import lift_scratch
from .lower.target_workarounds import work_around_faults
from .lower.wide_sums import widen_sums
from .names import name_values, names_in
from .op_names import AVERAGE_POOLS, CONVS, MAX_POOLS, TRANSPOSED_CONVS
from .values import static_shape

Phases = dict[str, list[tvm.transform.Pass]]


def _phases(
    target: Target, backend: Backend, log: list[KernelCall], may_share: bool, layers: set[str]
) -> Phases:
    """From after the BatchNorms to a list of allocations and kernel calls."""
    origins = Origins(layers)
    tvms, default = relax.transform, PHASES[target.kind.name]
    cpu = backend.device if isinstance(backend.device, Machine) else None
    return {
        "canonicalize": [
            tvms.ConvertToDataflow(min_size=1),
            tvms.CanonicalizeBindings(),
            channels_first(),
            canonicalize(),
            keep_quantized(backend.device.quantized_dtype),
            widen_float16(),
            tvms.CanonicalizeBindings(),
            name_values(layers),
        ],
        "claim": [
            *([slice_batches(cpu)] if cpu else []),
            claim(backend, log),
            claim_symbolic(),
            tvms.InlinePrivateFunctions(),
            tvms.CanonicalizeBindings(),
        ],
        "fallback": [
            widen_sums(),
            keep_scalars(),
            *([] if cpu else [share_with_host(), scan_by_rows()]),
            *default.library_dispatch_passes(target),
            tvms.LegalizeOps(),
            tvms.AnnotateTIROpPattern(),
            tvms.FoldConstant(),
            name_values(layers),
            fuse_ops(origins),
            tvms.FuseTIR(),
            tvms.DeadCodeElimination(),
        ],
        # Reshapes become views first, so that they are not scheduled.
        "lower": [
            *default.dataflow_lower_passes(target),
            *([share_memory()] if cpu and may_share else []),
            tvms.DeadCodeElimination(),
            origins.log_calls(log, has_schedule),
            schedule_rest(backend),
            work_around_faults(target) if cpu else lift_scratch(),
        ],
    }


def _for_virtual_machine(target: Target, has_branches: bool) -> list[tvm.transform.Pass]:
    ours = [plan_memory()] if target.kind.name == "llvm" else []
    return ours + [
        step
        for step in PHASES[target.kind.name].finalize_passes(target)
        # That plan lets one branch use storage that only the other allocates, which crashes.
        if not (has_branches and step.info.name == "StaticPlanBlockMemory")
    ]


@tvm.transform.module_pass(opt_level=0, name=PIPELINE)
class Pipeline:
    def __init__(
        self,
        options: Options,
        for_bundle: bool = False,
        after_phase: Callable[[str, tvm.IRModule], None] | None = None,
        backend_for: Callable[[Target], Backend] = Backend.of,
    ) -> None:
        self._backend_for = backend_for
        self._after_phase = after_phase or (lambda *_: None)
        self._options, self._for_bundle = options, for_bundle
        self.report = Report()
        self.shape_warnings: tuple[str, ...] = ()
        self.calls: list[KernelCall] = []
        """Those that the claim wrote, and then all the others."""

    @keeping_errors()
    def transform_module(self, module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        target = Target.current(allow_none=True) or Target("llvm")
        if target.kind.name not in backends.KINDS:
            raise Error(
                f"the pipeline has kernels for llvm and cuda only, not {target.kind.name}; "
                "run FoldBatchNorm and LowerBatchNorm before TVM's own pipeline instead"
            )
        layers = names_in(module)
        module = fold_constants()(module)
        module, report = rewrite_batch_norms(module, self._options)
        self.report, self.shape_warnings = report, ()
        has_branches = any(contains(f, relax.If) for f in module.functions.values())
        may_share = not any(contains(f, Call, _aliases) for f in module.functions.values())
        self._after_phase("import", module)
        self.calls = []
        phases = _phases(target, self._backend_for(target), self.calls, may_share, layers)
        if not self._for_bundle:
            phases["memory"] = _for_virtual_machine(target, has_branches)
        with target:
            for name, passes in phases.items():
                self._after_phase(name, module := tvm.transform.Sequential(passes)(module))
                if name == "claim":
                    self.shape_warnings = _symbolic_shapes(module)
                    self.report = joined(report, Report(warnings=self.shape_warnings))
        return module


def _aliases(call: relax.Expr) -> bool:
    """A module that writes in place, or has views of its own, must not be given ours."""
    name = operator(call) or ""
    return name == "view" or "inplace" in name


def _symbolic_shapes(module: tvm.IRModule) -> tuple[str, ...]:
    """A warning about the layers that have been given neither a kernel nor a TE schedule."""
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


def pipeline(zero_variance: str = "keep", precision: str | None = None) -> tvm.transform.Pass:
    """A pass for `tvm.compile(..., relax_pipeline=...)`. Its `.report` describes its last run."""
    backend_for = partial(Backend.of, precision=checked_precision(precision))
    return Pipeline(Options(zero_variance=zero_variance), backend_for=backend_for)

"""The way into `relay.build`, whose list of passes is fixed: an instrument that edits the module.

A pass that is registered by name and listed in `required_pass` is never run.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import tvm
from tvm.target import Target

from .._tvm import keeping_errors
from ..fold.plan import Options
from ..fold.report import Report, joined
from ..kernels.backends import Backend
from .batch_norm import kept_batch_norms, rewrite_batch_norms
from .claim.choice import Choice, whole_build_tuner
from .claim.passes import claim_all, claim_norms, claim_symbolic, hold_layers
from .graph import is_well_typed

_DROPS_NAMES = "ToBasicBlockNormalForm"
"""It drops the spans that name the layers, so we fold before it. It is skipped at opt_level 0."""
_DECOMPOSES = "SimplifyInference"
_ALTER_LAYERS = "CombineParallelDense", "FoldScaleAxis", "AlterOpLayout"
_FUSES = "FuseOps"


class Instrument(tvm.ir.instrument.PassInstrument):
    """Folds and lowers BatchNorms, and swaps in our kernels. `.report` describes the last build.

    Without `convolutions`, Relay keeps its own convolutions and dense layers.
    """

    def __init__(self, zero_variance: str = "keep", convolutions: bool = True) -> None:
        self._options, self._convolutions = Options(zero_variance=zero_variance), convolutions
        self.report = Report()
        self._is_folded = False
        self._edited: list[tuple[str, tvm.IRModule, tvm.IRModule]] = []
        """The pass that each module was edited for, the module, and a copy from before."""
        super().__init__()

    @keeping_errors()
    def run_before_pass(self, module: tvm.IRModule, info: Any) -> None:
        if (name := info.name) not in (_DROPS_NAMES, _DECOMPOSES, *_ALTER_LAYERS, _FUSES):
            return
        new, tuner = module, whole_build_tuner()
        choice = Choice(Target.current(allow_none=True), self._convolutions)
        # The caller's instruments are not to see the passes that ours run.
        with tvm.transform.PassContext():
            if name in (_DROPS_NAMES, _DECOMPOSES):
                if name == _DROPS_NAMES or not self._is_folded:
                    new = self._folded(module, choice, tuner)
                self._is_folded = name == _DROPS_NAMES
            if choice.target and not tuner:
                try:
                    new = _claimed(new, name, choice)
                except Exception as error:
                    self._warn(f"the kernels of tvm_passes are left out before {name}", error)
        if not new.same_as(module):
            self._edited.append((name, module, tvm.IRModule(dict(module.functions))))
            module.update(new)

    def _folded(self, module: tvm.IRModule, choice: Choice, tuner: str) -> tvm.IRModule:
        if tuner:
            reason = f"the build is tuned by {tuner} records, which an edit could make miss"
            warning = Report(warnings=(f"all is left to TVM: {reason}",))
            self.report = joined(kept_batch_norms(module, reason), warning)
            return module
        try:
            module, report = rewrite_batch_norms(module, self._options)
            self.report = joined(report, Report(warnings=choice.warnings(module)))
        except Exception as error:
            # Relay is about to fail on such a module, and would not name the layer.
            if not is_well_typed(module):
                raise
            self.report = kept_batch_norms(module, _cause(error))
            self._warn("the BatchNorms are left to TVM", error)
        return module

    def _warn(self, outcome: str, error: Exception) -> None:
        """An edit that fails costs the build that edit, and no more."""
        warnings.warn(warning := f"{outcome}: {_cause(error)}", stacklevel=1)
        self.report = joined(self.report, Report(warnings=(warning,)))

    def run_after_pass(self, result: tvm.IRModule, info: Any) -> None:
        """A pass returns a new module. The one that it was given may be the caller's own."""
        if self._edited and self._edited[-1][0] == info.name:
            _, module, before = self._edited.pop()
            if not module.same_as(result):
                module.update(before)

    def exit_pass_ctx(self) -> None:
        self._is_folded = False
        while self._edited:
            _, module, before = self._edited.pop()
            module.update(before)


def _cause(error: Exception) -> str:
    """TVM's messages begin with a backtrace."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1]


def _claimed(module: tvm.IRModule, name: str, choice: Choice) -> tvm.IRModule:
    backend = Backend.of(choice.target)
    if name == _DECOMPOSES:
        return claim_norms(claim_symbolic(module), backend)
    if name in _ALTER_LAYERS:
        return hold_layers(module, choice)
    return claim_all(module, backend, choice) if name == _FUSES else module


class PassContext(tvm.transform.PassContext):
    """TVM's `PassContext`, with an `Instrument` in front of the caller's own."""

    def __init__(
        self,
        opt_level: int = 2,
        required_pass: Sequence[str] | None = None,
        disabled_pass: Sequence[str] | None = None,
        instruments: Sequence[Any] | None = None,
        *args: Any,
        zero_variance: str = "keep",
        convolutions: bool = True,
        **kwargs: Any,
    ) -> None:
        self._instrument = Instrument(zero_variance, convolutions)
        instruments = [self._instrument, *(instruments or ())]
        super().__init__(opt_level, required_pass, disabled_pass, instruments, *args, **kwargs)

    @property
    def report(self) -> Report:
        return self._instrument.report

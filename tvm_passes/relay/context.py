"""The way into `relay.build`, whose list of passes is fixed: an instrument that edits the module.

A pass that is registered by name and listed in `required_pass` is never run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm.target import Target

from .._tvm import keeping_errors
from ..fold.plan import Options
from ..fold.report import Report, joined
from ..kernels import backends
from ..kernels.backends import Backend
from .batch_norm import rewrite_batch_norms
from .claim import claim_all, claim_norms, left_to_tvm
from .symbolic import claim_symbolic

_DROPS_NAMES = "ToBasicBlockNormalForm"
"""It drops the spans that name the layers, so we fold before it. It is skipped at opt_level 0."""
_DECOMPOSES = "SimplifyInference"
_FUSES = "FuseOps"


class Instrument(tvm.ir.instrument.PassInstrument):
    """Folds and lowers BatchNorms, and swaps in our kernels. `.report` describes the last build."""

    def __init__(self, zero_variance: str = "keep") -> None:
        self._options = Options(zero_variance=zero_variance)
        self.report = Report()
        self._is_folded = False
        self._edited: list[tuple[str, tvm.IRModule, tvm.IRModule]] = []
        """The pass that each module was edited for, the module, and a copy from before."""
        super().__init__()

    @keeping_errors()
    def run_before_pass(self, module: tvm.IRModule, info: Any) -> None:
        if info.name not in (_DROPS_NAMES, _DECOMPOSES, _FUSES):
            return
        target = Target.current(allow_none=True)
        backend = Backend.of(target) if target and target.kind.name in backends.KINDS else None
        # The caller's instruments are not to see the passes that ours run.
        with tvm.transform.PassContext():
            new = self._edit(module, info.name, backend)
        if not new.same_as(module):
            self._edited.append((info.name, module, tvm.IRModule(dict(module.functions))))
            module.update(new)

    def _edit(self, module: tvm.IRModule, name: str, backend: Backend | None) -> tvm.IRModule:
        if name == _FUSES:
            return claim_all(module, backend) if backend else module
        if name == _DROPS_NAMES or not self._is_folded:
            module, report = rewrite_batch_norms(module, self._options)
            self.report = joined(report, Report(warnings=left_to_tvm(module, backend)))
        self._is_folded = name == _DROPS_NAMES
        if backend and name == _DECOMPOSES:
            return claim_norms(claim_symbolic(module, backend), backend)
        return module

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
        **kwargs: Any,
    ) -> None:
        self._instrument = Instrument(zero_variance)
        instruments = [self._instrument, *(instruments or ())]
        super().__init__(opt_level, required_pass, disabled_pass, instruments, *args, **kwargs)

    @property
    def report(self) -> Report:
        return self._instrument.report

"""The BatchNorm passes, for someone else's build on Relax or Relay, whichever TVM has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import tvm

from ._tvm import keeping_errors
from .fold.plan import Options
from .fold.report import Report
from .installed import HAS_RELAY, wrong_version

if TYPE_CHECKING or not HAS_RELAY:
    from .relax.batch_norm import rewrite_batch_norms
    from .relax.params import bind_params
else:
    from .relay.batch_norm import rewrite_batch_norms
    from .relay.params import bind_params


class _BatchNormPass:
    _folds: bool

    def __init__(
        self, params: Mapping[str, Any] | None = None, zero_variance: str = "keep"
    ) -> None:
        self._params, self._options = params, Options(self._folds, not self._folds, zero_variance)
        self.report = Report()

    @keeping_errors()
    def transform_module(self, module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        if HAS_RELAY and any("relax" in type(f).__module__ for f in module.functions.values()):
            raise wrong_version("folding a Relax module")
        if self._params:
            module = bind_params(module, self._params)
        module, self.report = rewrite_batch_norms(module, self._options)
        return module


@tvm.transform.module_pass(opt_level=0, name="tvm_passes.FoldBatchNorm")
class FoldBatchNorm(_BatchNormPass):
    """Fold each BatchNorm into the weights around it. One that cannot be folded is kept.

    `params` holds weights that the module takes as parameters: they are bound, and leave its
    signature. `zero_variance` is "keep" or "repair". `.report` describes the last run.
    """

    _folds = True


@tvm.transform.module_pass(opt_level=0, name="tvm_passes.LowerBatchNorm")
class LowerBatchNorm(_BatchNormPass):
    """Turn each inference BatchNorm into one multiply and one add.

    The arguments and `.report` are those of `FoldBatchNorm`.
    """

    _folds = False

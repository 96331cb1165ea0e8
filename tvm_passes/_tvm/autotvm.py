"""Which AutoTVM records are in effect, on TVM 0.19. It has no public way to ask."""

from __future__ import annotations

import traceback
from typing import Any

from tvm.autotvm.task import dispatcher
from tvm.target import Target


def tuned_workloads(target: Target) -> list[tuple[Any, ...]] | None:
    """Those that the user has records for. None if there is no telling, so that all may be."""
    # A build applies TopHub's public records by itself. Only its variable sets them apart.
    frames = (frame for frame, _ in traceback.walk_stack(None))
    public = [
        f.f_locals.get("tophub_context") for f in frames if "tophub_context" in f.f_code.co_varnames
    ]
    workloads, context = [], dispatcher.DispatchContext.current
    while not isinstance(context, dispatcher.FallbackContext):
        if not isinstance(context, dispatcher.ApplyHistoryBest):
            return None
        if context not in public:
            keys = [*context.best_by_targetkey, *context.best_by_model, *context._best_user_defined]
            workloads += [load for key, load in keys if key in (*target.keys, target.model)]
        context = context._old_ctx
    return workloads

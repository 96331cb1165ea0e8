"""Which layers of a build get our kernels, and what the report says of the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import tvm
from tvm import auto_scheduler, meta_schedule, relay
from tvm.target import Target

from ..._tvm.autotvm import tuned_workloads
from ...kernels import backends
from ..graph import Graph, functions, operator, sizes
from ..lift import POOLS
from . import layers, symbolic
from .layouts import stored_shape
from .rows import ROW_OPERATORS

_LIBRARIES = {
    "cblas": ("dense", "batch_matmul"),
    "mkl": ("dense", "batch_matmul"),
    "dnnl": ("conv", "dense"),
    "nnpack": ("conv",),
}
"""The layers that Relay hands to each library, if the target's `-libs` names it."""
_QUANTIZED = ("qnn.conv2d", "qnn.conv2d_transpose", "qnn.dense")
_NO_TARGET = "the build has not just one llvm or cuda target"


def whole_build_tuner() -> str:
    """The tuner in effect, if it is one whose records name whole fused functions. Any edit of ours,
    even a fold, could make them miss."""
    if meta_schedule.is_meta_schedule_enabled() or meta_schedule.Database.current():
        return "MetaSchedule"
    return "AutoScheduler" if auto_scheduler.is_auto_scheduler_enabled() else ""


def _sizes_in(workload: tuple[Any, ...]) -> list[list[int]]:
    """Of its input and its weights. They are sorted, since Relay may permute a tuned layer's."""
    tensors = [arg for arg in workload if isinstance(arg, tuple) and arg[:1] == ("TENSOR",)]
    return [sorted(shape) for _, shape, _ in tensors[:2]]


class Choice:
    def __init__(self, target: Target | None, convolutions: bool) -> None:
        self.target = target if target and target.kind.name in backends.KINDS else None
        self.convolutions = convolutions

    def taken(self, graph: Graph) -> set[relay.Call]:
        return {call for call, reason in self._layers(graph) if not reason}

    def has_views(self, graph: Graph) -> bool:
        """Whether we lay out the function's tensors, and so can read views and normalise rows.
        If it has layers and none is ours, Relay does."""
        reasons = [reason for _, reason in self._layers(graph)]
        if reasons or not self.convolutions:
            return "" in reasons
        is_cpu = self.target is not None and self.target.kind.name == "llvm"
        return is_cpu and any(operator(x) in ROW_OPERATORS for x in graph.inputs)

    def _layers(self, graph: Graph) -> Iterator[tuple[relay.Call, str]]:
        """Each convolution, dense layer and product, and why it is left to Relay, if it is."""
        if not self.convolutions:
            return
        workloads = tuned_workloads(self.target) if self.target else []
        tuned = None if workloads is None else [*map(_sizes_in, workloads)]
        for call in graph.inputs:
            if operator(call) in _QUANTIZED:
                yield call, "we have no kernel for quantized layers"
            elif operator(call) in layers.LAYERS and not graph.is_fixed(call):
                yield call, self._reason(graph, call, tuned)

    def _reason(self, graph: Graph, call: relay.Call, tuned: list[Any] | None) -> str:
        if not self.target:
            return _NO_TARGET
        if self.target.kind.name != "llvm":
            return "on Relay our kernels for them are for CPUs only"
        kind = "dense" if layers.is_dense(call) else "conv"
        kind = "batch_matmul" if layers.is_batched(call) else kind
        for library in self.target.libs:
            if kind in _LIBRARIES.get(str(library), ()):
                return f"the target hands them to the library {library}"
        if reason := layers.obstacle(call):
            return reason
        if layers.is_transposed(call) and graph.constant(call.args[1]) is None:
            return "a transposed convolution's weights are not constants"
        is_tuned = tuned is None or [sorted(stored_shape(x)) for x in call.args] in tuned
        return "they are tuned by AutoTVM records" if is_tuned else ""

    def warnings(self, module: tvm.IRModule) -> tuple[str, ...]:
        """One for each reason for which a typed module has operators that get no kernel."""
        names: dict[tuple[str, str], list[str]] = defaultdict(list)
        for _, graph in functions(module):
            for call, reason in self._layers(graph):
                if reason:
                    names["convolutions and dense layers", reason].append(graph.name(call))
            for call in graph.inputs:
                if reason := self._pool_reason(call):
                    names["pools and instance norms", reason].append(graph.name(call))
        for name, compiler in _marked(module):
            names["functions", f"they are marked for the code generator {compiler!r}"].append(name)
        return tuple(
            f"{what} ({len(each)}, the first being {each[0]!r}) are left to TVM: {reason}"
            for (what, reason), each in names.items()
        )

    def _pool_reason(self, call: relay.Expr) -> str:
        if operator(call) not in (*POOLS, "instance_norm"):
            return ""
        if not self.target:
            return _NO_TARGET
        is_left = None in (sizes(call.checked_type) or ()) and not symbolic.layer_of(call)
        return "their shapes are symbolic" if is_left else ""


def _marked(module: tvm.IRModule) -> Iterator[tuple[str, str]]:
    """The name and the code generator of each function that has one, global or inline."""
    inline = (x for _, graph in functions(module) for x in graph.inputs)
    for function in dict.fromkeys([*module.functions.values(), *inline]):
        attrs = function.attrs if isinstance(function, relay.Function) else None
        if attrs and "Compiler" in attrs:
            yield str(attrs.get("global_symbol", "")), str(attrs["Compiler"])

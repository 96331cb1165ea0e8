"""Schedule primitives on TVM 0.19: a `te.Schedule`. Each does as in `primitives_v0_27.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import te, tir

from . import PrimFunc

TensorRead = tir.ProducerLoad


def tensor_read(node: Any) -> tuple[te.Tensor, list[Any]] | None:
    return node.producer, list(node.indices)


class Primitives:
    splits_fused_loops = False
    """TVM would test each of the fused coordinates, lane by lane."""

    def __init__(
        self,
        arguments: Sequence[te.Tensor],
        ops: Sequence[Any],
        roots: Sequence[Any],
        is_compact: bool,
    ) -> None:
        self._arguments = list(arguments)
        # TVM would infer the bounds of a stage that is no output from those that read it.
        outputs = list(roots)
        # TVM gives a buffer of symbolic shape symbolic strides too, so that no vector is
        # contiguous, unless the schedule has an extern stage. This one leaves no code.
        if is_compact:
            outputs.append(te.extern((1,), [], lambda *_: tir.Evaluate(0), dtype="int32").op)
        self.schedule = te.create_schedule(outputs)
        self._threads: dict[Any, Any] = {}
        self._attached: dict[Any, list[Any]] = {}

    def function(self) -> PrimFunc:
        with tvm.transform.PassContext():
            return tvm.lower(self.schedule, self._arguments)["main"]

    def stages(self, op: Any) -> list[Any]:
        return [self.schedule[op]]

    def loops(self, stage: Any) -> tuple[list[Any], list[Any]]:
        return list(stage.op.axis), list(stage.op.reduce_axis)

    def split(self, stage: Any, loop: Any, factor: int) -> Sequence[Any]:
        outer, inner = stage.split(loop, tir.const(factor, loop.var.dtype))
        self._move_attached(stage, loop, inner)
        return outer, inner

    def fuse(self, stage: Any, *loops: Any) -> Any:
        fused = stage.fuse(*loops)
        if loops:
            self._move_attached(stage, loops[-1], fused)
        return fused

    def _move_attached(self, consumer: Any, old: Any, new: Any) -> None:
        """What is computed at a loop stays inside it when it is split or fused, as in TensorIR."""
        for stage in self._attached.pop(old, []):
            self.compute_at(stage, consumer, new)

    def reorder(self, stage: Any, *loops: Any) -> None:
        stage.reorder(*loops)

    def parallel(self, stage: Any, loop: Any) -> None:
        stage.parallel(loop)

    def vectorize(self, stage: Any, loop: Any) -> None:
        stage.vectorize(loop)

    def unroll(self, stage: Any, loop: Any) -> None:
        stage.unroll(loop)

    def bind(self, stage: Any, loop: Any, thread: str) -> None:
        self._threads[loop] = te.thread_axis(thread)
        stage.bind(loop, self._threads[loop])

    def can_peel(self, loop: Any, is_fixed: bool) -> bool:
        return not is_fixed or loop.var.dtype == "int32"

    def peel(self, stage: Any, loop: Any) -> None:
        stage.pragma(loop, "loop_partition_hint", 1)

    def inline(self, stage: Any) -> None:
        stage.compute_inline()

    def compute_at(self, stage: Any, consumer: Any, loop: Any) -> None:
        stage.compute_at(consumer, loop)
        self._attached.setdefault(loop, []).append(stage)

    def keep_in_registers(self, stage: Any) -> None:
        stage.set_scope("local")

    def rfactor(self, stage: Any, loop: Any) -> Any:
        return self.schedule[self.schedule.rfactor(stage.op.output(0), loop, -1)]

    def start_before(self, stage: Any, loop: Any) -> None:
        """TVM always does."""

    def store_from_first(self, stage: Any, loop: Any) -> None:
        stage.set_store_predicate(self._threads[loop].var.equal(0))

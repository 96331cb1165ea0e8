"""Schedule primitives on TVM 0.27: an `s_tir.Schedule`, in which a stage is a block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import s_tir, te

from . import PrimFunc, dtype_of, tir
from .schedule import Block, Loop, blocks_of, prim_func

TensorRead = tvm.ir.Call


def tensor_read(node: Any) -> tuple[te.Tensor, list[Any]] | None:
    """The tensor and the indices, if a `TensorRead` in a compute's body is one."""
    if getattr(node.op, "name", "") != "te.tensor_load":
        return None
    tensor, *indices = node.args
    return tensor, indices


class Primitives:
    """`ops` are all but the placeholders, depth first from `arguments`, producers first.

    The `roots` among them will be computed whole, in loops of their own. With `is_compact`,
    no argument is broadcast by the strides of its buffer.
    """

    splits_fused_loops = True
    """Whether the inner loop of a split can be vectorised, if symbolic loops were fused for it."""

    def __init__(
        self,
        arguments: Sequence[te.Tensor],
        ops: Sequence[Any],
        roots: Sequence[Any],
        is_compact: bool,
    ) -> None:
        # TVM narrows only some of the 64-bit indices of a fixed shape, and then scatters vectors.
        is_fixed = all(isinstance(n, tir.IntImm) for x in arguments for n in x.shape)
        func = te.create_prim_func(list(arguments)) if is_fixed else prim_func(arguments)
        # TVM's checks refuse what they cannot prove of symbolic sizes, such as that a stage makes
        # all that the next one reads. In a graph of TE computes that always holds.
        self.schedule = s = s_tir.Schedule(func, enable_check=False)
        for block in blocks_of(s):
            self._give_a_loop(block)
        blocks = iter(blocks_of(s))
        self._stages: dict[Any, list[Block]] = {}
        for op in ops:
            is_several = isinstance(op, te.ComputeOp) and not op.reduce_axis
            self._stages[op] = [next(blocks) for _ in range(op.num_outputs if is_several else 1)]
            assert all(s.get(block).name_hint.startswith(op.name) for block in self._stages[op])

    def function(self) -> PrimFunc:
        return self.schedule.mod["main"].with_attr({"op_pattern": 8, "tirx.is_scheduled": True})

    def stages(self, op: Any) -> list[Block]:
        """Several, if it is elementwise and has several outputs."""
        return self._stages[op]

    def loops(self, stage: Block) -> tuple[list[Loop], list[Loop]]:
        """Its own spatial loops and reduction loops, before any is split or fused."""
        s = self.schedule
        axes = list(s.get(stage).iter_vars)
        loops = list(s.get_loops(stage))[-len(axes) :]
        pairs = list(zip(loops, axes, strict=True))
        # In the order of the buffer that is written, which `rfactor` does not keep.
        written = [each.min for each in s.get(stage).writes[0].region]
        spatial = [loop for i in written for loop, axis in pairs if i.same_as(axis.var)]
        return spatial, [loop for loop, axis in pairs if axis.iter_type != tir.IterVar.DataPar]

    def split(self, stage: Block, loop: Loop, factor: int) -> Sequence[Loop]:
        return self.schedule.split(loop, [None, factor])

    def fuse(self, stage: Block, *loops: Loop) -> Loop:
        """No loops make a new one, of one iteration, around the stage."""
        s = self.schedule
        if not loops:
            return s.add_unit_loop(s.get_loops(stage)[0])
        return s.fuse(*loops) if len(loops) > 1 else loops[0]

    def reorder(self, stage: Block, *loops: Loop) -> None:
        self.schedule.reorder(*loops)

    def parallel(self, stage: Block, loop: Loop) -> None:
        self.schedule.parallel(loop)

    def vectorize(self, stage: Block, loop: Loop) -> None:
        self.schedule.vectorize(loop)

    def unroll(self, stage: Block, loop: Loop) -> None:
        self.schedule.unroll(loop)

    def bind(self, stage: Block, loop: Loop, thread: str) -> None:
        self.schedule.bind(loop, thread)

    def can_peel(self, loop: Loop, is_fixed: bool) -> bool:
        """Of a fixed extent, TVM would put a 32-bit zero in the place of a 64-bit variable."""
        return not is_fixed or dtype_of(self.schedule.get(loop).loop_var) == "int32"

    def peel(self, stage: Block, loop: Loop) -> None:
        """Set apart the last iteration of the outer loop of a ragged split, so that the others
        need no test for the end and can be vectorised."""
        self.schedule.annotate(loop, "pragma_loop_partition_hint", 1)

    def inline(self, stage: Block) -> None:
        self.schedule.compute_inline(stage)

    def compute_at(self, stage: Block, consumer: Block, loop: Loop) -> None:
        self.schedule.compute_at(stage, loop, preserve_unit_loops=True)

    def keep_in_registers(self, stage: Block) -> None:
        self.schedule.set_scope(stage, 0, "local")

    def rfactor(self, stage: Block, loop: Loop) -> Block:
        """The new stage has `loop` as its last spatial one."""
        s = self.schedule
        partial = s.rfactor(loop, -1)
        # What is left of the stage has its axis of lanes first, and `loops` wants the same order.
        *spatial, lanes = s.get_loops(stage)
        s.reorder(lanes, *spatial)
        return partial

    def start_before(self, stage: Block, loop: Loop) -> None:
        """Set a reduction to its identity before `loop`, which may have no iterations."""
        self._give_a_loop(self.schedule.decompose_reduction(stage, loop))

    def _give_a_loop(self, block: Block) -> None:
        """TVM's `rfactor` fails if a stage beside its own has none."""
        if not self.schedule.get_loops(block):
            self.schedule.add_unit_loop(block)

    def store_from_first(self, stage: Block, loop: Loop) -> None:
        """Of the threads that reduce along `loop`, one stores the result. TVM sees to that."""

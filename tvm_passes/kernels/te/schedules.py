"""TE schedules of the pools, the norms and the computes around them, for llvm and for cuda.

They know no size but the fixed ones, so one build serves any shape.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm import te

from ..._tvm.primitives import Primitives
from ..._tvm.schedule import Block, Loop
from ...errors import Error
from ..cpu.machine import Machine
from ..cpu.tasks import TASK_ROW
from ..cuda.gpu import Gpu
from .elements import Role, plain, role_of
from .nests import (
    Nest,
    Operation,
    broadcasts_at_run_time,
    is_contiguous,
    nests,
    operations,
    shape,
)
from .windows import TILE

_PLANE_THREADS = 128
"""That reduce a plane of unknown size: few enough for a small one, and four warps for a large."""


def schedule(arguments: Sequence[te.Tensor], device: Machine | Gpu) -> Primitives:
    """`arguments` are the inputs and the outputs, in the order in which the function takes them."""
    ops = [op for op in operations(arguments) if not isinstance(op, te.PlaceholderOp)]
    if any(isinstance(op, te.ScanOp) for op in ops):
        raise Error("a te.scan cannot be scheduled together with these operators")
    groups = nests(ops, arguments, on_gpu=isinstance(device, Gpu))
    roots = [nest.root for nest in reversed(groups)]
    s = Primitives(arguments, ops, roots, is_compact=not any(map(broadcasts_at_run_time, ops)))
    for nest in groups:
        for op in nest.inlined:
            s.inline(_stage(s, op))
        # An extern stage has its loops already.
        for root in s.stages(nest.root) if isinstance(nest.root, te.ComputeOp) else ():
            if isinstance(device, Gpu):
                _on_gpu(s, nest, root, device)
            else:
                _on_cpu(s, nest, root, device)
    return s


def _stage(s: Primitives, op: Operation) -> Block:
    (stage,) = s.stages(op)
    return stage


def _on_cpu(s: Primitives, nest: Nest, root: Block, machine: Machine) -> None:
    """A thread takes whole planes, so that a plane is still in its cache for a second pass."""
    spatial, reduced = s.loops(root)
    if role_of(nest.root) == Role.REDUCTION:
        partial = s.rfactor(root, reduced[-1])
        spatial, reduced = s.loops(root)
        s.reorder(root, *spatial, *reduced)
        s.parallel(root, planes := s.fuse(root, *spatial))
        _in_lanes(s, partial, root, planes)
        _attach_per_plane(s, nest, root, planes)
        return
    if not spatial or role_of(nest.root) == Role.ENDS:
        if reduced:
            s.start_before(root, reduced[0])
        return
    if len(spatial) == 1 and not reduced:
        spatial = list(s.split(root, spatial[0], TASK_ROW))
    count = 2 if nest.per_plane or len(spatial) > 2 else 1
    s.parallel(root, planes := s.fuse(root, *spatial[:count]))
    _attach_per_plane(s, nest, root, planes)
    if reduced:
        s.start_before(root, reduced[0])
    elif len(shape(nest.root)) > count:
        _in_vectors(s, nest, root, spatial[count:], machine.lanes("float32"))


def _in_vectors(s: Primitives, nest: Nest, root: Block, loops: Sequence[Loop], lanes: int) -> None:
    """The loops inside a task. As many as can be are one run of vectors, or else of pool tiles."""
    most = len(loops) if s.splits_fused_loops and not nest.per_tile else 1
    rank = next((n for n in range(most, 0, -1) if is_contiguous(nest, n)), 0)
    known = _fixed(shape(nest.root)[-max(rank, 1) :])
    lanes, row = TILE if nest.per_tile else lanes, s.fuse(root, *loops[-max(rank, 1) :])
    is_ragged = known is None or known % lanes > 0
    is_vector = rank > 0 and known != 1 and (not is_ragged or s.can_peel(row, known is not None))
    if not is_vector and not nest.per_tile:
        return  # LLVM vectorises what it can.
    outer, inner = s.split(root, row, lanes)
    for op in nest.per_tile:
        s.compute_at(stage := _stage(s, op), root, outer)
        s.vectorize(stage, s.loops(stage)[0][-1])
    if is_vector:
        s.vectorize(root, inner)
        if is_ragged:
            s.peel(root, outer)


def _fixed(extents: Sequence[object]) -> int | None:
    """The product of some sizes, unless one is symbolic."""
    known = [plain(n) for n in extents]
    return math.prod(known) if all(isinstance(n, int) for n in known) else None


def _attach_per_plane(s: Primitives, nest: Nest, root: Block, planes: Loop) -> None:
    for op in nest.per_plane:
        stage = _stage(s, op)
        if role_of(op) == Role.REDUCTION:
            partial = s.rfactor(stage, s.loops(stage)[1][-1])
            s.compute_at(stage, root, planes)
            s.unroll(stage, s.loops(stage)[1][0])
            _in_lanes(s, partial, root, planes)
        else:
            s.compute_at(stage, root, planes)
            for loop in s.loops(stage)[0][2:]:
                s.unroll(stage, loop)


def _in_lanes(s: Primitives, partial: Block, root: Block, planes: Loop) -> None:
    """`partial` is a plane's reduction with one running result for each lane."""
    s.compute_at(partial, root, planes)
    (*_, lanes), (vectors,) = s.loops(partial)
    s.reorder(partial, vectors, lanes)
    s.vectorize(partial, lanes)
    s.start_before(partial, vectors)


def _on_gpu(s: Primitives, nest: Nest, root: Block, gpu: Gpu) -> None:
    """A block of threads reduces a plane. A pool has a thread for each tile, and anything else one
    for each element."""
    spatial, reduced = s.loops(root)
    if role_of(nest.root) == Role.REDUCTION:
        known = _fixed([axis.dom.extent for axis in nest.root.reduce_axis])
        count = gpu.warp if known and known <= 8 * gpu.warp else min(_PLANE_THREADS, gpu.block)
        _, threads = s.split(root, s.fuse(root, *reduced), count)
        s.bind(root, s.fuse(root, *spatial), "blockIdx.x")
        s.bind(root, threads, "threadIdx.x")
        s.store_from_first(root, threads)
        return
    if nest.per_tile:
        spatial[-1], _ = s.split(root, spatial[-1], TILE)
    for op in nest.per_tile:
        s.compute_at(stage := _stage(s, op), root, spatial[-1])
        s.keep_in_registers(stage)
    blocks, threads = s.split(root, s.fuse(root, *spatial), gpu.block)
    s.bind(root, blocks, "blockIdx.x")
    s.bind(root, threads, "threadIdx.x")
    if reduced:
        s.start_before(root, reduced[0])

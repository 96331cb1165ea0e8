"""Concats and slices that move nothing, because each part is a stretch of the whole's memory.

Each is first a kernel that copies, with a mark. Once allocations are explicit, `share_memory` drops
the call wherever it can make the parts views of the whole.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import tvm
from tvm import relax, topi

from ...arena import ALIGNMENT
from ..graph import module_pass, own_functions
from ..values import dtype, nbytes, shape
from .memory_use import Lowered

_JOINS = "tvm_passes.joins"
_STARTS_AT = "tvm_passes.starts_at"
_OPAQUE = {"op_pattern": 8}


def concat(builder: relax.BlockBuilder, parts: Sequence[relax.Expr], axis: int) -> relax.Expr:
    if math.prod(shape(parts[0])[:axis]) > 1:
        return relax.op.concat(parts, axis)
    return builder.call_te(topi.concatenate, parts, axis, primfunc_attrs={**_OPAQUE, _JOINS: 1})


def stretch(builder: relax.BlockBuilder, x: relax.Expr, axis: int, elements: range) -> relax.Expr:
    """A slice along one axis."""
    bounds = [elements.start], [elements.stop], [elements.step]
    if math.prod(shape(x)[:axis]) > 1 or elements.step > 1:
        return relax.op.strided_slice(x, [axis], *bounds)
    marks = {**_OPAQUE, _STARTS_AT: nbytes(x) // shape(x)[axis] * elements.start}
    return builder.call_te(topi.strided_slice, x, *bounds, [axis], primfunc_attrs=marks)


def share_memory() -> tvm.transform.Pass:
    def transform(module: tvm.IRModule) -> tvm.IRModule:
        module = module.clone()
        for name, function in own_functions(module):
            module[name] = _Sharing(Lowered(function, module)).function()
        return relax.transform.Normalize()(module)

    return module_pass("ShareMemory", transform)


class _Sharing:
    def __init__(self, lowered: Lowered) -> None:
        self.lowered = lowered
        self.homes: dict[relax.Var, tuple[relax.Var, int]] = {}
        """For an allocation, the tensor that it lies in, and where."""

    def root(self, tensor: relax.Var) -> tuple[relax.Var, int]:
        tensor, offset = self.lowered.owners[tensor], 0
        while tensor in self.homes:
            tensor, more = self.homes[tensor]
            offset += more
        return tensor, offset

    def can_move(self, tensor: relax.Var) -> bool:
        return tensor in self.lowered.allocations and tensor not in self.lowered.exposed

    def join(self, parts: Sequence[relax.Var], whole: relax.Var) -> bool:
        """A part that already lies in another tensor brings all of that one with it."""
        moves: dict[relax.Var, int] = {}
        starts = accumulate(map(nbytes, parts), initial=0)
        for part, start in zip(parts, starts, strict=False):
            root, offset = self.root(part)
            if not self.can_move(root) or moves.setdefault(root, start - offset) != start - offset:
                return False
        spans = sorted((start, start + nbytes(root)) for root, start in moves.items())
        spans = [(0, 0), *spans, (nbytes(whole),) * 2]
        if any(end > start for (_, end), (start, _) in pairwise(spans)):
            return False
        if any(start % ALIGNMENT for start in moves.values()):
            return False
        self.homes.update((root, (whole, start)) for root, start in moves.items())
        return True

    def is_dropped(self, call: relax.Expr) -> bool:
        kernel = self.lowered.kernel(call)
        if kernel is None or not all(arg in self.lowered.owners for arg in call.args):
            return False
        *inputs, output = call.args
        if _JOINS in kernel.attrs:
            return self.join(inputs, output)
        start = kernel.attrs.get(_STARTS_AT)
        if start is None or int(start) % ALIGNMENT or not self.can_move(output):
            return False
        self.homes[output] = self.lowered.owners[inputs[0]], int(start)
        return True

    def function(self) -> relax.Function:
        kept = [b for b in self.lowered.bindings if not self.is_dropped(b.value)]
        bindings, allocated = [], set()
        for binding in kept:
            var = binding.var
            if var not in self.lowered.allocations:
                bindings.append(binding)
                continue
            root, offset = self.root(var)
            if root in self.lowered.allocations and root not in allocated:
                allocated.add(root)
                bindings.append(relax.VarBinding(root, self.lowered.allocations[root]))
            if var in self.homes:
                view = relax.op.memory.view(root, shape(var), dtype(var), offset)
                bindings.append(relax.VarBinding(var, view))
        return self.lowered.with_bindings(bindings)

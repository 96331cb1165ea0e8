"""A concat that moves nothing: the kernels of its parts write straight into the whole.

Relay has no views of a tensor, so those kernels become one function with one output.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ..._tvm import NO_ALIAS, PrimFunc, arguments, buffer, index, tir
from ..._tvm.nodes import Load, loaded, map_nodes
from ...kernels.backends import Backend
from ...kernels.kernel import Kernel
from ...kernels.specs import Array
from ...kernels.tir.builder import flat_index
from ...kernels.tir.indexing import ravel


@dataclass(frozen=True)
class InPlace:
    """Arguments: those of each part's kernel in turn. Each part is a stretch of the output."""

    parts: tuple[Any, ...]
    """Their specs. That of a part which is computed elsewhere is a `Copy`."""
    output: Array


@lru_cache(maxsize=256)
def kernel(spec: InPlace, backend: Backend) -> Kernel:
    output = buffer([index(n) for n in spec.output.stored_shape], spec.output.dtype, "output")
    inputs, bodies, start = [], [], 0
    kernels = [*map(backend.kernel, spec.parts)]
    for part in kernels:
        # Equal parts share a kernel, whose variables may be defined only once in a function.
        func = tir.stmt_functor.renew_defs(part.func)
        inputs += arguments(func)[:-1]
        bodies.append(_writing_into(func, output, start))
        start += part.output.size
    func = tir.PrimFunc([*inputs, output], tir.stmt_seq(*bodies)).with_attr(NO_ALIAS, True)
    names = dict.fromkeys(part.name for part in kernels if part.name != "relayout")
    return Kernel("_".join([*names, "concat"]), func, spec.output)


def _writing_into(func: PrimFunc, whole: tir.Buffer, start: int) -> tir.Stmt:
    part = arguments(func)[-1]

    def moved(node: Any) -> Any:
        is_load = isinstance(node, Load)
        if not (loaded(node) if is_load else node.buffer).same_as(part):
            return node
        at = flat_index(whole, ravel(node.indices, [int(n) for n in part.shape]) + start)
        return whole[at] if is_load else tir.BufferStore(whole, node.value, at)

    return map_nodes(func.body, (Load, tir.BufferStore), moved)

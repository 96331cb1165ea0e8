"""The loop builder for a GPU: launches, shared memory, shuffles, and 128-bit loads and stores."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import numpy as np
import tvm

from ..._tvm import Analyzer, Expr, PrimFunc, barrier, buffer, dtype_of, index, sealed, tir
from ..._tvm.nodes import Call, Load, contains, loaded, map_nodes, operator, substituted
from ...sizes import ceil_div, itemsize
from ..kernel import Kernel
from ..packing import Packing
from ..specs import Array, Source, widened
from ..tir.builder import Builder, Memory, Vector
from ..tir.divisions import with_safe_divisions
from ..tir.formulas import constant, evaluate, locate
from ..tir.indexing import Point, ravel
from ..tir.lets import without_lets
from .gpu import Gpu

WIDEST_BYTES = 16
_FROM_BITS = {"float32": "__int_as_float", "float64": "__longlong_as_double"}


def widest(dtype: str, *extents: int) -> int:
    """The lanes of the widest load that divides each of `extents`."""
    return math.gcd(WIDEST_BYTES // itemsize(dtype), *extents)


def split(flat: Expr, sizes: Sequence[int]) -> tuple[Expr, ...]:
    """`unravel`, for a position that is not negative. Signed or in 64 bits, division is slow."""
    dtype, parts = "uint32" if math.prod(sizes) < 1 << 31 else "uint64", []
    rest = index(flat).astype(dtype)
    for size in sizes[:0:-1]:
        parts.append(tir.truncmod(rest, tir.const(size, dtype)))
        rest = tir.truncdiv(rest, tir.const(size, dtype))
    return tuple(part.astype("int64") for part in (rest, *parts[::-1]))[: len(sizes)]


def bound(tag: str, extent: Expr) -> tuple[Expr, Callable[[tir.Stmt], tir.Stmt]]:
    """A thread's or a block's number, and what puts a statement under it."""
    extent = tir.const(extent, "int32") if isinstance(extent, int) else extent
    axis = tir.IterVar(tvm.ir.Range(0, extent), tag, tir.IterVar.ThreadIndex, tag)
    is_alone = isinstance(extent, tir.IntImm) and extent.value == 1
    number = index(0) if is_alone else axis.var.astype("int64")
    return number, partial(tir.AttrStmt, axis, "thread_extent", extent)


def unless_empty(func: PrimFunc) -> PrimFunc:
    """Skip a launch whose open size asks for no blocks. TVM's runtime would launch one, and its
    simplifier drops any test in the kernel that follows from the number of blocks."""

    def guarded(launch: tir.Stmt) -> tir.Stmt:
        if isinstance(launch, tir.For):
            axis, blocks = launch.thread_binding, launch.extent
        else:
            axis, blocks = launch.node, launch.value
        if getattr(axis, "thread_tag", "") != "blockIdx.x" or isinstance(blocks, tir.IntImm):
            return launch
        return tir.IfThenElse(blocks > 0, launch, None)

    return map_nodes(func, (tir.For, tir.AttrStmt), guarded)


def finished(func: PrimFunc) -> PrimFunc:
    """A function without blocks, kept clear of TVM's faults."""
    func = map_nodes(without_lets(with_safe_divisions(func), "local"), Call, _from_bits)
    return map_nodes(func, tir.FloatImm, _exact)


def _from_bits(call: Expr) -> Expr:
    """To reinterpret a number TVM takes its address, which a constant does not have."""
    if operator(call) != "reinterpret" or not isinstance(bits := call.args[0], tir.IntImm):
        return call
    return tir.call_pure_extern(dtype_of(call), _FROM_BITS[dtype_of(call)], bits)


def _exact(number: Expr) -> Expr:
    """TVM writes a float64 into CUDA source with 15 decimal places, however small it is."""
    if dtype_of(number) != "float64" or not abs(number.value - round(number.value, 15)) > 0:
        return number
    bits = tir.const(int(np.float64(number.value).view(np.int64)), "int64")
    return tir.call_pure_extern("float64", _FROM_BITS["float64"], bits)


class GpuBuilder(Builder):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(scope="local")
        self.gpu = gpu
        self._launches: list[str] = []

    def kernel(self, name: str, output: Array, *weights: Packing, **plan: object) -> Kernel:
        plan |= {"launches": ", then ".join(self._launches)}
        return Kernel(name, sealed(finished(self.function())), output, weights, plan)

    def shared(self, size: int, dtype: str) -> Vector:
        return Vector(self.allocate(buffer([index(size)], dtype, "shared", "shared")), size)

    def barrier(self) -> None:
        self.emit(barrier())

    @contextmanager
    def launch(self, blocks: int, threads: int) -> Iterator[tuple[Expr, Expr]]:
        """One kernel. nvcc unrolls its loops, which it does faster than TVM."""
        self._launches.append(f"{blocks} blocks of {threads} threads")
        block, in_grid = bound("blockIdx.x", blocks)
        thread, in_block = bound("threadIdx.x", threads)
        with self.nested(in_grid), self.nested(in_block), self.marked("pragma_unroll_explicit", 0):
            yield block, thread

    def marked(self, key: str, value: int) -> AbstractContextManager[None]:
        return self.nested(partial(tir.AttrStmt, index(0), key, tir.const(value, "int32")))

    @contextmanager
    def each(self, *extents: int) -> Iterator[tuple[Expr, ...]]:
        """One kernel, with a thread for each position."""
        count = math.prod(extents)
        threads = min(self.gpu.block, ceil_div(count, self.gpu.warp) * self.gpu.warp)
        with self.launch(ceil_div(count, threads), threads) as (block, thread):
            flat = block * threads + thread
            with self.when(count % threads == 0 or flat < count):
                yield split(flat, extents)

    def exchanged(self, value: Expr, distance: int) -> Expr:
        """`value` in the thread whose number differs by that bit. The whole warp must ask."""
        everyone, bit = tir.const(0xFFFFFFFF, "uint32"), tir.const(distance, "int32")
        return self.hold(tir.call_extern(dtype_of(value), "__shfl_xor_sync", everyone, value, bit))

    @contextmanager
    def lanes(self, count: int) -> Iterator[Expr]:
        """Arithmetic stays scalar, between wide loads and wide stores. No read may be guarded."""
        with self.in_lanes(count, tir.ForKind.UNROLLED) as lane:
            yield lane
        if count > 1:
            self._widen(self.retract(), count)

    def _widen(self, loop: tir.For, count: int) -> None:
        lane, stores = loop.loop_var, []

        def neighbours(memory: tir.Buffer, at: Sequence[Expr]) -> Vector | None:
            """The elements that the lanes touch, if they are contiguous and aligned."""
            flat = ravel(at, [int(n) for n in memory.shape])
            if memory.scope() == "local" or not contains(flat, tir.Var, lane.same_as):
                return None
            analyzer = Analyzer()
            start, *rest = (substituted(flat, lane, index(i)) for i in range(count))
            in_order = (analyzer.can_prove_equal(x, start + i + 1) for i, x in enumerate(rest))
            modular = analyzer.modular_set(start)
            is_aligned = widest(str(memory.dtype), count, modular.coeff, modular.base)
            if is_aligned < widest(str(memory.dtype), count) or not all(in_order):
                return None
            return Vector(memory, count, start)

        def load(node: Expr) -> Expr:
            if not (there := neighbours(loaded(node), node.indices)):
                return node
            self._copy(here := self.local(count, dtype_of(node)), there)
            return here[lane]

        def store(node: tir.BufferStore) -> tir.Stmt:
            if not (there := neighbours(node.buffer, node.indices)):
                return node
            stores.append((there, here := self.local(count, dtype_of(node.value))))
            return tir.BufferStore(here.buffer, node.value, [lane])

        self.emit(map_nodes(map_nodes(loop, Load, load), tir.BufferStore, store))
        for there, here in stores:
            self._copy(there, here)

    def _copy(self, to: Vector, source: Vector) -> None:
        step = widest(str(to.buffer.dtype), to.lanes)
        for start in range(0, to.lanes, step):
            with self.loop(step, tir.ForKind.VECTORIZED) as i:
                self.set(to, start + i, source[start + i])

    def read(
        self, source: Source, inputs: Sequence[Memory], lanes: int, at: Callable[[Expr], Point]
    ) -> Vector:
        """Lanes of a source. If it has remaps, the lanes must be at one pixel."""
        vector = self.local(lanes, widened(source.dtype))

        def within(guards: Sequence[tuple[Expr, float]]) -> None:
            with self.lanes(lanes) as v:
                if guards:
                    self.set(vector, v, constant(guards[0][1], widened(source.dtype)))
                else:
                    self.set(vector, v, evaluate(source.formula, inputs, locate(source, at(v))[0]))
            if guards:
                with self.when(guards[0][0]):
                    within(guards[1:])

        within(locate(source, at(index(0)))[1])
        return vector

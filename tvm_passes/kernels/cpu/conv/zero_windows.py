"""Finding the outputs of a Winograd patch whose windows hold only zeros.

Winograd's sums mix all the inputs of a patch, so at the rim of a mask's hole they leave a rounding
error where a direct sum gives 0. Models divide by such sums, and compare them with 0.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from ...._tvm import Expr, index, tir
from ....sizes import ceil_div
from ...specs import Array, Source
from ...tir.builder import Memory, Vector
from ...tir.formulas import locate, read_source
from ...tir.indexing import Point, ravel
from ..builder import CpuBuilder
from .transforms import Transform


class ZeroWindows:
    """For each output of a band of patches, a word of ones, or of zeros if its window is."""

    def __init__(
        self,
        code: CpuBuilder,
        source: Source,
        operands: Sequence[Memory],
        transforms: Sequence[Transform],
        patches: int,
        lanes: int,
    ) -> None:
        self.code, self.source, self.operands, self.lanes = code, source, operands, lanes
        self.transforms, self.sides = transforms, [t.side for t in transforms]
        self.masks = code.scratch(Array((patches, *self.sides), "int32"))

    def masked(self, patch: Expr, at: Sequence[Expr], value: Expr) -> Expr:
        return tir.reinterpret("float32", tir.reinterpret("int32", value) & self.masks(patch, *at))

    def find(self, patch: Expr, point: Callable[[Expr, Sequence[Expr], Expr], Point]) -> None:
        """`point` takes a block of channels, a place in the patch and a lane.

        Every window holds one of a few pixels near the middle. If none of those is zero in all its
        channels, as in nearly every patch of an image, no other is looked at.
        """
        code, spans = self.code, [t.span for t in self.transforms]
        with code.loops(*self.sides) as at:
            code.store(self.masks, (patch, *at), tir.const(-1, "int32"))
        is_clear = code.filled(1, 1, "int32")
        with code.loops(*(ceil_div(t.side, t.taps) for t in self.transforms)) as numbers:
            axes = zip(numbers, self.transforms, strict=True)
            middle = [tir.min((i + 1) * t.taps, index(max(t.side, t.taps))) - 1 for i, t in axes]
            found = self._is_nonzero(point, middle)
            code.set(is_clear, 0, is_clear[0] & found[0])
        with code.when(is_clear[0].equal(0)):
            pixels = code.local(Array(tuple(spans), "int32").size, "int32")
            with code.loops(*spans) as at:
                code.set(pixels, ravel(at, spans), self._is_nonzero(point, at)[0])
            with code.loops(*self.sides) as at:
                seen = code.filled(1, 0, "int32")
                with code.loops(*(t.taps for t in self.transforms)) as tap:
                    pixel = ravel([i + k for i, k in zip(at, tap, strict=True)], spans)
                    code.set(seen, 0, seen[0] | pixels[pixel])
                code.store(self.masks, (patch, *at), -seen[0])

    def _is_nonzero(
        self, point: Callable[[Expr, Sequence[Expr], Expr], Point], at: Sequence[Expr]
    ) -> Vector:
        """1 if any channel of a pixel is not zero. The search ends at the first block with one."""
        code, lanes, depth = self.code, self.lanes, self.source.shape[1]
        found = code.filled(1, 0, "int32")
        guards = locate(self.source, point(index(0), at, index(0)))[1]
        # The convolution's own pad needs no search.
        is_stored = [inside for inside, fill in guards[:1] if not fill]
        with (
            code.when_all(is_stored),
            code.loop(ceil_div(depth, lanes)) as block,
            code.when(found[0].equal(0)),
        ):
            read = partial(read_source, self.source, self.operands)
            values = code.vector(lanes, lambda v: read(point(block, at, v)))
            bits = code.filled(1, 0, "int32")
            with code.loop(code.share(depth, lanes, block)) as v:
                code.set(bits, 0, bits[0] | tir.reinterpret("int32", values[v]))
            code.set(found, 0, tir.NE(bits[0] & 0x7FFFFFFF, 0).astype("int32"))
        return found

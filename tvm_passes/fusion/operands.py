"""A fusion's spec and arguments, given where its inputs are stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from ..kernels.specs import (
    Array,
    Attention,
    Conv,
    Copy,
    Dense,
    Formula,
    GlobalPool,
    MatMul,
    Resample,
    RowNorm,
    Shuffle,
    Source,
    Spec,
    View,
)
from ..sizes import power_of_two
from . import anchors, frames
from .formulas import converts_integers, steps_of
from .graph import Anchor, Node
from .groups import Fusion
from .steps import Argument, Tensor
from .storage import LEAST_LANES, Seen, Storage, composed, packed_constant, written

_LEAST_TOKENS = 4
"""For each image. With fewer, a dense layer has its own kernel, whatever the batch."""

Operand = Node | np.ndarray
Read = Callable[[Operand], tuple[Argument, Array]]


@dataclass
class Reading:
    spec: Spec
    before: list[Argument]
    """The arguments before the weights."""
    after: list[Argument] = field(default_factory=list)
    anchor: Anchor | None = None
    """With the weights as the spec has them."""
    frame: View | None = None
    """The kernel's result, as a view of the anchor's. None if they are the same."""


def _shape(x: Operand) -> tuple[int, ...]:
    return x.array.shape if isinstance(x, Node) else x.shape


def _formula(
    root: Node, members: Sequence[Node], result: Node | None, read: Read
) -> tuple[Formula, list[Argument]]:
    """`root` as a formula of the operators in `members`, and its operands. `result` is what the
    kernel itself computes."""
    steps, operands = steps_of(root, members, result)
    tables = {int(step.value) for step in steps if step.op == "lookup"}
    pairs = [
        (x, Array(_shape(x), "float32")) if i in tables else read(x) for i, x in enumerate(operands)
    ]
    return Formula(tuple(array for _, array in pairs), steps), [cast(Argument, x) for x, _ in pairs]


def _sources(
    fusion: Fusion, read: Callable[[Node, Sequence[Node], View], tuple[Source, list]]
) -> tuple[tuple[Source, ...], list[Argument]]:
    """Of an anchor that has several inputs, each in its frame, and the operands of them all."""
    assert fusion.anchor
    inputs = [(fusion.source, fusion.prologue), *fusion.other_sources]
    found = [read(*x, frame) for x, frame in zip(inputs, fusion.anchor[1].frames[:-1], strict=True)]
    return tuple(source for source, _ in found), [x for _, args in found for x in args]


class Reader:
    def __init__(self, storage: Storage, rounded: set[Node], has_views: bool) -> None:
        self.storage, self.backend, self.has_views = storage, storage.backend, has_views
        self.rounded = rounded
        """Tensors of float32 that are stored as float16."""

    def read(self, fusion: Fusion) -> Reading | None:
        """None if the IR is as fast."""
        spec = fusion.spec
        if isinstance(spec, Resample):
            return self._resample(fusion, spec)
        if isinstance(spec, GlobalPool) and spec.axes:
            return self._reduction(fusion, spec)
        if isinstance(spec, MatMul | Attention):
            return self._product(fusion, spec)
        if isinstance(spec, Shuffle):
            return self._shuffle(fusion, spec)
        if isinstance(spec, RowNorm):
            return self._row_norm(fusion, spec)
        if isinstance(spec, Dense) and self._has_tokens(fusion, spec):
            return self._tokens(fusion)
        if spec is None and not fusion.remaps and (reading := self._elementwise(fusion)):
            return reading
        reading = self._as_it_is(fusion)
        # TVM can fuse elementwise operators on plain tensors with others of its own.
        is_plain = isinstance(spec := reading.spec, Copy) and spec.output.is_plain
        is_left = (
            is_plain and not fusion.remaps and not any(map(converts_integers, fusion.members()))
        )
        return None if is_left else reading

    def read_after(self, fusion: Fusion) -> Reading:
        """For the second of two layers in one kernel, whose input is never stored."""
        return self._as_it_is(fusion, is_stored=False)

    def _as_it_is(self, fusion: Fusion, is_stored: bool = True) -> Reading:
        """In the shapes that the model has."""
        is_conv, x = isinstance(fusion.spec, Conv), fusion.source
        if not is_stored:
            dtype = "float16" if x in self.rounded else x.array.dtype
            prologue, before = Formula.reading(replace(x.array, dtype=dtype)), list[Argument]()
        elif isinstance(fusion.spec, Conv) and not fusion.prologue:
            prologue, before = self._channels(x, View.of(x.array.shape), fusion.spec.window.taps)
        else:
            prologue, before = _formula(x, fusion.prologue, None, self._unframed(x, is_conv))
        source = Source(prologue, x.array.shape, tuple(fusion.remaps.values())[::-1])
        if fusion.anchor is None:
            return Reading(Copy(source, source.block, source.array.last), before)
        (node, anchor), spec = fusion.anchor, cast(Any, fusion.spec)
        if fusion.views:
            epilogue, after = self._epilogue(fusion, View.of(node.array.shape))
        else:
            read = self._unframed(fusion.result, is_conv)
            epilogue, after = _formula(fusion.result, fusion.epilogue, node, read)
            epilogue = epilogue.cast("float16") if fusion.result in self.rounded else epilogue
        source = replace(source, remaps=(*source.remaps, *spec.source.remaps))
        return Reading(replace(spec, source=source, epilogue=epilogue), before, after, anchor)

    def _unframed(self, root: Node, takes_views: bool) -> Read:
        """How the formula that ends in `root` reads its operands."""
        storage, rank = self.storage, len(root.array.shape)

        def read(x: Operand) -> tuple[Argument, Array]:
            values = x.constant if isinstance(x, Node) else x
            array = x.array if isinstance(x, Node) else Array(x.shape, x.dtype.name)
            shape, dtype = array.shape, array.dtype
            sizes = (1,) * (rank - len(shape)) + shape
            is_by_channel = rank > 2 and math.prod(shape) == sizes[1] > 1
            if values is not None and is_by_channel and x is not root:
                # In whole vectors, a bias is one load even where the channels do not fill one.
                array = Array(sizes, dtype, self.backend.block(dtype))
                return array.pack(values.reshape(sizes)), array
            if not isinstance(x, Node):
                return x, array
            if takes_views and storage.is_view(x):
                view = View.broadcasting(shape, root.array.shape)
                if storage.seen_as(x, view).lanes(1, LEAST_LANES) == LEAST_LANES:
                    return self._framed(x, view)
            tensor = storage.in_layout(x, array) if len(shape) < rank else storage.stored(x)
            return tensor, tensor.array

        return read

    def _channels(self, x: Node, frame: View, taps: int) -> tuple[Formula, list[Argument]]:
        """A convolution's input. Many plain channels are so slow to read that a copy pays."""
        storage, shape = self.storage, frame.shape
        is_own = not storage.is_view(x) and shape == x.array.shape and frame.is_reshape_of(shape)
        stored = storage.layout(x)
        block = self.backend.block(stored.dtype)
        is_deep = 1 < block <= min(shape[1], math.prod(shape[2:]))
        if is_own and stored.is_plain and is_deep:
            storage.layouts[x] = storage.in_layout(x, replace(stored, block=block)).array
            storage.copies.add(Tensor(x, stored))
        if is_own:
            tensor, array = (own := storage.stored(x)), own.array
        else:
            seen = storage.seen_as(x, frame)
            lanes, base = seen.lanes(1, block), seen.tensor.array
            is_shallow = base.is_plain and shape[1] < block
            is_whole = lanes == min(block, base.block if base.block > 1 else block)
            if not is_shallow and (is_whole or (lanes >= LEAST_LANES and taps == 1)):
                tensor, array = self._viewed(seen, x)
            else:
                array = Array(shape, base.dtype, block if is_deep else 1)
                is_named = frame == View.of(x.array.shape)
                tensor = (
                    storage.in_layout(x, array) if is_named else storage.as_layout(seen, array, x)
                )
        return Formula.reading(array), [tensor]

    def _viewed(self, seen: Seen, about: Node) -> tuple[Tensor, Array]:
        """For a kernel whose vectors run along the channels."""
        base, shape = seen.tensor.array, seen.view.shape
        blocked = Array(shape, base.dtype, base.block)
        if base.block > 1 and not base.last and seen.is_laid_out_as(blocked):
            return self.storage.as_layout(seen, blocked, about), blocked
        tensor, array = self.storage.readable(seen)
        lanes = Seen(tensor, seen.view).lanes(1, self.backend.block(base.dtype))
        return tensor, replace(array, block=lanes if lanes >= LEAST_LANES else 1)

    def _framed(self, x: Operand, view: View) -> tuple[Argument, Array]:
        if (values := x.constant if isinstance(x, Node) else x) is not None:
            return packed_constant(values, view, self.backend.block(values.dtype.name))
        assert isinstance(x, Node)
        return self._viewed(self.storage.seen_as(x, view), x)

    def _source(self, x: Node, prologue: Sequence[Node], frame: View) -> tuple[Source, list]:
        def read(y: Operand) -> tuple[Argument, Array]:
            return self._framed(y, composed(View.broadcasting(_shape(y), x.array.shape), frame))

        formula, args = _formula(x, prologue, None, read)
        return Source(formula, frame.shape), args

    def _epilogue(self, fusion: Fusion, frame: View) -> tuple[Formula, list[Argument]]:
        assert fusion.anchor
        node = fusion.anchor[0]

        def read(x: Operand) -> tuple[Argument, Array]:
            view = fusion.operand_views.get(x) if isinstance(x, Node) else None
            return self._framed(
                x, composed(view or View.broadcasting(_shape(x), node.array.shape), frame)
            )

        formula, args = _formula(fusion.result, fusion.epilogue, node, read)
        return formula.cast("float16") if fusion.result in self.rounded else formula, args

    def _has_tokens(self, fusion: Fusion, spec: Dense) -> bool:
        """A matrix counts if it is a view of tokens, as some exporters flatten them."""
        x, shape = fusion.source, spec.source.shape
        while len(shape) == 2 and isinstance(x.op, View | tuple) and x.inputs:
            x = x.inputs[0]
            shape = x.array.shape if x.array.shape[-1:] == shape[-1:] else shape
        has_many = len(shape) > 2 and math.prod(shape[1:-1]) >= _LEAST_TOKENS
        is_wide = min(spec.depth, spec.columns) >= LEAST_LANES
        return self.has_views and spec.constant_weights and has_many and is_wide and spec.rows > 1

    def _tokens(self, fusion: Fusion) -> Reading:
        assert fusion.anchor
        (node, anchor), x = fusion.anchor, fusion.source
        there, frame = (frames.along(y.array.shape, len(y.array.shape) - 1) for y in (x, node))
        if fusion.prologue:
            source, before = self._source(x, fusion.prologue, there)
        else:
            prologue, before = self._channels(x, there, taps=1)
            source = Source(prologue, there.shape)
        epilogue, after = self._epilogue(fusion, frame)
        anchor = anchors.as_convolution(anchor, source, epilogue)
        return Reading(anchor.spec, before, after, anchor, frame)

    def _matrices(self, x: Node, prologue: Sequence[Node], frame: View) -> tuple[Source, list]:
        """The kernel may read along any axis, and so takes only views."""

        def read(y: Operand) -> tuple[Argument, Array]:
            view = composed(View.broadcasting(_shape(y), x.array.shape), frame)
            if isinstance(y, Node):
                return self.storage.readable(self.storage.seen_as(y, view))
            return y, cast(Array, Array(y.shape, y.dtype.name).seen_as(view))

        formula, args = _formula(x, prologue, None, read)
        return Source(formula, frame.shape), args

    def _product(self, fusion: Fusion, spec: MatMul | Attention) -> Reading:
        assert fusion.anchor
        anchor = fusion.anchor[1]
        sources, before = _sources(fusion, self._matrices)
        epilogue, after = self._epilogue(fusion, frame := anchor.frames[-1])
        if isinstance(spec, MatMul):
            spec = MatMul(sources[0], sources[1], epilogue, spec.heads)
            return Reading(spec, before, after, anchor, frame)
        assert anchor.scores
        root, members, product, read, flags = anchor.scores
        scores, bias = _formula(root, members, product, lambda x: self._framed(x, read[x]))
        queries, keys, values = sources
        spec = Attention(queries, keys, values, scores, epilogue, spec.heads, spec.zeroes)
        if flags:
            tensor, array = self._framed(flags, read[flags])
            spec, bias = replace(spec, flags=array), [*bias, tensor]
        return Reading(spec, before + bias, after, anchor, frame)

    def _shuffle(self, fusion: Fusion, spec: Shuffle) -> Reading:
        sources, before = _sources(fusion, self._source)
        epilogue, after = self._epilogue(fusion, View.of(spec.shape))
        return Reading(Shuffle(sources, spec.channels, epilogue), before, after)

    def _largest(self, x: Node, prologue: Sequence[Node]) -> Seen:
        """The input of a prologue whose layout suits the kernel best, in the shape of `x`."""
        inputs = [y for member in prologue for y in member.inputs if y not in prologue] or [x]
        views = (
            self.storage.seen_as(y, View.broadcasting(y.array.shape, x.array.shape))
            for y in inputs
            if y.constant is None or y is x
        )
        return max(views, key=lambda seen: (_distinct(seen), not seen.tensor.array.is_plain))

    def _lane_axis(self, seen: Seen, most: int) -> tuple[int, int]:
        """The axis along which vectors are widest, and how wide. With none, the last."""
        shape = seen.view.shape
        widths = [min(seen.lanes(a, most), power_of_two(2 * n - 1)) for a, n in enumerate(shape)]
        axis = max(reversed(range(len(shape))), key=widths.__getitem__)
        return axis, widths[axis]

    def _row_norm(self, fusion: Fusion, spec: RowNorm) -> Reading:
        x, shape, rank = fusion.source, spec.shape, len(spec.shape)
        seen, most = self._largest(x, fusion.prologue), self.backend.block(x.array.dtype)
        axis, lanes = self._lane_axis(seen, most)
        is_across = axis not in spec.axes and lanes > 1
        if is_across:
            inner = range(max(spec.axes) + 1, rank)
            is_plain = (
                seen.tensor.array.is_plain and axis in inner and seen.view.is_reshape_of(shape)
            )
            frame = frames.rows_across_lanes(shape, spec.axes, inner if is_plain else [axis])
        else:
            is_plain = not fusion.is_read_by_kernels and (axis == rank - 1 or lanes == 1)
            frame = frames.rows_along_lanes(shape, spec.axes, axis)
        lanes = Seen(seen.tensor, composed(seen.view, frame)).lanes(1, most)
        lanes = min(lanes if lanes >= LEAST_LANES else most, power_of_two(2 * frame.shape[1] - 1))
        source, before = self._source(x, fusion.prologue, frame)
        epilogue, after = self._epilogue(fusion, frame)
        axes = (3,) if is_across else (1,)
        layout = Array(frame.shape, epilogue.dtype, lanes)
        if is_plain:
            layout = written(Array(shape, epilogue.dtype), frame, lanes)
        spec = RowNorm(source, spec.name, axes, spec.epsilon, epilogue, layout)
        return Reading(spec, before, after, frame=None if is_plain else frame)

    def _lanes_beside(self, fusion: Fusion, axes: Sequence[int]) -> tuple[int, int] | None:
        """As `_lane_axis`, if the input is in blocks, and those are along none of `axes`."""
        seen = self._largest(fusion.source, fusion.prologue)
        axis, lanes = self._lane_axis(seen, self.backend.block(fusion.source.array.dtype))
        is_blocked = not seen.tensor.array.is_plain and lanes >= LEAST_LANES
        return (axis, lanes) if is_blocked and axis not in axes else None

    def _reduction(self, fusion: Fusion, spec: GlobalPool) -> Reading | None:
        if not (found := self._lanes_beside(fusion, spec.axes)):
            return None
        shape, (axis, _) = fusion.source.array.shape, found
        kept = [a for a in range(len(shape)) if a not in (*spec.axes, axis)]
        ones = [1 if a in spec.axes else n for a, n in enumerate(shape)]
        there, frame = (View.of(x).grouped(kept, [axis], spec.axes) for x in (shape, ones))
        source, before = self._source(fusion.source, fusion.prologue, there)
        epilogue, after = self._epilogue(fusion, frame)
        return Reading(GlobalPool(source, spec.kind, True, epilogue), before, after, frame=frame)

    def _resample(self, fusion: Fusion, spec: Resample) -> Reading:
        assert fusion.anchor
        axis, _ = self._lanes_beside(fusion, [spec.axis]) or (None, 1)
        there, frame = (frames.around(x, spec.axis, axis) for x in (spec.source.shape, spec.shape))
        source, before = self._source(fusion.source, fusion.prologue, there)
        epilogue, after = self._epilogue(fusion, frame)
        spec = replace(spec, source=source, axis=3, epilogue=epilogue)
        return Reading(spec, before, after, fusion.anchor[1], frame)

    def _elementwise(self, fusion: Fusion) -> Reading | None:
        """In the frame of the views that it reads. None if there are none that it should."""
        x, storage, shape = fusion.source, self.storage, fusion.source.array.shape
        views = (y for member in fusion.prologue for y in member.inputs if storage.is_view(y))
        if all(storage.find(y).tensor.array.is_plain for y in views) or len(shape) < 2:
            return None
        seen = self._largest(x, fusion.prologue)
        axis, lanes = self._lane_axis(seen, self.backend.block(x.array.dtype))
        if lanes < LEAST_LANES:
            return None
        frame = View.of(shape) if axis == 1 < len(shape) - 1 else frames.along(shape, axis)
        source, before = self._source(x, fusion.prologue, frame)
        if axis < len(shape) - 1 or fusion.is_read_by_kernels:
            return Reading(Copy(source, lanes), before, frame=frame)
        plain = written(Array(shape, x.array.dtype), frame, lanes)
        return Reading(Copy(source, lanes, placement=plain.placement), before)


def _distinct(seen: Seen) -> int:
    return math.prod(extent for extent, stride in seen.view.digits if stride)

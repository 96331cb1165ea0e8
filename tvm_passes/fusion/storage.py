"""Where each node's value lies, and the copies that put it where a reader needs it.

A value is either stored, in the layout in which it was computed, or a view of a tensor that is.
Reshapes, transposes and slices only make views. A view is copied if its reader cannot take it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ..kernels.specs import Array, Copy, Source, View
from ..kernels.specs.array import Placement
from ..kernels.specs.view import Digit, row_major_strides
from . import frames
from .graph import Node
from .steps import Backend, Launch, Relayout, Reshape, Step, Tensor

LEAST_LANES = 4
"""Narrower vectors gain little over a gather."""


@dataclass(frozen=True)
class Seen:
    """A view of a stored tensor."""

    tensor: Tensor
    view: View

    @staticmethod
    def whole(tensor: Tensor) -> Seen:
        return Seen(tensor, View.of(tensor.array.shape))

    @property
    def array(self) -> Array | None:
        return self.tensor.array.seen_as(self.view)

    def lanes(self, axis: int, most: int) -> int:
        array = self.array
        return array.placement.lanes(axis, most) if array and array.placement else 1

    def is_laid_out_as(self, wanted: Array) -> bool:
        array = self.array
        return bool(array and array.placement and array.placement.is_laid_out_as(wanted))


def composed(first: View, *others: View) -> View:
    """Of views that are known to compose: the planner has tried, or they only merge axes."""
    for other in others:
        both = first.then(other)
        assert both
        first = both
    return first


def written(plain: Array, frame: View, lanes: int) -> Array:
    """A plain array, as a kernel writes it that has that frame."""
    return Array(frame.shape, plain.dtype, lanes, placement=Placement(plain, frame))


def unnamed(array: Array, about: Node) -> Tensor:
    """A tensor that is no value of the IR's. It is made on the way to `about`."""
    return Tensor(Node(None, Array(array.shape, array.dtype), absorbed=[about]), array)


def packed_constant(values: np.ndarray, view: View, block: int) -> tuple[np.ndarray, Array]:
    """What `view` shows of `values`, with its channels in blocks, and the view that shows it again.
    What it repeats is stored once, unless that is along the channels."""
    channels = view.axes[1] * any(stride for _, stride in view.axes[1])
    kept = [channels if a == 1 else [d for d in ds if d.stride] for a, ds in enumerate(view.axes)]
    extents = [digit.extent for digits in kept for digit in digits]
    strides = [digit.stride * values.itemsize for digits in kept for digit in digits]
    flat = np.ascontiguousarray(values).ravel()[view.start :]
    shape = tuple(math.prod(digit.extent for digit in digits) for digits in kept)
    base = Array(shape, values.dtype.name, block if shape[1] > 1 else 1)
    new = iter(row_major_strides(extents))
    again = tuple(
        tuple(Digit(d.extent, next(new) if d in stored else 0) for d in digits)
        for digits, stored in zip(view.axes, kept, strict=True)
    )
    array = base.seen_as(View(again))
    assert array
    return base.pack(np.lib.stride_tricks.as_strided(flat, extents, strides).reshape(shape)), array


class Storage:
    def __init__(self, backend: Backend, free_reshapes: bool) -> None:
        self.backend, self._free_reshapes = backend, free_reshapes
        self.steps: list[Step] = []
        self.layouts: dict[Node, Array] = {}
        """The layout in which kernels read each tensor, if it may not be the IR's own."""
        self.copies: set[Tensor] = set()
        self._views: dict[Node, Seen] = {}
        self._results: set[Node] = set()
        """The views that a kernel has computed, in its own frame."""
        self._reshaped: dict[tuple[Seen, Array], Tensor] = {}

    def is_view(self, node: Node) -> bool:
        return node in self._views

    def add_view(self, node: Node) -> None:
        """For a node whose operator is one."""
        assert isinstance(node.op, View)
        self._views[node] = self.seen_as(node.inputs[0], node.op)

    def add_result(self, node: Node, tensor: Tensor, *views: View) -> None:
        """`node` is those views, one of the other, of a tensor that a kernel has written."""
        seen = Seen.whole(tensor)
        self.layouts[tensor.node] = tensor.array
        for view in views:
            if not (both := seen.view.then(view)):
                seen = Seen.whole(self._copied(seen, unnamed(_plain(seen), node)))
            seen = Seen(seen.tensor, both or view)
        self._views[node] = seen
        self._results.add(node)

    def find(self, node: Node) -> Seen:
        return self._views.get(node) or Seen.whole(self.stored(node))

    def seen_as(self, node: Node, view: View) -> Seen:
        seen = self.find(node)
        if both := seen.view.then(view):
            return Seen(seen.tensor, both)
        return Seen(self.in_layout(node, Array(node.array.shape, seen.tensor.array.dtype)), view)

    def readable(self, seen: Seen) -> tuple[Tensor, Array]:
        """As a kernel's operand. A view that mixes channels with pixels needs a plain base."""
        tensor = seen.tensor if seen.array else self._in_plain_layout(seen.tensor)
        array = tensor.array.seen_as(seen.view)
        assert array
        return tensor, array

    def as_layout(self, seen: Seen, array: Array, about: Node) -> Tensor:
        """A tensor that holds the view in that layout: if it can be, the view's own memory."""
        if seen == Seen.whole(seen.tensor) and seen.tensor.array == array:
            return seen.tensor
        if (key := (seen, array)) not in self._reshaped:
            self._reshaped[key] = self._copied(seen, unnamed(array, about))
        return self._reshaped[key]

    def layout(self, node: Node) -> Array:
        """That in which it is stored or, for a view, cheapest to store."""
        if not (seen := self._views.get(node)):
            return self.layouts.get(node) or node.copy_of or node.array
        base = seen.tensor.array
        is_image = len(node.array.shape) > 2 and base.block > 1 and not base.last
        is_blocked = is_image and seen.lanes(1, base.block) == base.block
        return Array(node.array.shape, base.dtype, base.block) if is_blocked else node.array

    def stored(self, node: Node) -> Tensor:
        array = self.layout(node)
        return self.in_layout(node, array) if node in self._views else Tensor(node, array)

    def in_layout(self, node: Node, array: Array) -> Tensor:
        wanted, seen = Tensor(node, array), self._views.get(node)
        if wanted in self.copies or (not seen and array == self.layout(node)):
            return wanted
        self.copies.add(wanted)
        if not seen:
            self.steps.append(Relayout(wanted, self.stored(node)))
        elif array == node.array and node not in self._results and self._suits_the_ir(seen):
            self.keep(node)
        else:
            self._copied(seen, wanted)
        return wanted

    def keep(self, node: Node) -> None:
        """Leave an operator to the IR."""
        for x in node.inputs:
            self.in_layout(x, x.array)
        self.steps.append(node)

    def _suits_the_ir(self, seen: Seen) -> bool:
        """Whether no kernel of ours would make a plain copy any faster. The IR can then fuse it
        with other operators of its own."""
        base, shape = seen.tensor, seen.view.shape
        if base.array.is_plain and base.node not in self.layouts:
            return True
        is_reshape = seen.view.is_reshape_of(base.array.shape)
        return not is_reshape and self._last_lanes(seen) < min(LEAST_LANES, *shape[-1:])

    def _last_lanes(self, seen: Seen) -> int:
        shape, dtype = seen.view.shape, seen.tensor.array.dtype
        return seen.lanes(len(shape) - 1, self.backend.block(dtype)) if shape else 1

    def _in_plain_layout(self, tensor: Tensor) -> Tensor:
        if tensor.array.is_plain:
            return tensor
        plain = Tensor(tensor.node, Array(tensor.array.shape, tensor.array.dtype))
        if plain not in self.copies:
            self.copies.add(plain)
            self.steps.append(Relayout(plain, tensor))
        return plain

    def _copied(self, seen: Seen, wanted: Tensor) -> Tensor:
        array, shape = wanted.array, wanted.array.shape
        is_reshape = seen.view.is_reshape_of(seen.tensor.array.shape)
        lanes = self._last_lanes(seen) if array.is_plain else seen.lanes(1, array.block)
        is_in_vectors = lanes >= (LEAST_LANES if array.is_plain else array.block)
        if not seen.is_laid_out_as(array) and (
            not is_in_vectors or (array.is_plain and is_reshape)
        ):
            seen, lanes = Seen(self._in_plain_layout(seen.tensor), seen.view), 1
        # Relax copies an output that is a reshape, and on one thread.
        is_output = wanted.node.escapes and array == wanted.node.array
        if seen.is_laid_out_as(array) and (self._free_reshapes or not is_output):
            self.steps.append(Reshape(wanted, seen.tensor))
            return wanted
        if array.is_plain and lanes > 1:
            frame = frames.along(shape, len(shape) - 1)
            seen, array = (
                Seen(seen.tensor, composed(seen.view, frame)),
                written(array, frame, lanes),
            )
        tensor, source = self.readable(seen)
        spec = Copy(
            Source.of(replace(source, block=lanes)), array.block, array.last, array.placement
        )
        self.steps.append(Launch(wanted, spec, self.backend.kernel(spec), [tensor], [wanted.node]))
        return wanted


def _plain(seen: Seen) -> Array:
    return Array(seen.view.shape, seen.tensor.array.dtype)

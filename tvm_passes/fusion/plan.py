"""The steps that compute a graph: kernels, and the layout of each tensor between them.

A tensor stays in the layout in which it was computed: blocked on a CPU, channels-last on a GPU. It
is copied to the IR's own layout only when something needs it there.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import numpy as np

from ..kernels.kernel import Kernel
from ..kernels.packing import Packing
from ..kernels.specs import (
    Array,
    Conv,
    Copy,
    Formula,
    FusedLayers,
    InstanceNorm,
    Source,
    Spec,
)
from .float16 import allow_float16, read_as_float16
from .formulas import converts_integers, steps_of
from .graph import Movement, Node
from .groups import Fusion, Groups


class Backend(Protocol):
    @property
    def allows_float16(self) -> bool: ...
    @property
    def multiplies_float16(self) -> bool: ...
    def kernel(self, spec: Spec, weights: str = "") -> Kernel: ...
    def fused_kernel(self, spec: FusedLayers, weights: str = "") -> Kernel | None: ...
    def block(self, dtype: str) -> int: ...


@dataclass(frozen=True)
class Tensor:
    """A node's value in one layout."""

    node: Node
    array: Array
    packing: Packing | None = None
    """For weights that arrive at run time, and so must be packed on each call."""


Argument = Tensor | np.ndarray


@dataclass(frozen=True)
class Launch:
    """A call of one of our kernels, in place of the operators of `members`."""

    result: Tensor
    spec: Spec | FusedLayers
    kernel: Kernel
    args: Sequence[Argument]
    members: Sequence[Node]
    weights: str = ""
    """The key that the back end was given."""


@dataclass(frozen=True)
class Relayout:
    result: Tensor
    source: Tensor


@dataclass(frozen=True)
class Move:
    """A node's `Movement`, on inputs that all have the layout of the result."""

    result: Tensor
    inputs: Sequence[Tensor]


Step = Launch | Relayout | Move | Node
"""A bare node is left to the IR, as it is."""


def plan(nodes: Sequence[Node], backend: Backend, epilogues_only: bool = False) -> list[Step]:
    """`nodes` are in the order of evaluation. `epilogues_only` leaves all else around an anchor to
    the IR: the operators before it, and elementwise ones that it cannot take."""
    groups = Groups(nodes, epilogues_only)
    if backend.allows_float16:
        allow_float16(groups.fusions, backend.multiplies_float16)
    planner = _Planner(nodes, backend, read_as_float16(nodes, groups.fusions))
    fusions, firsts = {f.result: f for f in groups.fusions}, groups.fusable_layers()
    members = {node for fusion in groups.fusions for node in fusion.members()}
    waiting = set(firsts.values())
    for node in nodes:
        if (fusion := fusions.get(node)) in firsts:
            planner.launch_both(firsts[fusion], fusion)
        elif fusion and fusion not in waiting:
            planner.launch(fusion)
        elif node not in members:
            planner.move_or_keep(node)
        if node.escapes:
            planner.in_layout(node, node.array)
    return planner.steps


def _key_of_weights(fusion: Fusion) -> str:
    """The same for a layer whatever the input's shape. A clash costs only a little speed."""
    if not fusion.anchor or not isinstance(weights := fusion.anchor[1].weights, np.ndarray):
        return ""
    return f"{zlib.crc32(repr(weights.shape).encode() + weights.flat[:64].tobytes()):08x}"


class _Planner:
    def __init__(self, nodes: Sequence[Node], backend: Backend, rounded: set[Node]) -> None:
        self.backend, self.order = backend, {node: i for i, node in enumerate(nodes)}
        self.rounded = rounded
        """Tensors of float32 that are stored as float16."""
        self.steps: list[Step] = []
        self.layouts: dict[Node, Array] = {}
        """The layout in which kernels read each tensor, if it may not be the IR's own."""
        self.copies: set[Tensor] = set()

    def stored(self, node: Node) -> Tensor:
        return Tensor(node, self.layouts.get(node) or node.copy_of or node.array)

    def in_layout(self, node: Node, array: Array) -> Tensor:
        wanted, stored = Tensor(node, array), self.stored(node)
        if wanted != stored and wanted not in self.copies:
            self.copies.add(wanted)
            self.steps.append(Relayout(wanted, stored))
        return wanted

    def add(self, step: Launch | Move) -> None:
        self.steps.append(step)
        self.layouts[step.result.node] = step.result.array

    def keep(self, node: Node) -> None:
        for x in node.inputs:
            self.in_layout(x, x.array)
        self.steps.append(node)

    def move_or_keep(self, node: Node) -> None:
        """A movement keeps the layout of its largest input that is not plain."""
        op = node.op if isinstance(node.op, Movement) else Movement(())
        arrays = [array for x in op.inputs if not (array := self.stored(x).array).is_plain]
        like = max(arrays, key=lambda array: array.size, default=None)
        if not like or any(channel % like.block for channel in op.cuts):
            return self.keep(node)
        inputs = [self.in_layout(x, like.like(x.array.shape, x.array.dtype)) for x in op.inputs]
        self.add(Move(Tensor(node, like.like(node.array.shape, node.array.dtype)), inputs))

    def launch(self, fusion: Fusion) -> None:
        self.block_input(fusion)
        spec, before, after = self.read(fusion)
        is_plain = isinstance(spec, Copy) and spec.output.is_plain and not fusion.remaps
        if is_plain and not any(map(converts_integers, fusion.members())):
            # TVM can fuse elementwise operators on plain tensors with others of its own.
            for node in sorted(fusion.members(), key=self.order.__getitem__):
                self.keep(node)
            return
        kernel = self.backend.kernel(spec, key := _key_of_weights(fusion))
        args = [*before, *self.parameters(fusion, *kernel.weights), *after]
        self.add(
            Launch(Tensor(fusion.result, kernel.output), spec, kernel, args, fusion.members(), key)
        )

    def launch_both(self, first: Fusion, second: Fusion) -> None:
        """As one kernel, if the back end has one that is faster than two."""
        self.block_input(first)
        (one, before, between), (other, _, after) = self.read(first), self.read(second)
        assert isinstance(one, Conv)
        assert isinstance(other, Conv | InstanceNorm)
        spec, key = FusedLayers(one, other), _key_of_weights(first)
        if not (kernel := self.backend.fused_kernel(spec, key)):
            self.launch(first)
            return self.launch(second)
        args = [*before, *self.parameters(first, *kernel.weights[:1]), *between]
        args += [*self.parameters(second, *kernel.weights[1:]), *after]
        members = [*first.members(), *second.members()]
        self.add(Launch(Tensor(second.result, kernel.output), spec, kernel, args, members, key))

    def read(self, fusion: Fusion) -> tuple[Spec, list[Argument], list[Argument]]:
        """The spec, and the operands of its prologue and of its epilogue."""
        prologue, before = self.formula(fusion.source, fusion.prologue)
        if fusion.source in self.rounded:
            prologue = Formula.reading(replace(prologue.operands[0], dtype="float16"))
        source = Source(prologue, fusion.source.array.shape, tuple(fusion.remaps.values())[::-1])
        if fusion.anchor is None:
            return Copy(source, source.block, source.array.last), before, []
        node, spec = fusion.anchor[0], cast(Any, fusion.spec)
        epilogue, after = self.formula(fusion.result, fusion.epilogue, node)
        epilogue = epilogue.cast("float16") if fusion.result in self.rounded else epilogue
        source = replace(source, remaps=(*source.remaps, *spec.source.remaps))
        return replace(spec, source=source, epilogue=epilogue), before, after

    def block_input(self, fusion: Fusion) -> None:
        """A convolution reads many plain channels so slowly that a blocked copy pays."""
        x, array = fusion.source, self.stored(fusion.source).array
        if isinstance(fusion.spec, Conv) and not fusion.prologue and array.is_plain:
            block = self.backend.block(array.dtype)
            if 1 < block <= min(array.shape[1], math.prod(array.shape[2:])):
                self.layouts[x] = self.in_layout(x, replace(array, block=block)).array
                self.copies.add(Tensor(x, array))

    def parameters(self, fusion: Fusion, packing: Packing | None = None) -> list[Argument]:
        """The anchor's weights, packed, and its vectors."""

        def argument(x: Node | np.ndarray, packing: Packing | None = None) -> Argument:
            if isinstance(x, Node):
                return replace(self.in_layout(x, x.array), packing=packing)
            return packing.apply(x) if packing else x

        if fusion.anchor is None:
            return []
        anchor = fusion.anchor[1]
        if packing and packing.finish:
            assert isinstance(anchor.weights, np.ndarray)
            assert anchor.bias is not None
            return [*packing.finish(packing.apply(anchor.weights), anchor.bias)]
        weights = [] if anchor.weights is None else [argument(anchor.weights, packing)]
        return [*weights, *map(argument, anchor.vectors)]

    def operand(self, x: Node | np.ndarray, root: Node) -> tuple[Argument, Array]:
        """How the formula that ends in `root` reads `x`."""
        values = x.constant if isinstance(x, Node) else x
        array = x.array if isinstance(x, Node) else Array(x.shape, x.dtype.name)
        shape, dtype, rank = array.shape, array.dtype, len(root.array.shape)
        sizes = (1,) * (rank - len(shape)) + shape
        is_by_channel = rank > 2 and math.prod(shape) == sizes[1] > 1
        if values is not None and is_by_channel and x is not root:
            # In whole vectors, a bias is one load even where the channels do not fill one.
            array = Array(sizes, dtype, self.backend.block(dtype))
            return array.pack(values.reshape(sizes)), array
        if not isinstance(x, Node):
            return x, array
        tensor = self.in_layout(x, array) if len(shape) < rank else self.stored(x)
        return tensor, tensor.array

    def formula(
        self, root: Node, members: Sequence[Node], result: Node | None = None
    ) -> tuple[Formula, list[Argument]]:
        """`root` as a formula of the operators in `members`, and its operands. `result` is what
        the kernel itself computes."""
        steps, read = steps_of(root, members, result)
        operands = [self.operand(x, root) for x in read]
        return Formula(tuple(array for _, array in operands), steps), [x for x, _ in operands]

"""The steps that compute a graph: kernels, and the layout of each tensor between them.

A tensor stays in the layout in which it was computed: blocked on a CPU, channels-last on a GPU. It
is copied to the IR's own layout only when something needs it there.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..kernels.kernel import Kernel
from ..kernels.packing import Packing
from ..kernels.specs import Conv, Dense, FusedLayers, InstanceNorm, Spec, View
from .float16 import allow_float16, stored_as_float16
from .graph import Anchor, Movement, Node
from .groups import Fusion, Groups
from .operands import Reader, Reading
from .rewrites import rewritten
from .steps import Argument, Backend, Launch, Move, Step, Tensor
from .storage import Storage, unnamed


def plan(
    nodes: Sequence[Node],
    backend: Backend,
    epilogues_only: bool = False,
    has_views: bool = False,
    free_reshapes: bool = False,
) -> list[Step]:
    """`nodes` are in the order of evaluation. `epilogues_only` leaves all else around an anchor to
    the IR: the operators before it, and elementwise ones that it cannot take. `has_views` says that
    the back end reads views, and has the kernels for tokens, which depend on them.
    `free_reshapes` says that the IR copies no reshape, not even one that is an output."""
    nodes = rewritten(nodes, backend.block) if has_views else nodes
    groups = Groups(nodes, epilogues_only)
    if backend.allows_float16:
        allow_float16(groups.fusions, backend.float16_sums)
    storage = Storage(backend, free_reshapes)
    rounded = stored_as_float16(nodes, groups.fusions, backend.float16_sums)
    reader = Reader(storage, rounded, has_views)
    planner = _Planner(nodes, storage, reader)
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
            storage.in_layout(node, node.array)
    return storage.steps


def _key_of_weights(fusion: Fusion) -> str:
    """The same for a layer whatever the input's shape. A clash costs only a little speed."""
    if not fusion.anchor or not isinstance(weights := fusion.anchor[1].weights, np.ndarray):
        return ""
    return f"{zlib.crc32(repr(weights.shape).encode() + weights.flat[:64].tobytes()):08x}"


class _Planner:
    def __init__(self, nodes: Sequence[Node], storage: Storage, reader: Reader) -> None:
        self.storage, self.backend, self.reader = storage, storage.backend, reader
        self.order = {node: i for i, node in enumerate(nodes)}

    def add(self, step: Launch | Move) -> None:
        self.storage.steps.append(step)
        self.storage.layouts[step.result.node] = step.result.array

    def move_or_keep(self, node: Node) -> None:
        """A movement keeps the layout of its largest input that is not plain."""
        storage = self.storage
        if isinstance(node.op, View):
            return storage.add_view(node)
        op = node.op if isinstance(node.op, Movement) else Movement(())
        arrays = [array for x in op.inputs if not (array := storage.layout(x)).is_plain]
        like = max(arrays, key=lambda array: array.size, default=None)
        if not like or any(channel % like.block for channel in op.cuts):
            return storage.keep(node)
        inputs = [storage.in_layout(x, like.like(x.array.shape, x.array.dtype)) for x in op.inputs]
        self.add(Move(Tensor(node, like.like(node.array.shape, node.array.dtype)), inputs))

    def launch(self, fusion: Fusion) -> None:
        if not (reading := self.reader.read(fusion)):
            for node in sorted(fusion.members(), key=self.order.__getitem__):
                self.storage.keep(node)
            return
        spec = reading.spec
        kernel = self.backend.kernel(spec, key := _key_of_weights(fusion))
        if isinstance(fusion.spec, Dense):
            kernel = replace(kernel, name="dense")
        args = [*reading.before, *self.parameters(reading.anchor, *kernel.weights), *reading.after]
        self.finish([fusion], reading, spec, kernel, args, key)

    def launch_both(self, first: Fusion, second: Fusion) -> None:
        """As one kernel, if the back end has one that is faster than two."""
        one, other = self.reader.read(first), self.reader.read_after(second)
        assert one
        assert isinstance(one.spec, Conv)
        assert isinstance(other.spec, Conv | InstanceNorm)
        spec, key = FusedLayers(one.spec, other.spec), _key_of_weights(first)
        if not (kernel := self.backend.fused_kernel(spec, key)):
            self.launch(first)
            return self.launch(second)
        args = [*one.before, *self.parameters(one.anchor, *kernel.weights[:1]), *one.after]
        args += [*self.parameters(other.anchor, *kernel.weights[1:]), *other.after]
        self.finish([first, second], other, spec, kernel, args, key)

    def finish(
        self,
        fusions: Sequence[Fusion],
        reading: Reading,
        spec: Spec | FusedLayers,
        kernel: Kernel,
        args: Sequence[Argument],
        key: str,
    ) -> None:
        """Add the launch. If the kernel has a frame of its own, the result is a view of its."""
        last, members = fusions[-1], [x for fusion in fusions for x in fusion.members()]
        shape = (last.anchor[0] if last.anchor else last.result).array.shape
        back = reading.frame and reading.frame.inverse(shape)
        views = [*filter(None, [back]), *last.views]
        output = kernel.output.placement.base if kernel.output.placement else kernel.output
        if views in ([], [View.of(output.shape)]):
            result = Tensor(last.result, output)
            return self.add(Launch(result, spec, kernel, args, members, key))
        result = unnamed(output, last.result)
        self.add(Launch(result, spec, kernel, args, members, key))
        self.storage.add_result(last.result, result, *views)

    def parameters(self, anchor: Anchor | None, packing: Packing | None = None) -> list[Argument]:
        """The anchor's weights, packed, and its vectors."""

        def argument(x: Node | np.ndarray, packing: Packing | None = None) -> Argument:
            if isinstance(x, Node):
                return replace(self.storage.in_layout(x, x.array), packing=packing)
            return packing.apply(x) if packing else x

        if anchor is None:
            return []
        if packing and packing.finish:
            assert isinstance(anchor.weights, np.ndarray)
            assert anchor.bias is not None
            return [*packing.finish(packing.apply(anchor.weights), anchor.bias)]
        weights = [] if anchor.weights is None else [argument(anchor.weights, packing)]
        return [*weights, *map(argument, anchor.vectors)]

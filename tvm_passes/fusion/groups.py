"""Which operators form one kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..kernels.specs import (
    BYTES,
    FLOATS,
    Attention,
    Conv,
    Dense,
    InstanceNorm,
    MatMul,
    Pool,
    Remap,
    Resample,
    RowNorm,
    Spec,
    View,
)
from .graph import Anchor, Node, read_by_kernels, users_of

_MAX_GROUP = 32
"""Elementwise operators in one formula. A longer run is cut, which bounds the size of a kernel."""


@dataclass(eq=False)
class Fusion:
    """`result = epilogue(anchor(remaps(prologue)))`, where any part may be missing."""

    result: Node
    source: Node
    """What the remaps are applied to: the last operator of the prologue, or an input."""
    prologue: list[Node] = field(default_factory=list)
    remaps: dict[Node, Remap] = field(default_factory=dict)
    """The last one first."""
    anchor: tuple[Node, Anchor] | None = None
    epilogue: list[Node] = field(default_factory=list)
    other_sources: list[tuple[Node, list[Node]]] = field(default_factory=list)
    """Of a product or a shuffle: each input after the first, and its prologue."""
    views: list[View] = field(default_factory=list)
    """The reshapes and transposes within the epilogue. The kernel writes as if there were none."""
    operand_views: dict[Node, View] = field(default_factory=dict)
    """What the epilogue reads after those, each in the shape and the order of the anchor."""
    is_read_by_kernels: bool = False
    """Whether an anchor reads the result, or a view of it."""

    @property
    def spec(self) -> Spec | None:
        """The anchor's, by itself."""
        return self.anchor[1].spec if self.anchor else None

    def members(self) -> list[Node]:
        """The anchor first."""
        anchor = [self.anchor[0]] if self.anchor else []
        others = (node for _, prologue in self.other_sources for node in prologue)
        return [*anchor, *self.prologue, *others, *self.remaps, *self.epilogue]


class Groups:
    """An elementwise operator goes to the kernel before it if it can, or else to the one after."""

    def __init__(self, nodes: Sequence[Node], epilogues_only: bool) -> None:
        self._nodes, self._planned = nodes, set(nodes)
        self._users = users_of(nodes)
        self._root: dict[Node, Node] = {}
        """For an elementwise operator, the last of its run: the only one that is read outside."""
        self._runs: dict[Node, list[Node]] = {}
        """By their roots, the runs that no kernel has taken yet."""
        self.fusions: list[Fusion] = []
        self._find_runs()
        self._find_anchors()
        if not epilogues_only:
            for fusion in filter(_writes_views, self.fusions):
                self._reach_past_views(fusion)
            self._find_the_rest()
        read = read_by_kernels(nodes, lambda node: isinstance(node.op, View | tuple))
        for fusion in self.fusions:
            fusion.is_read_by_kernels = fusion.result in read

    def _is_private(self, node: Node) -> bool:
        """Whether a kernel may compute `node` as it reads it: nothing else needs it."""
        return node in self._planned and not node.escapes and len(self._users[node]) == 1

    def _joins(self, node: Node) -> Node | None:
        """The run with every user of `node`, unless it would broadcast it, and so repeat it."""
        roots = {self._root.get(user) for user in self._users[node]}
        root = roots.pop() if len(roots) == 1 and not node.escapes else None
        return root if root and root.array.shape == node.array.shape else None

    def _find_runs(self) -> None:
        for node in reversed(self._nodes):
            if isinstance(node.op, tuple):
                root = self._joins(node)
                if root and _is_quantized(node) and not _is_quantized(root):
                    root = None  # What is stored is then the narrower tensor.
                self._root[node] = root if root and len(self._runs[root]) < _MAX_GROUP else node
                self._runs.setdefault(self._root[node], []).append(node)

    def _find_anchors(self) -> None:
        owners: dict[Node, Fusion] = {}
        for node in reversed(self._nodes):
            if isinstance(node.op, Anchor):
                self.fusions.append(fusion := Fusion(node, node.inputs[0], anchor=(node, node.op)))
                if (root := self._joins(node)) and root in self._runs:
                    fusion.result, fusion.epilogue = root, self._runs.pop(root)
                    owners[root] = fusion
                elif root in owners:
                    self._take_requantization(fusion, owners[root])

    def _take_requantization(self, fusion: Fusion, owner: Fusion) -> None:
        """Two anchors lead to one run, as where two branches are added, and `owner` has it. The
        other takes back the operators up to its first 8-bit value, so as to store that."""
        node, chain = fusion.result, []
        while not _is_quantized(node):
            (user, *others) = self._users[node]
            is_alone = all(x is node or x.constant is not None for x in user.inputs)
            if others or user is owner.result or not is_alone:
                return
            chain.append(node := user)
        fusion.result, fusion.epilogue = node, chain
        owner.epilogue = [x for x in owner.epilogue if x not in chain]

    def _reach_past_views(self, fusion: Fusion) -> None:
        """Take in the runs that follow reshapes and transposes, as a shortcut's add does where a
        block goes back from windows to an image."""
        assert fusion.anchor
        node, passed = fusion.result, list[Node]()
        back: View | None = View.of(node.array.shape)
        while (
            back and self._is_private(node) and isinstance((user := self._users[node][0]).op, View)
        ):
            undone = user.op.inverse(node.array.shape)
            node, back = user, undone and undone.then(back)
            passed.append(node)
            if not back or (root := self._joins(node)) not in self._runs:
                continue
            run, earlier = self._runs[root], {x for y in fusion.epilogue for x in y.inputs}
            read = [x for y in run for x in y.inputs if x is not node and x not in run]
            views = {x: View.broadcasting(x.array.shape, node.array.shape).then(back) for x in read}
            are_floats = all(x.array.dtype in FLOATS for x in (*fusion.members(), *run, *read))
            is_short = len(fusion.epilogue) + len(run) <= _MAX_GROUP
            if not (are_floats and is_short and all(views.values())) or earlier.intersection(read):
                return
            fusion.views += [x.op for x in passed if isinstance(x.op, View)]
            fusion.operand_views |= {x: view for x, view in views.items() if view}
            fusion.result, fusion.epilogue = (
                root,
                [*self._runs.pop(root), *passed, *fusion.epilogue],
            )
            node, passed = root, []

    def _find_the_rest(self) -> None:
        """Prologues and remaps, and then those that no anchor reads, as kernels of their own."""
        taken = {node for fusion in self.fusions for node in self._reach_back(fusion).remaps}
        for node in reversed(self._nodes):
            if isinstance(node.op, Remap) and node not in taken:
                self.fusions.append(fusion := Fusion(node, node.inputs[0], remaps={node: node.op}))
                taken.update(self._reach_back(fusion).remaps)
        self.fusions += [Fusion(root, root, run) for root, run in self._runs.items()]

    def _reach_back(self, fusion: Fusion) -> Fusion:
        reads_remaps = isinstance(fusion.spec, Conv | Pool | None)
        while reads_remaps and isinstance((x := fusion.source).op, Remap) and self._is_private(x):
            fusion.remaps[x], fusion.source = x.op, x.inputs[0]
        fusion.prologue = self._prologue(fusion.source)
        if fusion.anchor and (count := len(fusion.anchor[1].frames) - 1) > 1:
            fusion.other_sources = [
                (x, self._prologue(x)) for x in fusion.anchor[0].inputs[1:count]
            ]
        return fusion

    def _prologue(self, source: Node) -> list[Node]:
        return self._runs.pop(source) if source in self._runs and self._is_private(source) else []

    def fusable_layers(self) -> dict[Fusion, Fusion]:
        """From a depthwise convolution or an instance norm to the convolution before it, wherever
        the two could share a kernel."""
        layers = [f for f in self.fusions if f.anchor and not f.anchor[1].is_transposed]
        firsts = (f for f in layers if isinstance(f.spec, Conv) and f.spec.groups == 1)
        convs = {f.result: f for f in firsts if not f.views}
        seconds = (f for f in layers if _follows(f.spec) and not f.remaps and f.source in convs)
        return {f: convs[f.source] for f in seconds if self._is_private(f.source)}


def _writes_views(fusion: Fusion) -> bool:
    """Whether its epilogue can read operands through views."""
    spec = fusion.spec
    has_tokens = isinstance(spec, Dense) and len(spec.shape) > 2
    return has_tokens or isinstance(spec, Attention | Conv | MatMul | Resample | RowNorm)


def _is_quantized(node: Node) -> bool:
    return node.array.dtype in BYTES


def _follows(spec: Spec | None) -> bool:
    if isinstance(spec, Conv):
        return 1 < spec.source.shape[1] == spec.channels == spec.groups
    return isinstance(spec, InstanceNorm) and spec.group_size == 1

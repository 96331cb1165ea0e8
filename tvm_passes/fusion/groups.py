"""Which operators form one kernel."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..kernels.specs import BYTES, Conv, InstanceNorm, Pool, Remap, Spec
from .graph import Anchor, Node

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

    @property
    def spec(self) -> Spec | None:
        """The anchor's, by itself."""
        return self.anchor[1].spec if self.anchor else None

    def members(self) -> list[Node]:
        """The anchor first."""
        anchor = [self.anchor[0]] if self.anchor else []
        return [*anchor, *self.prologue, *self.remaps, *self.epilogue]


class Groups:
    """An elementwise operator goes to the kernel before it if it can, or else to the one after."""

    def __init__(self, nodes: Sequence[Node], epilogues_only: bool) -> None:
        self._nodes, self._planned = nodes, set(nodes)
        self._users: dict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            for x in node.inputs:
                self._users[x].append(node)
        self._root: dict[Node, Node] = {}
        """For an elementwise operator, the last of its run: the only one that is read outside."""
        self._runs: dict[Node, list[Node]] = {}
        """By their roots, the runs that no kernel has taken yet."""
        self.fusions: list[Fusion] = []
        self._find_runs()
        self._find_anchors()
        if not epilogues_only:
            self._find_the_rest()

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
        if fusion.source in self._runs and self._is_private(fusion.source):
            fusion.prologue = self._runs.pop(fusion.source)
        return fusion

    def fusable_layers(self) -> dict[Fusion, Fusion]:
        """From a depthwise convolution or an instance norm to the convolution before it, wherever
        the two could share a kernel."""
        layers = [f for f in self.fusions if f.anchor and not f.anchor[1].is_transposed]
        convs = {f.result: f for f in layers if isinstance(f.spec, Conv) and f.spec.groups == 1}
        seconds = (f for f in layers if _follows(f.spec) and not f.remaps and f.source in convs)
        return {f: convs[f.source] for f in seconds if self._is_private(f.source)}


def _is_quantized(node: Node) -> bool:
    return node.array.dtype in BYTES


def _follows(spec: Spec | None) -> bool:
    if isinstance(spec, Conv):
        return 1 < spec.source.shape[1] == spec.channels == spec.groups
    return isinstance(spec, InstanceNorm) and spec.group_size == 1

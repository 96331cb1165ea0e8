"""Which bindings of a dataflow block become one kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tvm import relax

from ..kernels.specs.source import Remap
from ..relax.claim.elementwise import term
from ..relax.claim.operators import Operator, read_operator, read_remap
from ..relax.graph import Graph
from ..relax.values import CONVS, TRANSPOSED_CONVS, shape

_MAX_GROUP = 32
"""Elementwise operators in one formula. A longer run is cut, which bounds the size of a kernel."""


@dataclass(eq=False)
class Fusion:
    """`result = epilogue(anchor(remaps(prologue)))`, where any part may be missing."""

    result: relax.Var
    source: relax.Expr
    """What the remaps are applied to: the last operator of the prologue, or an input."""
    prologue: list[relax.Var] = field(default_factory=list)
    remaps: dict[relax.Var, Remap] = field(default_factory=dict)
    """The last one first."""
    anchor: tuple[relax.Var, Operator] | None = None
    epilogue: list[relax.Var] = field(default_factory=list)

    def is_conv(self, graph: Graph) -> bool:
        return bool(self.anchor and graph.call(self.anchor[0], *CONVS, *TRANSPOSED_CONVS))

    def members(self) -> Iterator[relax.Var]:
        """The anchor first."""
        if self.anchor:
            yield self.anchor[0]
        yield from (*self.prologue, *self.remaps, *self.epilogue)


def fusions(graph: Graph, block: list[relax.Var]) -> list[Fusion]:
    """Elementwise operators go to the kernel before them if they can, or else to the one after."""
    root_of = _elementwise_roots(graph, block)
    groups: dict[relax.Var, list[relax.Var]] = {}
    for var, root in root_of.items():
        groups.setdefault(root, []).append(var)

    found = []
    for var in reversed(block):
        if operator := read_operator(graph, var):
            fusion = Fusion(var, graph.values[var].args[0], anchor=(var, operator))
            if (root := _joins(graph, var, root_of)) in groups:
                fusion.result, fusion.epilogue = root, groups.pop(root)
            found.append(fusion)

    inside = set(block)
    taken: set[relax.Var] = set()

    def is_private(var: relax.Expr) -> bool:
        if var not in inside or not isinstance(var, relax.DataflowVar):
            return False
        user = graph.only_user(var)
        return user is not None and sum(var.same_as(a) for a in graph.values[user].args) == 1

    def reach_back(fusion: Fusion) -> None:
        while fusion.anchor is None or fusion.anchor[1].reads_remaps:
            if not is_private(fusion.source) or not (remap := read_remap(graph, fusion.source)):
                break
            fusion.remaps[fusion.source] = remap
            fusion.source = graph.values[fusion.source].args[0]
        taken.update(fusion.remaps)
        if fusion.source in groups and is_private(fusion.source):
            fusion.prologue = groups.pop(fusion.source)

    for fusion in found:
        reach_back(fusion)
    for var in reversed(block):
        if var not in taken and (remap := read_remap(graph, var)):
            found.append(Fusion(var, graph.values[var].args[0], remaps={var: remap}))
            reach_back(found[-1])
    return found + [Fusion(root, root, members) for root, members in groups.items()]


def pairs(graph: Graph, found: Sequence[Fusion]) -> dict[Fusion, Fusion]:
    """For each depthwise convolution or instance norm that could share a kernel with the
    convolution before it, that one."""
    calls = {f: graph.calls[f.anchor[0]] for f in found if f.anchor}
    convs = {
        f.result: f for f, call in calls.items() if call.name in CONVS and call.attrs.groups == 1
    }
    firsts = {}
    for fusion, call in calls.items():
        x = call.args[0]
        if x not in convs or not isinstance(x, relax.DataflowVar) or graph.only_user(x) is None:
            continue
        is_depthwise = call.name in CONVS and 1 < shape(x)[1] == shape(call)[1] == call.attrs.groups
        if is_depthwise or call.name == "instance_norm":
            firsts[fusion] = convs[x]
    return firsts


def _elementwise_roots(graph: Graph, block: list[relax.Var]) -> dict[relax.Var, relax.Var]:
    """For each elementwise operator, the last of its group: the only one that is read outside."""
    root_of: dict[relax.Var, relax.Var] = {}
    sizes: dict[relax.Var, int] = {}
    for var in reversed(block):
        if term(graph, var):
            root = _joins(graph, var, root_of)
            root_of[var] = root = var if root is None or sizes[root] == _MAX_GROUP else root
            sizes[root] = sizes.get(root, 0) + 1
    return root_of


def _joins(graph: Graph, var: relax.Var, root_of: dict[relax.Var, relax.Var]) -> relax.Var | None:
    """The group that holds every user of `var`. One that broadcasts it would compute it again."""
    roots = {root_of.get(user) for user in graph.users[var]}
    root = roots.pop() if len(roots) == 1 and isinstance(var, relax.DataflowVar) else None
    return root if root is not None and shape(root) == shape(var) else None

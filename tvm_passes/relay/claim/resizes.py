"""A linear resize, as one weighted gather for each axis that changes its size."""

from __future__ import annotations

import numpy as np
from tvm import relay

from ...fusion import anchors
from ...fusion.graph import Node
from ..graph import dtype
from .layouts import layout_of
from .nodes import Nodes


def _coordinates(mode: str, have: int, want: int) -> np.ndarray | None:
    """Where each element of the result lies in the input."""
    i = np.arange(want)
    if mode == "half_pixel" or (mode == "pytorch_half_pixel" and want > 1):
        return (i + 0.5) * have / want - 0.5
    if mode == "align_corners" and want > 1:
        return i * (have - 1) / (want - 1)
    return i * have / want if mode == "asymmetric" else None


def linear(nodes: Nodes, call: relay.Call) -> Node | None:
    """For a resize or an upsampling of a tensor that we compute. Relay's own works in float32
    whatever the type, so no other is taken."""
    x, a = nodes.image(call.args[0]), call.attrs
    if not x or a.method not in ("bilinear", "linear") or a.layout != layout_of(x.array):
        return None
    if {x.array.dtype, dtype(call)} != {"float32"}:
        return None
    default = "align_corners" if getattr(a, "align_corners", False) else "asymmetric"
    mode = str(getattr(a, "coordinate_transformation_mode", default))
    have, want = x.array.shape, nodes.like(call, x.array.last).shape
    places = {axis: _coordinates(mode, have[axis], want[axis]) for axis in range(2, len(have))}
    if have == want or any(at is None for at in places.values()):
        return None
    node = x
    for axis, at in reversed(places.items()):
        if at is None or have[axis] == want[axis]:
            continue
        before = np.floor(at)
        indices = np.clip([before, before + 1], 0, have[axis] - 1)
        weights = np.stack([1 - (at - before), at - before]).astype(np.float32)
        source = node if node is x else nodes.helper(node)
        array = x.array.like((*have[:axis], *want[axis:]), "float32")
        anchor = anchors.resample(source.array, axis, indices, weights)
        node = Node(call if array.shape == want else None, array, [source], anchor)
    return node

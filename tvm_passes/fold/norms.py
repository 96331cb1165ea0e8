"""Layer, RMS and group norms: their gamma and beta as a scale and shift that can go forward.

A norm is first a layer, which absorbs the scales and shifts after it. What it then holds is moved
on, and the norm stays behind with a gamma of ones and a beta of zeros.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .affine import Affine
from .graph import FLOATS, Node, Norm, Step, Value
from .scale_shifts import Layer, ScaleShift
from .weights import norm_weights


def norm(
    value: Value,
    kind: str,
    inputs: tuple[Node, ...],
    parts: Sequence[np.ndarray | None],
    axes: Sequence[int],
) -> Norm | None:
    """The node for a norm, or None if its parameters do not fit its result.

    `parts` are its gamma and, if it has one, its beta. Their axes are `axes` of the result.
    """
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return Norm(value, kind, inputs, weights=None, affine=None, biased=True)
    shape, gamma, has_beta = value.shape, known[0], len(known) > 1
    beta = known[1] if has_beta else np.zeros_like(gamma)
    if not shape or not all(-len(shape) <= axis < len(shape) for axis in axes):
        return None
    axes = [axis % len(shape) for axis in axes]
    if axes != sorted(set(axes)) or gamma.ndim != len(axes) or beta.shape != gamma.shape:
        return None
    sizes = dict(zip(axes, gamma.shape, strict=True))
    if any(isinstance(shape[axis], int) and n not in (1, shape[axis]) for axis, n in sizes.items()):
        return None
    if not gamma.size or any(part.dtype.name not in FLOATS for part in known):
        return None
    spread = [sizes.get(axis, 1) for axis in range(len(shape))]
    affine = Affine(gamma, beta).map(lambda part: part.astype(np.float64).reshape(spread))
    weights = norm_weights(gamma, beta, axes[0], len(shape)) if axes else None
    if weights and not has_beta:
        weights = replace(weights, bias=None)
    value = replace(value, dtype=value.dtype or gamma.dtype.name)
    return Norm(value, kind, inputs, weights=weights, affine=affine, biased=has_beta or not weights)


def held_by(node: Norm, layer: Layer | None, is_read: bool) -> ScaleShift | None:
    """The norm's scale and shift, with all that it has absorbed. None if they change nothing."""
    if (affine := node.affine) is None:
        return ScaleShift([node], None, "its scale and shift are not constants")
    nodes: list[Node] = [node]
    if layer and isinstance(layer.bias, Step):
        nodes.append(layer.bias)
        affine = affine.then(layer.bias.affine)
    if layer and layer.after:
        affine = affine.then(layer.after)
    if (affine.scale == 1).all() and not affine.shift.any():
        return None
    if not is_read:
        return ScaleShift(nodes, None, "nothing reads its result")
    affine = Affine(*np.broadcast_arrays(affine.scale, affine.shift))
    return ScaleShift(nodes, affine, magnitude=np.hypot(affine.scale, affine.shift))

"""Round a layer's weights and bias so that its output changes least.

With errors `e` in a channel's weights and the covariance `H = L @ L.T` of the input's patches, the
output's error has the variance `sum((e @ L) ** 2)`. `L` is triangular, so the weights can be
rounded one at a time, each making up for the errors of those before it. This is the method of GPTQ
(Frantar et al.). The mean of the error goes into the bias.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .patches import Patches
from .saturation import MOST_OF_PAIR, Limits, limits_of

_CLIPPING = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.35, 0.25, 0.12, 0.06)
"""The shares of a channel's largest weight that are tried as the end of its range."""
_OF_ROUNDING = 1 / 12
"""The variance that rounding adds, in steps."""
_BIAS_TOP = 1 << 29
_LEAST_STEP = 1e-20


@dataclass(frozen=True, eq=False)
class Rounded:
    weights: np.ndarray
    """int8, in the order of the layer's own."""
    bias: np.ndarray
    """int32"""
    steps: np.ndarray
    """What 1 in each output channel's sum stands for."""


def rounded(patches: Patches) -> Rounded:
    layer, limits = patches.layer, limits_of(patches.layer)
    groups, channels = layer.weights.shape[:2]
    input_steps = patches.encoding.steps.reshape(groups, 1, -1, 1)
    weights = (layer.weights * input_steps).reshape(groups, channels, -1)
    real_mean, rounded_mean = patches.means
    wanted_mean = layer.bias.reshape(groups, -1) + np.einsum("gok,gk->go", weights, real_mean)
    covariances = [patches.covariance(i) for i in range(len(patches.blocks))]
    variances = np.concatenate([each.diagonal(0, 1, 2) for each in covariances], 1).clip(0)
    steps = np.maximum(_steps(weights, variances, limits), np.abs(wanted_mean) / _BIAS_TOP).clip(
        _LEAST_STEP
    )
    whole = np.empty(weights.shape, np.int8)
    for block, covariance in zip(patches.blocks, covariances, strict=True):
        in_steps = weights[..., block] / steps[..., None]
        whole[..., block] = _compensated(in_steps, _shrunk(covariance, patches.count), limits)
    bias = np.rint(wanted_mean / steps - np.einsum("gok,gk->go", whole, rounded_mean))
    return Rounded(whole, bias.astype(np.int32).ravel(), steps.ravel())


def _steps(weights: np.ndarray, variances: np.ndarray, limits: Limits) -> np.ndarray:
    """A weight counts by the variance of what it multiplies, so a dead channel sets no range."""
    is_live = variances > 0
    is_live |= ~is_live.any(1, keepdims=True)
    live = (weights * is_live[:, None]).astype(np.float32)
    sizes = np.abs(live)
    if limits.distance:
        sizes = np.maximum(sizes, np.abs(live + live[..., limits.partners(live.shape[2])]))
    costs = (variances + variances.mean(1, keepdims=True) / 10 + _OF_ROUNDING).astype(np.float32)
    ends = np.multiply.outer(np.array(_CLIPPING, np.float32), sizes.max(2))
    errors = [
        np.einsum("gok,gk->go", np.maximum(sizes - end[..., None], 0) ** 2, costs)
        + (end / limits.weight) ** 2 / 12 * costs.sum(1, keepdims=True)
        for end in ends
    ]
    best = np.take_along_axis(ends, np.argmin(errors, 0)[None], 0)[0]
    return best.astype(np.float64) / limits.weight


def _shrunk(covariance: np.ndarray, count: int) -> np.ndarray:
    """Towards its diagonal, and the more so the fewer patches it was measured on."""
    terms, variances = covariance.shape[1], covariance.diagonal(0, 1, 2).clip(0)
    share = 0.01 + 0.3 * math.sqrt(terms / count)
    extra = share * (variances + variances.mean(1, keepdims=True)) / 2 + _OF_ROUNDING
    return covariance + extra[..., None] * np.eye(terms)


def _compensated(weights: np.ndarray, covariance: np.ndarray, limits: Limits) -> np.ndarray:
    """`weights` is `[groups, channels, terms]`. The terms of most variance are rounded first."""
    order = np.argsort(covariance.diagonal(0, 1, 2), 1, kind="stable")
    groups = np.arange(len(order))[:, None]
    lower = np.linalg.cholesky(covariance[groups[..., None], order[..., None], order[:, None]])
    shares = np.ascontiguousarray((lower / lower.diagonal(0, 1, 2)[:, None]).mT, np.float32)
    wanted = weights.mT[groups, order].astype(np.float32)
    whole, errors = np.zeros((2, *wanted.shape), np.float32)
    places = np.argsort(order, 1)
    partners = places[groups, limits.partners(order.shape[1])[order]] if limits.distance else None
    for j in reversed(range(wanted.shape[1])):
        best = np.rint(wanted[:, j] + (shares[:, j, None, j + 1 :] @ errors[:, j + 1 :])[:, 0])
        if partners is not None:
            taken = whole[groups[:, 0], partners[:, j]]  # 0 if it is yet to be rounded.
            best = best.clip(-MOST_OF_PAIR - taken, MOST_OF_PAIR - taken)
        whole[:, j] = best.clip(-limits.weight, limits.weight)
        errors[:, j] = wanted[:, j] - whole[:, j]
    return whole[groups, places].mT

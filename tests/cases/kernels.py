"""Pools and instance norms that both lines of TVM can express, and the kernel that each gets."""

from dataclasses import dataclass

import numpy as np
import onnx

from .folding import Layers


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    kernel: str
    mean: float


CASES = {}


def case(name, kernel, shape, build, dtype=np.float32, mean=0):
    def make():
        g = Layers(dtype=dtype, opset=17)
        return Case(g.model(build(g, g.input(*shape))), kernel, mean)

    CASES[name] = make


def _pool(name, kind, shape, kernel_shape, dtype=np.float32, **attributes):
    def build(g, x):
        return g.op(f"{kind.title()}Pool", x, kernel_shape=kernel_shape, **attributes)

    case(f"{kind}_{name}", f"{kind}_pool", shape, build, dtype)


for _kind in "max", "average":
    _pool("1d", _kind, (2, 3, 37), [4], strides=[3], pads=[2, 1])
    _pool("2d_halving", _kind, (1, 5, 12, 34), [2, 2], strides=[2, 2])
    _pool("2d_overlapping", _kind, (2, 3, 13, 19), [3, 3], strides=[2, 2], pads=[1] * 4)
    _pool("2d_uneven_pads", _kind, (1, 2, 7, 9), [3, 2], pads=[2, 0, 1, 1])
    _pool("2d_ceil_mode", _kind, (1, 2, 8, 10), [3, 3], strides=[2, 2], ceil_mode=1)
    _pool("3d", _kind, (1, 2, 5, 6, 9), [2, 3, 2], strides=[1, 2, 2], pads=[0, 1, 1] * 2)
    for _dtype in np.float16, np.float64:
        _pool(_dtype.__name__, _kind, (1, 3, 9, 21), [3, 3], _dtype, pads=[1] * 4)
    for _plane in (19,), (7, 7), (3, 4, 5):
        case(
            f"global_{_kind}_{len(_plane)}d",
            f"global_{_kind}_pool",
            (2, 5, *_plane),
            lambda g, x, kind=_kind: g.op(f"Global{kind.title()}Pool", x),
        )
_pool("dilated", "max", (1, 2, 9, 20), [2, 3], dilations=[3, 2], pads=[1] * 4)
_pool("counting_pads", "average", (1, 2, 8, 9), [3, 3], pads=[1] * 4, count_include_pad=1)
_pool(
    "counting_pads_but_not_ceil_elements",
    "average",
    (1, 2, 8, 8),
    [3, 3],
    **{"strides": [2, 2], "pads": [1] * 4, "count_include_pad": 1, "ceil_mode": 1},
)
case(
    "global_average_of_a_large_float16_plane",
    "global_average_pool",
    (1, 2, 300, 300),
    lambda g, x: g.op("GlobalAveragePool", x),
    np.float16,
    mean=3,
)


def _norm(g, x):
    return g.instance_norm(x)


for _plane in (1,), (45,), (9, 11), (3, 4, 5):
    case(f"norm_{'x'.join(map(str, _plane))}", "instance_norm", (2, 3, *_plane), _norm)
case("norm_of_a_large_mean", "instance_norm", (1, 2, 64, 64), _norm, mean=1e4)
case("norm_of_a_large_float16_plane", "instance_norm", (1, 2, 300, 300), _norm, np.float16, mean=3)
case("norm_float64", "instance_norm", (1, 3, 9, 11), _norm, np.float64)
case(
    "norm_with_silu_and_a_residual",
    "instance_norm",
    (2, 3, 9, 11),
    lambda g, x: g.op("Add", g.op("Mul", y := _norm(g, x), g.op("Sigmoid", y)), x),
)
case(
    "norm_between_convs",
    "instance_norm",
    (1, 8, 9, 11),
    lambda g, x: g.point(g.relu(_norm(g, g.point(x, 16))), 8),
)
case(
    "pool_between_convs",
    "max_pool",
    (1, 8, 9, 11),
    lambda g, x: g.conv(g.relu(g.frozen(g.pool(g.relu(g.point(x, 16)), size=3), "Sub")), 8, 3),
)

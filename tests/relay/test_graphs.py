"""Whole graphs, in either layout. Each layer is written twice: in Relay, and in float64 numpy."""

from dataclasses import dataclass

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relay

from tests import strategies
from tests.reference import interpreter, windows
from tests.relay.support import (
    FOR_STOCK_KERNELS,
    batch_norm,
    build,
    const,
    conv,
    kernels,
    normal,
    run,
    stored,
)
from tests.support import assert_close, pretending


@dataclass(frozen=True, eq=False)
class Image:
    expr: relay.Expr
    layout: str
    value: np.ndarray
    """Channels-first, whatever the layout."""

    @property
    def channels(self):
        return self.value.shape[1]

    @property
    def axis(self):
        return self.layout.index("C")

    def then(self, expr, value):
        return Image(expr, self.layout, value)

    def per_axis(self, *items):
        return [items["NCHW".index(axis)] for axis in self.layout]


def convolved(x, channels, size, groups=1, pad=None):
    w = normal(channels, x.channels // groups, size, size) / size / (x.channels / groups) ** 0.5
    pad = size // 2 if pad is None else pad
    value = windows.conv(x.value, w, group=groups, pads=[pad] * 4)
    return x.then(conv(x.expr, w, x.layout, groups, pad), value)


def padded(x, mode):
    widths = (0, 0), (0, 0), (1, 1), (1, 1)
    if mode.isupper():
        y = relay.nn.mirror_pad(x.expr, x.per_axis(*widths), mode)
    else:
        y = relay.nn.pad(x.expr, x.per_axis(*widths), 0.5, mode)
    fill = {"constant_values": 0.5} if mode == "constant" else {}
    return convolved(x.then(y, np.pad(x.value, widths, mode.lower(), **fill)), 8, 3, pad=0)


def pooled(x, kind, size, stride):
    op, pad = getattr(relay.nn, f"{kind[:3].replace('ave', 'avg')}_pool2d"), (size - 1) // 2
    value = getattr(windows, f"{kind}_pool")(
        x.value, [size] * 2, strides=[stride] * 2, pads=[pad] * 4
    )
    return x.then(op(x.expr, size, stride, padding=pad, layout=x.layout), value)


def resized(x, mode):
    if mode == "nearest":
        y = relay.nn.upsampling(x.expr, 2, 2, x.layout)
    else:
        y = relay.image.resize2d(x.expr, [2 * n for n in x.value.shape[2:]], layout=x.layout)
    return pooled(x.then(y, interpreter.resize(x.value, None, [1, 1, 2, 2], mode)), "max", 2, 2)


def transposed(x):
    w, order = (
        normal(x.channels, 12, 2, 2) / x.channels**0.5,
        {"NCHW": "IOHW", "NHWC": "HWOI"}[x.layout],
    )
    weights = const(np.ascontiguousarray(w.transpose(["IOHW".index(axis) for axis in order])))
    y = relay.nn.conv2d_transpose(
        x.expr, weights, (2, 2), data_layout=x.layout, kernel_layout=order
    )
    return pooled(x.then(y, windows.conv_transpose(x.value, w, strides=[2, 2])), "average", 2, 2)


def in_layout(x, layout):
    order = [x.layout.index(axis) for axis in layout]
    return x if layout == x.layout else Image(relay.transpose(x.expr, order), layout, x.value)


def joined(*parts):
    exprs = [in_layout(x, parts[0].layout).expr for x in parts]
    value = np.concatenate([x.value for x in parts], 1)
    return parts[0].then(relay.concatenate(exprs, parts[0].axis), value)


def added(x, y):
    if y.channels not in (1, x.channels):
        return joined(x, y)
    return x.then(x.expr + in_layout(y, x.layout).expr, x.value + y.value)


def normed(x):
    y, norm = batch_norm(x.expr, x.channels, x.axis)
    return x.then(relay.nn.relu(y), norm(x.value).clip(0))


def instance_normed(x):
    gamma = normal(x.channels)
    y = relay.nn.instance_norm(x.expr + const(stored(NOISE, x.layout)), *[const(gamma)] * 2, x.axis)
    return x.then(y, interpreter.instance_norm(x.value + NOISE, gamma, gamma))


def gated(x):
    mean = relay.mean(x.expr, [x.layout.index(axis) for axis in "HW"], keepdims=True)
    gate = convolved(x.then(mean, x.value.mean((2, 3), keepdims=True)), x.channels, 1)
    return x.then(x.expr * relay.sigmoid(gate.expr), x.value / (1 + np.exp(-gate.value)))


def split(x):
    if x.channels < 2:
        return x
    cut = 8 if x.channels > 8 else 1
    parts = relay.split(x.expr, [cut], x.axis)
    return joined(
        x.then(parts[1], x.value[:, cut:]), convolved(x.then(parts[0], x.value[:, :cut]), 8, 1)
    )


def sliced(x, start, step):
    bounds = [start % x.channels], [1 << 30], [step]
    y = relay.strided_slice(x.expr, *bounds, axes=[x.axis])
    return x.then(y, x.value[:, start % x.channels :: step])


def prelu(x):
    slope = normal(x.channels)
    value = np.where(x.value < 0, x.value * slope[:, None, None], x.value)
    return x.then(relay.nn.prelu(x.expr, const(slope), x.axis), value)


NOISE = normal(1, 1, 6, 7)
LAYERS = {
    **{f"conv{n}": lambda x, _, n=n: convolved(x, n, 3) for n in (1, 3, 16, 20, 32)},
    "pointwise": lambda x, _: convolved(x, 16, 1),
    "depthwise": lambda x, _: convolved(x, x.channels, 3, x.channels),
    **{
        mode: lambda x, _, mode=mode: padded(x, mode)
        for mode in ("constant", "edge", "reflect", "REFLECT", "SYMMETRIC")
    },
    **{mode: lambda x, _, mode=mode: resized(x, mode) for mode in ("nearest", "linear")},
    "transposed": lambda x, _: transposed(x),
    "other layout": lambda x, _: in_layout(x, "NHWC" if x.layout == "NCHW" else "NCHW"),
    "max pool": lambda x, _: pooled(x, "max", 3, 1),
    "batch norm": lambda x, _: normed(x),
    "instance norm": lambda x, _: instance_normed(x),
    "gate": lambda x, _: gated(x),
    "split": lambda x, _: split(x),
    "slice": lambda x, _: sliced(x, 16, 1),
    "slice with a step": lambda x, _: sliced(x, 0, 2),
    "prelu": lambda x, _: prelu(x),
    "left to Relay": lambda x, _: x.then(relay.sin(x.expr), np.sin(x.value)),
    "add": added,
    "concat": joined,
    "fire": lambda x, _: joined(convolved(x, 16, 1), convolved(x, 5, 3)),
}


def image(layout, *shape):
    x = normal(*shape)
    return Image(relay.var("x", shape=stored(x, layout).shape), layout, x.astype(float))


def check(x, outputs, **options):
    module = tvm.IRModule.from_expr(relay.Tuple([y.expr for y in outputs]))
    library, report = build(module, **options)
    assert report.warnings == ()
    results = run(library, x=stored(x.value.astype(np.float32), x.layout))
    for got, y in zip(results, outputs, strict=True):
        assert_close(got, stored(y.value, y.layout), 3e-5)
    return [name.removeprefix("tvm_passes_") for name in kernels(library)]


@settings(max_examples=settings().max_examples // 3)
@given(
    steps=st.lists(
        st.tuples(
            st.sampled_from(list(LAYERS)),
            st.sampled_from([0, 0, 0, 1, 2]),
            st.integers(0, 4),
            st.integers(0, 5),
        ),
        min_size=4,
        max_size=9,
    ),
    layout=st.sampled_from(["NCHW", "NHWC"]),
    batch=st.integers(1, 2),
    channels=st.sampled_from([3, 16, 20]),
    machine=strategies.machines,
    opt_level=st.sampled_from([3, 3, 2, 0]),
)
def test_any_graph(steps, layout, batch, channels, machine, opt_level):
    """Each layer reads recent values, and some values are outputs too."""
    values, outputs = [image(layout, batch, channels, 6, 7)], []
    for name, first, second, chance in steps:
        values.append(LAYERS[name](*(values[-1 - back % len(values)] for back in (first, second))))
        outputs += values[-1:] * (chance == 0)
    config = FOR_STOCK_KERNELS if any(step[0] in ("linear", "nearest") for step in steps) else {}
    with pretending(machine):
        outputs = list(dict.fromkeys([*outputs, convolved(values[-1], 5, 1)]))
        check(values[0], outputs, opt_level=opt_level, config=config)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_the_blocked_layout_lasts_through_all_that_we_read(layout):
    y = x = image(layout, 1, 3, 6, 7)
    path = "conv32, slice, prelu, other layout, split, linear, REFLECT, nearest, gate, transposed"
    for name in (*path.split(", "), "batch norm", "edge"):
        y = LAYERS[name](y, None)
    with pretending("avx2"):
        names = check(x, [y], config=FOR_STOCK_KERNELS)
    assert [name for name in names if "layout" in name or "transpose" in name] == ["relayout"]


@pytest.mark.parametrize(("batch", "concat"), [(1, "conv_concat"), (2, "concatenate")])
def test_kernels_write_straight_into_a_concat(batch, concat):
    """Of the parts, two share a kernel, one is read again, and the last does not fill a block."""
    first = convolved(x := image("NCHW", batch, 3, 6, 7), 16, 1)
    second = first.then(relay.sin(first.expr), np.sin(first.value))
    y = joined(convolved(first, 16, 1), first, convolved(second, 16, 1), convolved(first, 5, 1))
    with pretending("avx2"):
        names = check(x, [y])
    assert names[-2:] == [concat, "relayout"]
    assert names.count("conv") == (1 if batch == 1 else 4)

"""Our kernels in Relay's layouts."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tvm import relay

from tests import strategies
from tests.reference import interpreter, windows
from tests.relay.support import build, const, kernels, module_of, random, run, stored
from tests.support import assert_close


def check(layer, x, want, kernel):
    library, _ = build(module_of(layer, x=x))
    assert kernels(library) == [f"tvm_passes_{kernel}"]
    assert_close(run(library, x=x)[0], want)


@given(
    window=strategies.windows(pads_inside_kernel=True).filter(lambda w: "pads" in w[2]),
    kind=st.sampled_from(["max", "avg"]),
    spelling=st.sampled_from(["NC{}", "N{}C", "N{}C", "NC{}4c"]),
    channels=strategies.channels,
    dtype=strategies.dtypes,
)
def test_any_pool_in_any_layout(window, kind, spelling, channels, dtype):
    (plane, kernel, a), rank = window, len(window[0])
    layout, name = spelling.format("DHW"[-rank:]), "average" if kind == "avg" else kind
    x = random(2, channels * (4 if "4c" in layout else 1), *plane, dtype=dtype)
    want = getattr(windows, f"{name}_pool")(x.astype(float), kernel, **a)
    op = getattr(relay.nn, f"{kind}_pool{rank}d")
    check(
        lambda x: op(x, kernel, a["strides"], a["dilations"], a["pads"], layout=layout),
        stored(x, layout),
        stored(want, layout),
        "global_" * (kernel == plane and not any(a["pads"])) + f"{name}_pool",
    )


@pytest.mark.parametrize("channels", [1, 3, 16, 21])
def test_channels_last_planes_with_an_epilogue(channels):
    x, gamma, bias = random(2, channels, 9, 7), random(channels), random(channels) - 1
    want = (interpreter.instance_norm(x.astype(float), gamma, 0 * gamma) + x).clip(0)

    def norm(x):
        y = relay.nn.instance_norm(x, const(gamma), const(bias), axis=3, center=False)
        return relay.nn.relu(y + x)

    def average(x):
        return relay.nn.global_avg_pool2d(x, layout="NHWC") * const(bias)

    check(norm, stored(x, "NHWC"), stored(want, "NHWC"), "instance_norm")
    want = x.astype(float).mean((2, 3))[:, None, None] * bias
    check(average, stored(x, "NHWC"), want, "global_average_pool")


def test_relays_blocked_layout_runs_through_a_norm_and_a_pool():
    x, w, gamma = random(1, 16, 8, 8), random(16, 16, 1, 1) - 1, random(16)

    def conv(x):
        return relay.nn.conv2d(x, const(w), channels=16, kernel_size=1)

    def layers(x):
        y = relay.nn.instance_norm(conv(x), const(gamma), const(gamma))
        return conv(relay.nn.max_pool2d(relay.nn.relu(y), 2, 2))

    library, _ = build(module_of(layers, x=x), convolutions=False)
    assert kernels(library)[2:4] == ["tvm_passes_instance_norm", "tvm_passes_max_pool"]
    assert sum("layout" in name for name in kernels(library)) == 2
    want = interpreter.instance_norm(windows.conv(x.astype(float), w), gamma, gamma).clip(0)
    want = windows.conv(windows.max_pool(want, [2, 2], strides=[2, 2]), w)
    assert_close(run(library, x=x)[0], want)


@pytest.mark.parametrize("spelling", ["NC{}", "N{}C", "NC{}4c"])
@pytest.mark.parametrize(
    ("plane", "output"), [((1000,), (7,)), ((13, 45), (6, 20)), ((3, 5, 7), (5, 2, 3))]
)
def test_adaptive_pools_with_unequal_windows(plane, output, spelling):
    x, layout = random(2, 8, *plane) - 2, spelling.format("DHW"[-len(plane) :])
    for kind, name, reduce in ("avg", "average_pool", np.mean), ("max", "max_pool", np.max):
        op = partial(getattr(relay.nn, f"adaptive_{kind}_pool{len(plane)}d"), output_size=output)
        want = stored(windows.adaptive_pool(x, output, reduce), layout)
        check(lambda x, op=op: op(x, layout=layout), stored(x, layout), want, name)


def test_pools_that_meet_each_keep_what_is_theirs():
    """One tensor is read in two layouts, and a value between two kernels is an output too."""
    x = random(2, 6, 6, 6) - 1

    def layers(x):
        first = relay.nn.relu(relay.nn.max_pool2d(x, 3, padding=1))
        second = relay.nn.max_pool2d(first, 3, padding=1, layout="NHWC")
        third = relay.nn.max_pool2d(first * first, 3, padding=1)
        return relay.Tuple([first, relay.tanh(second - third)])

    def pool(x):
        return windows.max_pool(x, [3, 3], pads=[1] * 4)

    library, _ = build(module_of(layers, x=x))
    assert kernels(library).count("tvm_passes_max_pool") == 3
    first = pool(x.astype(float)).clip(0)
    want = np.tanh(stored(pool(np.moveaxis(first, 3, 1)), "NHWC") - pool(first * first))
    for got, each in zip(run(library, x=x), (first, want), strict=True):
        assert_close(got, each)

"""The planner alone, on graphs that come from no IR, with a back end that generates no code."""

import numpy as np

from tvm_passes.fusion import anchors
from tvm_passes.fusion.graph import Anchor, Movement, Node
from tvm_passes.fusion.plan import plan
from tvm_passes.fusion.steps import Launch, Move, Relayout
from tvm_passes.kernels.kernel import Kernel
from tvm_passes.kernels.specs import Array, Conv, Copy, Pad, Window
from tvm_passes.kernels.specs.pool import adaptive_axes, pool_spec


class Blocking:
    """A convolution writes blocks of 8 channels, and any other kernel its input's layout."""

    allows_float16, float16_sums = False, ""

    def kernel(self, spec, weights=""):
        if isinstance(spec, Copy):
            return Kernel(spec.name, None, spec.output)
        block = 8 if isinstance(spec, Conv) else spec.source.block
        return Kernel(type(spec).__name__.lower(), None, Array(spec.shape, "float32", block))

    def fused_kernel(self, spec, weights=""):
        return None

    def block(self, dtype):
        return 8


class Graph:
    def __init__(self):
        self.nodes = []

    def add(self, name, channels, inputs, op, side=4):
        self.nodes.append(Node(name, Array((1, channels, side, side), "float32"), inputs, op))
        return self.nodes[-1]

    def conv(self, name, x, channels):
        w = np.ones((channels, x.array.shape[1], 1, 1), "float32")
        window = Window(*[(1, 1)] * 3, (0, 0), (0, 0), x.array.shape[2:])
        weights = Node("w", Array(w.shape, "float32"), constant=w)
        return self.add(
            name, channels, [x], anchors.conv(x.array, weights, 1, window), x.array.shape[2]
        )

    def pool(self, name, x):
        spec = pool_spec(x.array, "max", adaptive_axes(x.array.shape[2:], (2, 2)), False)
        return self.add(name, x.array.shape[1], [x], Anchor(spec), 2)

    def each(self, name, *inputs):
        _, channels, side, _ = inputs[0].array.shape
        return self.add(name, channels, inputs, (name, *inputs), side)

    def steps(self, **options):
        self.nodes[-1].escapes = True
        return [*map(described, plan(self.nodes, Blocking(), **options))]


def described(step):
    match step:
        case Launch():
            return f"{step.kernel.name}({' '.join(sorted(x.origin for x in step.members))})"
        case Relayout() | Move():
            kind, result = type(step).__name__.lower(), step.result
            return f"{kind} {result.node.origin} in {result.array.block}"
    return step.origin


def image(channels=3):
    return Node("x", Array((1, channels, 4, 4), "float32"))


def test_a_run_joins_the_kernel_before_it_and_the_layout_holds_to_the_output():
    g = Graph()
    y = g.each("relu", g.conv("first", image(), 16))
    g.each("add", g.conv("second", y, 16), y)
    assert g.steps() == ["conv(first relu)", "conv(add second)", "relayout add in 1"]


def test_with_no_kernel_before_it_a_run_and_a_pad_join_the_one_after():
    g = Graph()
    g.conv("conv", g.add("pad", 3, [g.each("relu", image())], Pad(((1, 1), (1, 1))), 6), 8)
    assert g.steps() == ["conv(conv pad relu)", "relayout conv in 1"]


def test_a_value_that_is_read_elsewhere_is_stored():
    g = Graph()
    g.each("relu", y := g.conv("conv", image(), 8))
    y.escapes = True
    assert g.steps() == [
        "conv(conv)",
        "relayout conv in 1",
        "elementwise(relu)",
        "relayout relu in 1",
    ]


def test_many_plain_channels_are_copied_once_for_the_convolutions_that_read_them():
    g, x = Graph(), image(16)
    g.add("other", 8, [g.conv("a", x, 8), g.conv("b", x, 8), x], None)
    assert g.steps() == [
        "relayout x in 8",
        "conv(a)",
        "conv(b)",
        "relayout a in 1",
        "relayout b in 1",
        "other",
    ]


def test_a_concat_keeps_the_layout_only_if_it_cuts_no_block():
    for channels, want in (
        (8, ["move concat in 8", "relayout concat in 1"]),
        (5, ["relayout a in 1", "relayout b in 1", "concat"]),
    ):
        g = Graph()
        parts = [g.conv("a", image(), channels), g.conv("b", image(), 3)]
        g.add("concat", channels + 3, parts, Movement(parts, [channels]))
        assert g.steps() == ["conv(a)", "conv(b)", *want]


def test_an_adapter_may_ask_for_epilogues_only():
    g = Graph()
    g.each("tanh", g.pool("pool", g.each("relu", image())))
    assert g.steps() == ["pool(pool relu tanh)"]
    assert g.steps(epilogues_only=True) == ["relu", "pool(pool tanh)"]


def test_a_copy_that_the_ir_made_is_read_at_its_source():
    g, x = Graph(), image(8)
    x.copy_of = Array(x.array.shape, "float32", 4)
    g.pool("pool", x)
    assert g.steps() == ["pool(pool)", "relayout pool in 1"]

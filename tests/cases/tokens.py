"""Attention, norms and views as exporters spell them, and the kernels that each model must get."""

import math
from dataclasses import dataclass

import numpy as np
import onnx

from tvm_passes.compare.net import Net


class Tokens(Net):
    def numbers(self, *values):
        return self.constant(values, np.int64)

    def random(self, *shape):
        return self.constant(self.rng.normal(0, 1, shape))

    def with_number(self, kind, x, number):
        return self.op(kind, x, self.constant(number))

    def reshape(self, x, *shape):
        return self.op("Reshape", x, self.numbers(*shape))

    def transpose(self, x, *order):
        return self.op("Transpose", x, perm=order)

    def cut(self, x, axis, start, end, step=1):
        return self.op("Slice", x, *map(self.numbers, (start, end, axis, step)))

    def reduce(self, kind, x, *axes, keepdims=1):
        if self.opset < 18 and kind != "Sum":
            return self.op(f"Reduce{kind}", x, axes=axes, keepdims=keepdims)
        return self.op(f"Reduce{kind}", x, self.numbers(*axes), keepdims=keepdims)

    def linear(self, x, depth, columns):
        weights = self.constant(self.rng.normal(0, depth**-0.5, (depth, columns)))
        return self.op("Add", self.random(columns), self.op("MatMul", x, weights))

    def pointwise(self, x, depth, channels, rank=2):
        return self.op("Conv", x, self.weights(channels, depth, *[1] * rank), channels=channels)

    def layer_norm(self, x, size):
        return self.op("LayerNormalization", x, self.random(size), self.random(size))

    def gelu(self, x):
        gate = self.with_number("Add", self.op("Erf", self.with_number("Div", x, math.sqrt(2))), 1)
        return self.with_number("Mul", self.op("Mul", x, gate), 0.5)

    def heads(self, x, batch, tokens, heads, size):
        """Queries, keys and values, `[batch, heads, tokens, size]`, from one dense layer."""
        y = self.reshape(
            self.linear(x, heads * size, 3 * heads * size), batch, tokens, 3, heads, -1
        )
        y = self.transpose(y, 2, 0, 3, 1, 4)
        return [self.op("Gather", y, self.constant(i, np.int64)) for i in range(3)]

    def scores(self, q, k):
        return self.op("MatMul", q, self.transpose(k, 0, 1, 3, 2))

    def attend(self, scores, v):
        return self.op("MatMul", self.op("Softmax", scores, axis=-1), v)

    def merged(self, y, batch, tokens, width):
        return self.linear(
            self.reshape(self.transpose(y, 0, 2, 1, 3), batch, tokens, -1), width, width
        )

    def shuffled(self, x, images, groups, channels, *spatial):
        y = self.reshape(x, images, groups, channels // groups, *spatial)
        y = self.transpose(y, 0, 2, 1, *range(3, 3 + len(spatial)))
        return self.reshape(y, images, channels, *spatial)

    def roll(self, x, axis, size, by):
        parts = self.cut(x, axis, by, size), self.cut(x, axis, 0, by)
        return self.op("Concat", *parts, axis=axis)


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    kernels: list[str]
    """In order, less those that only change a layout."""


CASES = {}


def case(kernels, opset=17):
    def register(build):
        def make(dtype=np.float32):
            g = Tokens(opset=opset, dtype=dtype)
            return Case(g.model(build(g)), kernels.split())

        CASES[build.__name__] = make
        return build

    return register


@case("layer_norm dense attention dense layer_norm dense dense")
def vit_block(g):
    x = g.input(2, 19, 32)
    q, k, v = g.heads(g.layer_norm(x, 32), 2, 19, 2, 16)
    y = g.attend(g.scores(*(g.with_number("Mul", each, 0.5) for each in (q, k))), v)
    x = g.op("Add", x, g.merged(y, 2, 19, 32))
    return g.op("Add", x, g.linear(g.gelu(g.linear(g.layer_norm(x, 32), 32, 40)), 40, 32))


@case("dense attention dense")
def heads_that_do_not_fill_vectors_and_a_bias(g):
    q, k, v = g.heads(g.input(1, 21, 30), 1, 21, 3, 10)
    scores = g.op("Add", g.with_number("Div", g.scores(q, k), 3), g.random(3, 21, 21))
    return g.merged(g.attend(scores, v), 1, 21, 30)


@case("conv resample resample dense attention dense conv")
def shifted_windows_with_a_mask_for_each(g):
    x = g.transpose(g.pointwise(g.input(2, 3, 6, 6), 3, 16), 0, 2, 3, 1)
    x = g.roll(g.roll(x, 1, 6, 1), 2, 6, 2)
    windows = g.reshape(g.transpose(g.reshape(x, 2, 2, 3, 2, 3, 16), 0, 1, 3, 2, 4, 5), 8, 9, 16)
    q, k, v = g.heads(windows, 8, 9, 2, 8)
    scores = g.reshape(g.op("Add", g.scores(q, k), g.random(1, 2, 9, 9)), 2, 4, 2, 9, 9)
    scores = g.reshape(g.op("Add", scores, g.random(1, 4, 1, 9, 9)), 8, 2, 9, 9)
    y = g.reshape(g.merged(g.attend(scores, v), 8, 9, 16), 2, 2, 2, 3, 3, 16)
    y = g.op("Add", x, g.reshape(g.transpose(y, 0, 1, 3, 2, 4, 5), 2, 6, 6, 16))
    return g.pointwise(g.transpose(y, 0, 3, 1, 2), 16, 5)


@case("conv attention conv")
def channels_first_with_the_values_on_the_left(g):
    y = g.reshape(g.pointwise(g.input(1, 3, 5, 7), 3, 64), 1, 2, 32, 35)
    q, k, v = (g.cut(y, 2, *ends) for ends in ((0, 8), (8, 16), (16, 32)))
    weights = g.op("Softmax", g.op("MatMul", g.transpose(q, 0, 1, 3, 2), k), axis=-1)
    y = g.op("MatMul", v, g.transpose(weights, 0, 1, 3, 2))
    return g.pointwise(g.op("Relu", g.reshape(y, 1, 32, 5, 7)), 32, 8)


@case("attention")
def keys_first_with_a_softmax_down_the_columns(g):
    scores = g.op("MatMul", g.input(3, 11, 5), g.input(3, 5, 18))
    return g.op("MatMul", g.input(3, 7, 11), g.op("Softmax", scores, axis=1))


@case("attention")
def einsums_and_a_softmax_that_is_spelled_out(g):
    q, k, v = g.input(2, 9, 3, 8), g.input(2, 13, 3, 8), g.input(2, 13, 3, 4)
    scores = g.op("Einsum", q, k, equation="bqhd,bkhd->bhqk")
    powers = g.op("Exp", g.op("Sub", scores, g.reduce("Max", scores, -1)))
    weights = g.op("Div", powers, g.reduce("Sum", powers, -1))
    return g.op("Einsum", weights, v, equation="bhqk,bkhd->bqhd")


@case("attention")
def learned_queries_on_shared_keys_with_capped_scores(g):
    k, v = g.input(2, 1, 17, 6), g.input(2, 1, 17, 20)
    return g.attend(g.with_number("Mul", g.op("Tanh", g.scores(g.random(3, 5, 6), k)), 4), v)


@case("attention")
def a_mask_that_selects(g):
    q, k, v = (g.input(1, 2, 18, 8) for _ in "qkv")
    mask = g.constant(np.tri(18), bool)
    return g.attend(g.op("Where", mask, g.scores(q, k), g.constant(-np.inf)), v)


@case("attention", opset=23)
def the_attention_operator_with_grouped_queries(g):
    return g.op(
        "Attention", g.input(2, 4, 9, 8), g.input(2, 2, 9, 8), g.input(2, 2, 9, 5), is_causal=1
    )


@case("matmul conv softmax conv matmul")
def talking_heads(g):
    q, k, v = (g.input(1, 8, 9, 16) for _ in "qkv")
    weights = g.op("Softmax", g.pointwise(g.scores(q, k), 8, 8), axis=-1)
    return g.op("MatMul", g.pointwise(weights, 8, 8), v)


@case("dense matmul matmul dense")
def linear_attention(g):
    q, k, v = g.heads(g.input(1, 23, 32), 1, 23, 2, 16)
    context = g.op("MatMul", g.transpose(g.op("Relu", k), 0, 1, 3, 2), v)
    return g.merged(g.op("MatMul", g.op("Relu", q), context), 1, 23, 32)


@case("conv_depthwise layer_norm dense dense conv")
def convnext_block(g):
    x = g.conv(g.conv(g.input(1, 3, 6, 5), 32, 1), 32, 7, group=32)
    y = g.layer_norm(g.transpose(x, 0, 2, 3, 1), 32)
    y = g.op("Mul", g.linear(g.gelu(g.linear(y, 32, 48)), 48, 32), g.random(32))
    return g.conv(g.op("Add", x, g.transpose(y, 0, 3, 1, 2)), 16, 2, 2, pad=0)


@case("conv layer_norm conv")
def a_layer_norm_over_channels_that_is_spelled_out(g):
    x = g.conv(g.input(2, 3, 5, 5), 20, 1)
    mean = g.reduce("Mean", x, 1)
    variance = g.reduce("Mean", g.with_number("Pow", g.op("Sub", x, mean), 2), 1)
    y = g.op("Div", g.op("Sub", x, mean), g.op("Sqrt", g.with_number("Add", variance, 1e-6)))
    return g.conv(g.op("Mul", y, g.random(20, 1, 1)), 8, 1)


@case("rms_norm")
def an_rms_norm_that_is_spelled_out(g):
    x = g.input(3, 7, 37)
    square = g.with_number("Add", g.reduce("Mean", g.op("Mul", x, x), -1), 1e-6)
    return g.op("Mul", g.random(37), g.op("Mul", x, g.op("Reciprocal", g.op("Sqrt", square))))


@case("dense l2_norm l2_norm attention dense")
def attention_across_channels(g):
    q, k, v = (g.transpose(x, 0, 1, 3, 2) for x in g.heads(g.input(1, 12, 32), 1, 12, 2, 16))
    q, k = (g.op("Div", x, g.with_number("Max", g.reduce("L2", x, -1), 1e-12)) for x in (q, k))
    y = g.transpose(g.attend(g.op("Mul", g.scores(q, k), g.random(2, 1, 1)), v), 0, 1, 3, 2)
    return g.merged(y, 1, 12, 32)


@case("dense global_average_pool dense")
def a_mean_over_tokens(g):
    return g.linear(g.reduce("Mean", g.linear(g.input(2, 9, 8), 8, 32), 1, keepdims=0), 32, 5)


@case("conv shuffle conv shuffle conv shuffle conv shuffle conv")
def shufflenet_units(g):
    x = g.conv(g.input(2, 3, 5, 4), 44, 1)
    for _ in range(3):
        branch = g.relu(g.pointwise(g.cut(x, 1, 22, 44), 22, 22))
        x = g.shuffled(g.op("Concat", g.cut(x, 1, 0, 22), branch, axis=1), 2, 2, 44, 5, 4)
    return g.pointwise(x, 44, 8)


@case("conv resample resample conv")
def a_bilinear_resize(g):
    return g.conv(g.upsample(g.conv(g.input(2, 3, 4, 5), 20, 1), 2.5, mode="linear"), 8, 1)

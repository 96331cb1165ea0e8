"""Graphs with layer, RMS and group norms, and what must become of their scales and shifts.

Fates are as in `folding.py`. Every case is folded as ONNX. Those in `COMPILED` are also built by
each of the other adapters, whose own norm operators then stand for ONNX's.
"""

from dataclasses import replace

import numpy as np

from .folding import BOTH, ONE, Case, Layers


class Norms(Layers):
    def tokens(self):
        """As many tokens as channels, so that a wrong axis raises nothing."""
        return self.input(2, 4, 4)

    def _parts(self, shape, gamma, shift):
        signs = np.resize([1, -1], shape)
        gamma = self.rng.uniform(0.5, 2, shape) * signs if gamma is None else gamma
        return [self.constant(gamma), *[self.constant(self.rng.uniform(-1, 1, shape))] * shift]

    def norm(self, x, name="norm", shape=4, gamma=None, shift=True, **attributes):
        parts = self._parts(shape, gamma, shift)
        return self.op("LayerNormalization", x, *parts, name=name, **attributes)

    def rms(self, x):
        return self.op("RMSNormalization", x, *self._parts(4, None, False), name="norm")

    def groups(self, x, count=4):
        parts = self._parts(count, None, True)
        return self.op("GroupNormalization", x, *parts, name="norm", num_groups=2)

    def matmul(self, x, bias=False):
        y = self.op("MatMul", x, self.weights(4, 4))
        return self.op("Add", y, self.weights(4)) if bias else y

    def channels_last(self, norm, x):
        """ConvNeXt's norm of an image."""
        return self.transpose(norm(self.transpose(x, 0, 2, 3, 1)), 0, 3, 1, 2, channels=4)

    def sliced(self, x, axis, start, end, step=1):
        return self.op(
            "Slice", x, *(self.constant([n], np.int64) for n in (start, end, axis, step))
        )

    def gather(self, x, axis, indices):
        return self.op("Gather", x, self.constant(indices, np.int64), axis=axis)


CASES, COMPILED = {}, []


def case(name, build, dtype=np.float32, opset=23, compiled=False, **fates):
    def make():
        outputs = build(net := Norms(dtype=dtype, opset=opset))
        return Case(net.model(*(outputs if isinstance(outputs, tuple) else [outputs])), fates)

    assert name not in CASES
    CASES[name] = make
    COMPILED.extend([name] * compiled)


DENSE, GEMM = ("matmul1",), ("gemm1",)

# What absorbs.


def _queries_keys_values(g):
    y = g.norm(g.tokens())
    return g.matmul(y, bias=True), g.matmul(y), g.matmul(y, bias=True)


case("three_readers", _queries_keys_values, compiled=True, norm=("matmul1", "matmul2", "matmul3"))
for _shape in (4,), (3, 4), (2, 3, 4, 4):
    case(f"rank_{len(_shape)}", lambda g, s=_shape: g.matmul(g.norm(g.input(*s))), norm=DENSE)
for _dtype in np.float16, np.float64:
    case(_dtype.__name__, lambda g: g.matmul(g.norm(g.tokens()), True), _dtype, norm=DENSE)
case("gemm", lambda g: g.dense(g.norm(g.input(3, 4)), 5), norm=GEMM)
case("no_shift", lambda g: g.matmul(g.norm(g.tokens(), shift=False)), norm=DENSE)
case("only_a_shift", lambda g: g.matmul(g.norm(g.tokens(), gamma=np.ones(4))), norm=DENSE)
case("a_gamma_of_zero", lambda g: g.matmul(g.norm(g.tokens(), gamma=[1, 0, 2, 0])), norm=DENSE)
case("nothing_to_fold", lambda g: g.matmul(g.norm(g.tokens(), gamma=np.ones(4), shift=False)))
case("rms", lambda g: g.matmul(g.rms(g.tokens())), norm=DENSE)
case(
    "rms_and_a_bias",
    lambda g: g.matmul(g.op("Add", g.rms(g.tokens()), g.weights(4))),
    compiled=True,
    norm=DENSE,
)
case("rms_before_padding", lambda g: g.conv(g.channels_last(g.rms, g.image()), 4, 3), norm=ONE)
case("groups", lambda g: g.point(g.groups(g.image())), compiled=True, norm=ONE)
case(
    "groups_and_a_dense_layer",
    lambda g: g.matmul(g.transpose(g.groups(g.tokens()), 0, 2, 1)),
    norm=DENSE,
)
case("a_value_for_each_group", lambda g: g.point(g.groups(g.image(), 2)), opset=18, norm=ONE)
case(
    "over_two_axes",
    lambda g: g.dense(g.flatten(g.norm(g.tokens(), shape=(4, 4), axis=1), 16), 3),
    norm=GEMM,
)


def _exported_groups(g):
    ones, zeros = g.constant([1, 1]), g.constant([0, 0])
    y = g.op("InstanceNormalization", g.reshape(g.image(), 2, 2, -1), ones, zeros)
    return g.point(g.frozen(g.reshape(y, 2, 4, 6, 6)))


def _spelled_out(g):
    x = g.tokens()
    centred = g.op("Sub", x, g.op("ReduceMean", x, axes=[-1]))
    variance = g.op("ReduceMean", g.op("Pow", centred, g.constant(2)), axes=[-1])
    y = g.op("Div", centred, g.op("Sqrt", g.op("Add", variance, g.constant(1e-5))))
    return g.matmul(g.op("Add", g.op("Mul", y, g.weights(4)), g.weights(4)))


def _shared_parameters(g):
    x, parts = g.tokens(), (g.weights(4), g.weights(4))
    first, second = (g.op("LayerNormalization", x, *parts, name=n) for n in ("norm", "other"))
    return g.matmul(first), second


case("exported_groups", _exported_groups, mul1=ONE)
case("spelled_out", _spelled_out, opset=17, mul1=DENSE)
case("shared_parameters", _shared_parameters, norm=DENSE, other="is an output")

# What lets it through.


def _shifted_windows(g):
    y = g.norm(g.input(1, 4, 4, 4))
    y = g.op("Concat", g.sliced(y, 1, 1, 4), g.sliced(y, 1, 0, 1), axis=1)
    y = g.transpose(g.reshape(y, 1, 2, 2, 2, 2, 4), 0, 1, 3, 2, 4, 5)
    return g.matmul(g.reshape(y, 4, 4, 4))


case("shifted_windows", _shifted_windows, compiled=True, norm=DENSE)
case(
    "before_a_strided_conv",
    lambda g: g.conv(g.channels_last(g.norm, g.image()), 6, 2, 2, pad=0),
    norm=ONE,
)
case(
    "class_token",
    lambda g: g.dense(g.gather(g.norm(g.tokens()), 1, 0), 3),
    compiled=True,
    norm=GEMM,
)
case(
    "a_table_of_tokens",
    lambda g: g.matmul(g.gather(g.norm(g.tokens()), -2, [[3], [0]])),
    norm=DENSE,
)
case(
    "mean_of_tokens",
    lambda g: g.dense(g.op("ReduceMean", g.norm(g.tokens()), axes=[1], keepdims=0), 3),
    opset=17,
    norm=GEMM,
)
case(
    "around_a_branch",
    lambda g: g.point(g.op("Add", y := g.groups(g.image()), g.point(y))),
    norm=BOTH,
)
case("back_through_a_slice", lambda g: g.bn(g.sliced(g.point(g.image()), 2, 1, 6, 2)), bn=ONE)

# With other scales and shifts.

case(
    "a_batch_norm_comes_along",
    lambda g: g.dense(g.bn(g.norm(g.input(3, 4))), 3),
    norm=GEMM,
    bn=GEMM,
)
case(
    "a_batch_norm_stays_in_it",
    lambda g: g.bn(g.norm(g.input(3, 4))),
    compiled=True,
    norm="is an output",
    bn=("norm",),
)
case(
    "a_batch_norm_stays_in_rms",
    lambda g: g.bn(g.rms(g.input(3, 4))),
    compiled=True,
    norm="is an output",
    bn=("norm",),
)
case(
    "a_batch_norm_gives_it_a_shift",
    lambda g: g.bn(g.norm(g.input(3, 4), shift=False)),
    norm="is an output",
    bn=("norm",),
)
case(
    "a_batch_norm_of_the_tokens",
    lambda g: g.bn(g.norm(g.tokens())),
    norm="BatchNorm 'bn' cannot absorb it",
    bn="not the channels of layer norm",
)
case(
    "a_batch_norm_after_groups_of_one_value",
    lambda g: g.bn(g.groups(g.image(), 2)),
    opset=18,
    norm="BatchNorm 'bn' cannot absorb it",
    bn="group norm 'norm' cannot absorb it",
)
case(
    "a_batch_norm_before_it",
    lambda g: g.matmul(g.norm(g.bn(g.input(3, 4)))),
    norm=DENSE,
    bn="forward: layer norm 'norm' cannot absorb it",
)
case(
    "the_sum_of_two",
    lambda g: g.matmul(g.op("Add", g.norm(g.tokens()), g.norm(g.tokens(), "other"))),
    norm="layer norm 'other' cannot absorb it",
    other="layer norm 'norm' cannot absorb it",
)

# Where it stays.

case(
    "a_shortcut",
    lambda g: g.norm(g.op("Add", y := g.norm(g.tokens()), g.matmul(y)), "next"),
    norm="layer norm 'next' cannot absorb it",
    next="is an output",
)
case("read_and_returned", lambda g: (g.matmul(y := g.norm(g.tokens())), y), norm="is an output")
case("padding", lambda g: g.conv(g.groups(g.image()), 4, 3), norm="reads zero padding")
case(
    "a_layer_over_the_tokens",
    lambda g: g.matmul(g.transpose(g.norm(g.tokens()), 0, 2, 1)),
    norm="not the channels",
)
case(
    "rms_and_a_bias_for_each_token",
    lambda g: g.matmul(g.op("Add", g.rms(g.tokens()), g.weights(4, 4))),
    norm="not the channels",
)
case(
    "channels_in_another_order",
    lambda g: g.matmul(g.gather(g.norm(g.tokens()), 2, [1, 0, 3, 2])),
    norm="picks from axis 2",
)
case(
    "channels_in_reverse",
    lambda g: g.matmul(g.sliced(g.norm(g.tokens()), 2, 3, -5, -1)),
    compiled=True,
    norm="'slice1'",
)
case(
    "half_of_the_channels",
    lambda g: g.point(replace(g.sliced(g.groups(g.image()), 1, 2, 4), channels=2)),
    norm="picks from axis 1",
)
case(
    "gamma_at_run_time",
    lambda g: g.matmul(g.op("LayerNormalization", g.tokens(), g.input(4), name="norm")),
    norm="are not constants",
)


def _quantized(g):
    weights = g.constant(g.rng.integers(-99, 99, (4, 4)), np.int8)
    return g.op("MatMul", g.norm(g.tokens()), g.op("DequantizeLinear", weights, g.constant(0.01)))


def _in_float16(weight, gamma):
    return lambda g: g.op(
        "MatMul", g.norm(g.tokens(), gamma=[1, 1, 1, gamma]), g.constant(np.eye(4) * weight)
    )


case("quantized_weights", _quantized, norm="are quantized")
case("overflow", _in_float16(300, 300), np.float16, norm="would overflow float16")
case("underflow", _in_float16(1e-2, 1e-4), np.float16, norm="would underflow float16 in channel 3")

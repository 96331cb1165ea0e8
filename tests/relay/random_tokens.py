"""Random chains of views, norms, products and layers, in the spellings that only Relay has."""

import math

import numpy as np
from tvm import relay

from tests.cases.chains import MOST_ELEMENTS, SIZES, Chain
from tests.reference import windows
from tests.relay.tensors import Model


class _Chain(Chain, Model):
    """Each step takes a tensor and gives the next, or None to be skipped."""

    def axis(self, x):
        return int(self.rng.integers(len(x.shape)))

    def layout(self):
        """Mostly the model's own, though any tensor can be read in either."""
        return self.pick([self.usual] * 4 + ["NCHW", "NHWC"])

    def earlier(self, x):
        return self.pick([y for y in self.values if y.shape == x.shape] or [x])

    def operand(self, x):
        sizes = [self.pick([1, n]) for n in x.shape][self.axis(x) :]
        return self.pick([self.input, self.constant, lambda *_: self.earlier(x)])(*sizes)

    def step_transpose(self, x):
        orders = [self.rng.permutation(len(x.shape)).tolist()]
        orders += [(0, 2, 3, 1), (0, 3, 1, 2)] * (len(x.shape) == 4)
        return x.transpose(*self.pick(orders))

    def step_split_axis(self, x):
        size = x.shape[a := self.axis(x)]
        n = self.pick([n for n in range(1, size + 1) if size % n == 0])
        return x.reshape(*x.shape[:a], n, -1, *x.shape[a + 1 :]) if len(x.shape) < 5 else None

    def step_merge_axes(self, x):
        return x.reshape(*x.shape[: (a := self.axis(x))], -1, *x.shape[a + 2 :])

    def step_reshape(self, x):
        shape = self.pick([y.shape for y in self.values if y.value.size == x.value.size])
        return x.reshape(*self.pick([shape, shape[::-1]]))

    def step_slice(self, x):
        size = x.shape[a := self.axis(x)]
        start = self.pick([0, size // 2, size - 1])
        return x.cut(a, start, self.pick([size, start + size // 3 + 1]), self.pick([1, 1, 2]))

    def step_take(self, x):
        return x.take(a := self.axis(x), self.pick([0, -1, x.shape[a] // 2]))

    def step_gate(self, x):
        if x.shape[a := self.axis(x)] % 2:
            return None
        first, second = map(x.then, relay.split(x.expr, 2, a), np.split(x.value, 2, a))
        return first * second.apply("tanh")

    def step_broadcast(self, x):
        shape = tuple(self.pick([1, 4]) if n == 1 else n for n in x.shape)
        return x.then(relay.broadcast_to(x.expr, shape), np.broadcast_to(x.value, shape))

    def step_roll(self, x):
        return x.rolled(a, x.shape[a] // 2) if x.shape[a := self.axis(x)] > 1 else None

    def step_concat(self, x):
        return x.joined(self.pick([self.earlier(x), self.constant(*x.shape)]), self.axis(x))

    def step_elementwise(self, x):
        return x.apply(self.pick(["add", "subtract", "multiply"]), self.operand(x))

    def step_activation(self, x):
        return self.pick([x.gelu(), x.apply("maximum", 0), x.apply("tanh"), x.apply("sin")])

    def step_linear(self, x):
        return self.pick([self.linear, self.dense])(x, self.pick(SIZES))

    def step_conv(self, x):
        if len(x.shape) != 4:
            return None
        own = x.shape[(layout := self.layout()).index("C")]
        channels, groups = self.pick([(self.pick(SIZES), 1)] * 2 + [(own, own)])
        return self.conv(x, layout, channels, self.pick([1, 3]), groups)

    def step_pool(self, x):
        if len(x.shape) != 4:
            return None
        axis = (layout := self.layout()).index("C")
        value = windows.max_pool(np.moveaxis(x.value, axis, 1), [3, 3], pads=[1] * 4)
        expr = relay.nn.max_pool2d(x.expr, 3, padding=1, layout=layout)
        return x.then(expr, np.moveaxis(value, 1, axis))

    def step_transition(self, x):
        """A DenseNet's, whose pool the planner takes first."""
        if len(x.shape) != 4 or min(x.shape[1:]) < 2:
            return None
        axis = (layout := self.layout()).index("C")
        x = self.conv(x, layout, n := self.pick(SIZES))
        bias = self.pick([self.input, self.constant])(*(n, 1, 1)[: 4 - axis])
        x = self.pick([x, x + bias])
        value = windows.average_pool(np.moveaxis(x.value, axis, 1), [2, 2], strides=[2, 2])
        return x.then(relay.nn.avg_pool2d(x.expr, 2, 2, layout=layout), np.moveaxis(value, 1, axis))

    def step_shuffle(self, x):
        if len(x.shape) != 4:
            return None
        a = (layout := self.layout()).index("C")
        x = self.conv(x, layout, 12).joined(self.conv(x, layout, 12), a)
        order = [*range(a), a + 1, a, *range(a + 2, 5)]
        y = x.reshape(*x.shape[:a], 2, 12, *x.shape[a + 1 :]).transpose(*order).reshape(*x.shape)
        return self.conv(self.pick([y, y.cut(a, 12, 24)]), layout, 8)

    def step_resize(self, x):
        if len(x.shape) != 4:
            return None
        size = [self.pick(SIZES[1:8]) for _ in "HW"]
        mode = self.pick(["half_pixel", "asymmetric", "align_corners"])
        return x.resized(self.layout(), size, mode)

    def step_softmax(self, x):
        return x.softmax(self.axis(x)) * 4

    def step_layer_norm(self, x):
        return self.layer_norm(x, self.pick([-1, self.axis(x)]), epsilon=0.1)

    def step_spelled_norm(self, x):
        axes = {self.axis(x), self.axis(x)}
        x = self.pick([x, x - x.reduced("mean", *axes)])
        return x / ((x * x).reduced("mean", *axes) + 0.1).apply("sqrt")

    def step_reduce(self, x):
        kind, axes = self.pick(["mean", "max", "sum", "variance"]), {self.axis(x), self.axis(x)}
        dropped = x.reduced(kind, *axes, keepdims=False)
        return self.pick([x + x.reduced(kind, *axes).apply("tanh"), dropped])

    def step_product(self, x):
        n, batch = self.pick(SIZES), [self.pick([1, size]) for size in x.shape[:-2]]
        make = self.pick([self.input, self.constant])
        if self.rng.random() < 0.5:
            return x @ make(*batch, x.shape[-1], n) * x.shape[-1] ** -0.5
        return make(*batch, n, x.shape[-2]) @ x * x.shape[-2] ** -0.5

    def step_batch_matmul(self, x):
        x, flags = x.reshape(-1, *x.shape[-2:]), [self.pick([False, True]) for _ in "ab"]
        matrix = [x.shape[2 - flags[0]], self.pick(SIZES)][:: -1 if flags[1] else 1]
        other = self.pick([self.input, self.constant])(self.pick([1, x.shape[0]]), *matrix)
        return x.batch_matmul(other, *flags) * x.shape[2 - flags[0]] ** -0.5

    def step_attention(self, x):
        if math.prod(x.shape[:-1]) * x.shape[-2] > MOST_ELEMENTS:
            return None
        scores = x @ self.earlier(x).swapped() / x.shape[-1]
        mask = self.given(np.tri(x.shape[-2], dtype=bool))
        scores = self.pick([scores + self.operand(scores), scores.where(mask, -np.inf)])
        return scores.softmax() @ self.earlier(x)


def random_chain(seed, length=8, dtype="float32"):
    """A model and its outputs."""
    g = _Chain(seed, dtype)
    steps = g.steps()
    steps += [g.step_transpose, g.step_linear, g.step_conv, g.step_conv, g.step_elementwise]
    shape = [g.pick(SIZES[1:-3]) for _ in range(g.pick([2, 3, 3]))]
    g.usual, g.values = g.pick(["NCHW", "NHWC"]), [g.input(g.pick([1, 1, 2]), *shape)]
    while len(g.values) <= length:
        y = g.pick(steps)(g.values[-1])
        if y and len(y.shape) > 1 and y.value.size < MOST_ELEMENTS:
            g.values.append(y)
    return g, [*dict.fromkeys([g.values[-1], g.pick(g.values[1:] + g.values[-1:] * 5)])]

"""Random chains of views, norms, products and layers, whose sizes rarely fill a vector."""

import math

import numpy as np

from .chains import MOST_ELEMENTS, SIZES, Chain
from .tokens import Tokens


class _Chain(Chain, Tokens):
    """Each step takes a tensor and its shape, and gives the next pair, or None to be skipped."""

    def axis(self, shape):
        return int(self.rng.integers(len(shape)))

    def operand(self, shape):
        """Something that broadcasts to `shape`: an earlier value, an input or a constant."""
        earlier = [x for x, sizes in self.values if sizes == shape]
        if earlier and self.rng.random() < 0.6:
            return self.pick(earlier)
        sizes = [self.pick([1, n]) for n in shape][self.axis(shape) :]
        return self.pick([self.input, self.random])(*sizes)

    def step_transpose(self, x, shape):
        order = self.rng.permutation(len(shape)).tolist()
        return self.transpose(x, *order), tuple(shape[axis] for axis in order)

    def step_split_axis(self, x, shape):
        a = self.axis(shape)
        n = self.pick([n for n in range(1, shape[a] + 1) if shape[a] % n == 0])
        new = (*shape[:a], n, shape[a] // n, *shape[a + 1 :])
        return (self.reshape(x, *new), new) if len(new) < 6 else None

    def step_merge_axes(self, x, shape):
        a = self.axis(shape)
        new = (*shape[:a], math.prod(shape[a : a + 2]), *shape[a + 2 :])
        return (self.reshape(x, *new), new) if len(new) > 1 else None

    def step_reshape(self, x, shape):
        new = self.pick([s for _, s in self.values if math.prod(s) == math.prod(shape)])
        new = self.pick([new, new[::-1]])
        return self.reshape(x, *new), new

    def step_slice(self, x, shape):
        a = self.axis(shape)
        start = self.pick([0, shape[a] // 2, self.axis(range(shape[a]))])
        kept = range(
            start, self.pick([shape[a], (start + shape[a]) // 2 + 1]), self.pick([1, 1, 2])
        )
        return self.cut(x, a, kept.start, kept.stop, kept.step), _with(shape, a, len(kept))

    def step_expand(self, x, shape):
        new = tuple(self.pick([1, 4]) if n == 1 else n for n in shape)
        return self.op("Expand", x, self.numbers(*new)), new

    def step_roll(self, x, shape):
        a = self.axis(shape)
        return (self.roll(x, a, shape[a], shape[a] // 2), shape) if shape[a] > 1 else None

    def step_shuffle(self, x, shape):
        groups = self.pick([n for n in range(1, shape[1] + 1) if shape[1] % n == 0])
        return (self.shuffled(x, shape[0], groups, *shape[1:]), shape) if len(shape) < 5 else None

    def step_concat(self, x, shape):
        a, other = self.axis(shape), self.pick([y for y, sizes in self.values if sizes == shape])
        return self.op("Concat", x, other, axis=a), _with(shape, a, 2 * shape[a])

    def step_elementwise(self, x, shape):
        return self.op(self.pick(["Add", "Sub", "Mul"]), x, self.operand(shape)), shape

    def step_activation(self, x, shape):
        return self.pick([self.gelu, self.relu, lambda x: self.op("Tanh", x)])(x), shape

    def step_linear(self, x, shape):
        return self.linear(x, shape[-1], n := self.pick(SIZES)), _with(shape, -1, n)

    def step_conv(self, x, shape):
        if len(shape) not in (3, 4):
            return None
        size, is_depthwise = self.pick([1, 3]), self.rng.random() < 0.3
        n, rank = shape[1] if is_depthwise else self.pick(SIZES), len(shape) - 2
        weights = self.weights(n, 1 if is_depthwise else shape[1], *[size] * rank)
        window = {"pads": [size // 2] * 2 * rank, "group": n if is_depthwise else 1}
        return self.op("Conv", x, weights, **window), _with(shape, 1, n)

    def step_pool(self, x, shape):
        window = {"kernel_shape": [3] * (len(shape) - 2), "pads": [1] * 2 * (len(shape) - 2)}
        return (self.op("MaxPool", x, **window), shape) if len(shape) in (3, 4) else None

    def step_softmax(self, x, shape):
        return self.with_number("Mul", self.op("Softmax", x, axis=self.axis(shape)), 4), shape

    def step_norm(self, x, shape):
        axes = {self.axis(shape), self.axis(shape)}
        x = self.pick([x, self.op("Sub", x, self.reduce("Mean", x, *axes))])
        square = self.with_number("Add", self.reduce("Mean", self.op("Mul", x, x), *axes), 0.1)
        return self.op("Div", x, self.op("Sqrt", square)), shape

    def step_reduce(self, x, shape):
        y = self.reduce(self.pick(["Mean", "Max", "Sum"]), x, self.axis(shape), keepdims=1)
        return self.op("Add", x, self.with_number("Mul", y, 0.25)), shape

    def step_product(self, x, shape):
        n, batch = self.pick(SIZES), [self.pick([1, size]) for size in shape[:-2]]
        if self.rng.random() < 0.5:
            return self.op("MatMul", x, self.input(*batch, shape[-1], n)), _with(shape, -1, n)
        left = self.pick([self.input, self.random])(*batch, n, shape[-2])
        return self.op("MatMul", left, x), _with(shape, -2, n)

    def step_attention(self, x, shape):
        rank, square = len(shape), (*shape[:-1], shape[-2])
        k, v = (self.pick([y for y, sizes in self.values if sizes == shape]) for _ in "kv")
        scores = self.op("MatMul", x, self.transpose(k, *range(rank - 2), rank - 1, rank - 2))
        scores = self.op("Add", self.with_number("Div", scores, shape[-1]), self.operand(square))
        return (self.attend(scores, v), shape) if math.prod(square) < MOST_ELEMENTS else None


def _with(shape, axis, size):
    return (*shape[: axis % len(shape)], size, *shape[axis % len(shape) + 1 :])


def random_model(seed, length=9, dtype=np.float32):
    g = _Chain(seed, dtype, opset=18)
    steps = g.steps()
    steps += [g.step_transpose, g.step_linear, g.step_conv, g.step_elementwise]
    shape = (g.pick([1, 1, 2]), *(g.pick(SIZES[1:-3]) for _ in range(g.pick([2, 3]))))
    g.values = [(g.input(*shape), shape)]
    g.values.append(g.pick([g.step_conv, g.step_linear])(*g.values[0]))
    while len(g.values) <= length:
        found = g.pick(steps)(*g.values[-1])
        if found and math.prod(found[1]) < MOST_ELEMENTS:
            g.values.append(found)
    return g.model(*dict.fromkeys([g.values[-1][0], g.pick(g.values[1:] + g.values[-1:] * 9)[0]]))

"""Tensors that are computed twice: as a Relay expression, and in float64 numpy."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import tvm
from tvm import relay
from tvm.relay.frontend.pytorch import PyTorchOpConverter

from tests.reference import interpreter, windows
from tests.relay.support import build, const, conv, kernels, run
from tests.support import assert_close

TORCH = PyTorchOpConverter(SimpleNamespace(mod=None), "float32")
"""The converters of Relay's PyTorch frontend, which work without PyTorch."""


@dataclass(frozen=True, eq=False)
class Tensor:
    expr: relay.Expr
    value: np.ndarray
    dtype: str

    @property
    def shape(self):
        return self.value.shape

    def then(self, expr, value):
        return Tensor(expr, np.asarray(value), self.dtype)

    def apply(self, name, *others):
        """An elementwise operator that has the same name in Relay and in numpy."""
        others = [y if isinstance(y, Tensor) else self.number(y) for y in others]
        exprs, values = zip(*((x.expr, x.value) for x in (self, *others)), strict=True)
        return self.then(getattr(relay, name)(*exprs), getattr(np, name)(*values))

    def number(self, value):
        return self.then(relay.const(value, self.dtype), np.array(value, self.dtype).astype(float))

    def __add__(self, other):
        return self.apply("add", other)

    def __sub__(self, other):
        return self.apply("subtract", other)

    def __mul__(self, other):
        return self.apply("multiply", other)

    def __truediv__(self, other):
        return self.apply("divide", other)

    def reshape(self, *shape):
        value = self.value.reshape(shape)
        return self.then(relay.reshape(self.expr, value.shape), value)

    def transpose(self, *order):
        return self.then(relay.transpose(self.expr, order), self.value.transpose(order))

    def swapped(self):
        *batch, row, column = range(len(self.shape))
        return self.transpose(*batch, column, row)

    def cut(self, axis, start, stop, step=1):
        expr = relay.strided_slice(self.expr, [start], [stop], [step], axes=[axis])
        return self.then(expr, self.value.take(range(self.shape[axis])[start:stop:step], axis))

    def take(self, axis, index):
        expr = relay.take(self.expr, relay.const(index), axis, mode="wrap")
        return self.then(expr, self.value.take(index, axis))

    def joined(self, other, axis):
        expr = relay.concatenate([self.expr, other.expr], axis)
        return self.then(expr, np.concatenate([self.value, other.value], axis))

    def rolled(self, axis, by):
        return self.cut(axis, by, self.shape[axis]).joined(self.cut(axis, 0, by), axis)

    def reduced(self, kind, *axes, keepdims=True):
        value = getattr(np, kind.removesuffix("iance"))(self.value, axes, keepdims=keepdims)
        return self.then(getattr(relay, kind)(self.expr, axes, keepdims), value)

    def where(self, mask, other):
        expr = relay.where(mask.expr, self.expr, self.number(other).expr)
        return self.then(expr, np.where(mask.value, self.value, other))

    def softmax(self, axis=-1):
        with np.errstate(invalid="ignore"):
            value = interpreter.softmax(self.value, axis)
        return self.then(relay.nn.softmax(self.expr, axis), value)

    def gelu(self):
        gate = (1 + np.vectorize(math.erf)(self.value / math.sqrt(2))) / 2
        return self.then(TORCH.gelu([self.expr], [self.dtype]), self.value * gate)

    def __matmul__(self, other):
        expr = TORCH.matmul([self.expr, other.expr], [self.dtype] * 2)
        return self.then(expr, self.value @ other.value)

    def batch_matmul(self, other, transpose_a, transpose_b):
        expr = relay.nn.batch_matmul(self.expr, other.expr, "", transpose_a, transpose_b)
        a = self.value.swapaxes(1, 2) if transpose_a else self.value
        return self.then(expr, a @ (other.value.swapaxes(1, 2) if transpose_b else other.value))

    def resized(self, layout, size, mode):
        value, axes = self.value, [layout.index(letter) for letter in "HW"]
        for axis, want in zip(axes, size, strict=True):
            have, i = value.shape[axis], np.arange(want)
            at = {
                "half_pixel": (i + 0.5) * have / want - 0.5,
                "asymmetric": i * have / want,
                "align_corners": np.linspace(0, have - 1, want),
            }[mode]
            value = np.apply_along_axis(_interpolated, axis, value, at)
        return self.then(relay.image.resize2d(self.expr, size, None, layout, "linear", mode), value)


def _interpolated(line, at):
    return np.interp(at, np.arange(len(line)), line)


class Model:
    """Makes the inputs and the weights."""

    def __init__(self, seed=0, dtype="float32"):
        self.rng, self.dtype, self.inputs = np.random.default_rng(seed), dtype, {}

    def given(self, array):
        var = relay.var(f"x{len(self.inputs)}", shape=array.shape, dtype=array.dtype.name)
        self.inputs[var] = array
        return Tensor(var, array.astype(float), self.dtype)

    def input(self, *shape):
        return self.given(self.rng.normal(size=shape).astype(self.dtype))

    def constant(self, *shape, std=1.0):
        array = self.rng.normal(0, std, shape).astype(self.dtype)
        return Tensor(const(array), array.astype(float), self.dtype)

    def linear(self, x, columns):
        """As PyTorch's frontend has it: a `batch_matmul` if there are tokens."""
        w, bias = self.constant(columns, n := x.shape[-1], std=n**-0.5), self.constant(columns)
        expr = TORCH.linear([x.expr, w.expr, bias.expr], [self.dtype] * 3)
        return x.then(expr, x.value @ w.value.T + bias.value)

    def dense(self, x, columns):
        """As the other frontends have it: on the tokens as one matrix."""
        w, rows = self.constant(columns, n := x.shape[-1], std=n**-0.5), x.reshape(-1, n)
        y = x.then(relay.nn.dense(rows.expr, w.expr), rows.value @ w.value.T)
        return y.reshape(*x.shape[:-1], columns) + self.constant(columns)

    def conv(self, x, layout, channels, size=1, groups=1):
        image = np.moveaxis(x.value, layout.index("C"), 1)
        depth = image.shape[1] // groups
        w = self.constant(channels, depth, size, size, std=depth**-0.5 / size).value
        value = windows.conv(image, w, group=groups, pads=[size // 2] * 4)
        expr = conv(x.expr, w.astype(self.dtype), layout, groups)
        return x.then(expr, np.moveaxis(value, 1, layout.index("C")))

    def layer_norm(self, x, axis=-1, epsilon=1e-5):
        gamma, beta = (self.constant(x.shape[axis]) for _ in range(2))
        rows = np.moveaxis(x.value, axis, -1)
        value = interpreter.layer_norm(rows, gamma.value, beta.value, epsilon=epsilon)
        expr = relay.nn.layer_norm(x.expr, gamma.expr, beta.expr, axis, epsilon)
        return x.then(expr, np.moveaxis(value, -1, axis))

    def module(self, *outputs):
        body = outputs[0].expr if len(outputs) == 1 else relay.Tuple([y.expr for y in outputs])
        return tvm.IRModule.from_expr(relay.Function([*self.inputs], body))

    def arrays(self):
        return {var.name_hint: array for var, array in self.inputs.items()}

    def check(self, *outputs, tolerance=None, **options):
        """Returns the names of the kernels that ran. Relay's own have "relay." in front."""
        library, report = build(self.module(*outputs), **options)
        assert report.warnings == ()
        for got, want in zip(run(library, **self.arrays()), outputs, strict=True):
            assert got.dtype == self.dtype
            assert_close(got, want.value, tolerance)
        return names(library)


def names(library):
    """Less the reshapes, which share their input's memory."""
    called = (f"relay.{name}" for name in kernels(library) if name != "__nop")
    return [name.removeprefix("relay.tvm_passes_") for name in called]

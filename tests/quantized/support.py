"""Quantized models, built beside the integer numpy arithmetic that defines their results."""

from dataclasses import dataclass
from unittest import mock

import numpy as np

import tvm_passes
from tests.reference import windows
from tests.support import TARGET
from tvm_passes.compare.net import Net, Tensor
from tvm_passes.kernels.cpu.machine import Machine

TIE = 1e-3
"""How near to a half, in steps of the output, a value must be to round either way."""


@dataclass(frozen=True)
class Bytes:
    """A quantized tensor of the model, with the values that it will have."""

    tensor: Tensor
    values: np.ndarray
    scale: np.ndarray
    zero: np.ndarray
    axis: int | None = None

    def _spread(self, x):
        shape = [-1 if axis == self.axis else 1 for axis in range(self.values.ndim)]
        return np.asarray(x, np.float64).reshape(shape)

    @property
    def centred(self):
        return self.values - self._spread(self.zero)

    @property
    def real(self):
        return self.centred * self._spread(self.scale)


def conv_of(x, w, transposed=False, **attributes):
    """In float64, which is exact for whole numbers under 2**53."""
    return (windows.conv_transpose if transposed else windows.conv)(x, w, **attributes)


class QuantizedNet(Net):
    """Each call of `expect` adds an output, so that one build checks many layers."""

    def __init__(self, seed=0, opset=21):
        super().__init__(seed, opset=opset)
        self.feeds, self.outputs, self.expected = {}, [], []

    def drawn(self, shape, dtype):
        limits = np.iinfo(dtype)
        return self.rng.integers(limits.min, limits.max + 1, shape).astype(dtype)

    def fed(self, values):
        x = self.input(*values.shape, dtype=values.dtype)
        self.feeds[x.name] = values
        return x

    def activations(self, *shape, dtype=np.uint8, zero=None, values=None, scale=0.05):
        values = self.drawn(shape, dtype) if values is None else np.full(shape, values, dtype)
        zero = self.drawn((), dtype) if zero is None else np.array(zero, dtype)
        return Bytes(self.fed(values), values, np.float32(scale), zero)

    def filters(self, values, axis=0, zero=0):
        """With a scale for each output channel, or if `axis` is None one for all."""
        shape = () if axis is None else values.shape[axis]
        scale = np.float32(self.rng.uniform(0.002, 0.004, shape))
        zero = np.full(shape, zero, values.dtype)
        return Bytes(self.constant(values, values.dtype), values, scale, zero, axis)

    def parameters(self, x):
        return self.constant(x.scale), self.constant(x.zero, x.zero.dtype)

    def dequantize(self, x):
        axis = {} if x.axis is None else {"axis": x.axis}
        return self.op("DequantizeLinear", x.tensor, *self.parameters(x), **axis)

    def bias(self, x, w, channels):
        values = self.rng.integers(-20000, 20000, channels).astype(np.int32)
        scale, axis = x.scale * w.scale, None if w.axis is None else 0
        return Bytes(self.constant(values, np.int32), values, scale, np.int32(0 * scale), axis)

    def encoding(self, real, dtype=np.uint8):
        """A range that most of `real` fits, so that the rest saturates."""
        low, high = np.quantile(real, [0.02, 0.98])
        low, high = min(low, 0), max(high, 0)
        scale = np.float32((high - low) / 255 or 1)
        return Bytes(None, real, scale, np.array(round(-low / scale) + np.iinfo(dtype).min, dtype))

    def quantize(self, y, real, dtype=np.uint8, like=None):
        """`real` is the value of `y`. The result's values are right but for ties."""
        e = like or self.encoding(real, dtype)
        tensor, limits = self.op("QuantizeLinear", y, *self.parameters(e)), np.iinfo(e.zero.dtype)
        values = (np.rint(real / e.scale) + e.zero).clip(limits.min, limits.max)
        return Bytes(tensor, values.astype(e.zero.dtype), e.scale, e.zero)

    def expect(self, tensor, values, is_tie=False):
        self.outputs.append(tensor)
        self.expected.append((values, is_tie))

    def expect_quantized(self, y, real, dtype=np.uint8):
        q = self.quantize(y, real, dtype)
        self.expect(q.tensor, q.values, is_tie(real, q.scale))
        return q

    def integer_conv(self, x, w, **attributes):
        """Its output is the sums themselves."""
        zeros = (self.constant(each.zero, each.zero.dtype) for each in (x, w))
        y = self.op("ConvInteger", x.tensor, w.tensor, *zeros, **attributes)
        self.expect(y, conv_of(x.centred, w.centred, **attributes).astype(np.int32))

    def integer_matmul(self, x, w):
        zeros = (self.constant(each.zero, each.zero.dtype) for each in (x, w))
        y = self.op("MatMulInteger", x.tensor, w.tensor, *zeros)
        self.expect(y, (x.centred @ w.centred).astype(np.int32))

    def layer(self, x, w, transposed=False, **attributes):
        """A convolution with a bias, in QDQ form, and its real values."""
        real = conv_of(x.real, w.real, transposed, **attributes)
        bias = self.bias(x, w, real.shape[1])
        given = map(self.dequantize, (x, w, bias))
        y = self.op("Conv" + "Transpose" * transposed, *given, **attributes)
        return y, real + bias.real.reshape(-1, *[1] * (real.ndim - 2))

    def built(self):
        return self.model(*self.outputs)

    def assert_right(self, results):
        for tensor, got, (want, is_tie) in zip(self.outputs, results, self.expected, strict=True):
            assert got.shape == want.shape, tensor.name
            if want.dtype.kind == "f":
                tolerance = 1e-5 * np.abs(want).max()
                np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, err_msg=tensor.name)
                continue
            assert got.dtype == want.dtype
            is_wrong = np.abs(got.astype(np.int64) - want) > is_tie
            assert not is_wrong.any(), f"{tensor.name}: {got[is_wrong]} for {want[is_wrong]}"

    def check(self, machine=None, target=TARGET):
        """Build with the tiles and instructions of `machine`, or of the target, and compare."""
        with mock.patch.object(
            Machine, "of", **{"return_value": machine} if machine else {"wraps": Machine.of}
        ):
            compiled = tvm_passes.compile(self.built(), target)
        self.assert_right(compiled.run(self.feeds))
        return compiled


def is_tie(real, scale):
    return np.abs(real / scale % 1 - 0.5) < TIE


def calls(compiled):
    return [call for call in compiled._latest.calls[0] if call.spec]

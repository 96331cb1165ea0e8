"""Quantize a model on seeded samples, and judge the result with the float64 reference."""

from collections import Counter

import numpy as np
import onnx
from onnx import numpy_helper

import tvm_passes
from tests import reference
from tests.cases.folding import Layers


class Spread(Layers):
    """Layers whose channels' ranges are far apart, as folding leaves them."""

    def factors(self, channels):
        return self.rng.permutation(np.geomspace(0.003, 3, channels))

    def spread(self, x, factors, size=1):
        """A convolution whose output channels have those sizes."""
        weights = self.drawn(len(factors), x.channels, size) * factors[:, None, None, None]
        given = map(self.constant, (weights, factors / 2))
        return self.op("Conv", x, *given, channels=len(factors), pads=[size // 2] * 4)

    def gathered(self, x, factors, size=1):
        """A convolution to which input channels of those sizes matter alike."""
        weights = self.constant(self.drawn(8, len(factors), size) / factors[:, None, None])
        return self.op("Conv", x, weights, channels=8, pads=[size // 2] * 4)

    def drawn(self, outputs, inputs, size):
        return self.rng.normal(0, (inputs * size**2) ** -0.5, (outputs, inputs, size, size))


def samples(model, count=20, seed=0):
    rng = np.random.default_rng(seed)
    dims = {x.name: x.type.tensor_type.shape.dim for x in model.graph.input}
    shapes = {name: [n.dim_value or 2 for n in each] for name, each in dims.items()}
    return [
        {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        for _ in range(count)
    ]


def quantized(model, given=None, min_snr=0, **options):
    """By default wholly in int8."""
    result = tvm_passes.quantize(model, given or samples(model), min_snr=min_snr, **options)
    onnx.checker.check_model(result.model, full_check=True)
    return result


def snr(model, result, given=None, run=None):
    """In dB, of the worst output, on new samples. `run` takes the place of the reference."""
    given = given or samples(model, 8, seed=1)
    run = run or (lambda x: reference.evaluate(result.model, x))
    wanted = zip(*(reference.evaluate(model, x) for x in given), strict=True)
    got = zip(*([y.copy() for y in run(x)] for x in given), strict=True)
    pairs = (
        (np.concatenate(a, None), np.concatenate(b, None)) for a, b in zip(got, wanted, strict=True)
    )
    return min(10 * np.log10((b @ b + 1e-9) / ((a - b) @ (a - b) + 1e-15)) for a, b in pairs)


def operators(result):
    return Counter(node.op_type for node in result.model.graph.node)


def stored(result, name):
    return next(numpy_helper.to_array(t) for t in result.model.graph.initializer if t.name == name)

"""The noise of a quantized model: the power of its error over that of the float model's results."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from ..errors import Error
from ..onnx.spec import opset_of
from .prepare import Prepared
from .running import Session, Tensors
from .samples import Sample
from .write import Written

_LEAST_NOISE = 1e-14
"""float32's own, 140 dB. It also stands for no error at all, so that JSON can hold every ratio."""
_SAME_MODEL = 1e-6


def decibels(noise: float) -> float:
    """The signal-to-noise ratio."""
    return -10 * math.log10(noise)


def _noises(pairs: Iterable[tuple[Tensors, Tensors]]) -> dict[str, float]:
    """For each tensor, over all the pairs of what was got and what was wanted."""
    totals: dict[str, np.ndarray] = {}
    for got, wanted in pairs:
        for name, want in wanted.items():
            totals[name] = totals.get(name, 0) + _powers(got[name], want)
    return {
        name: float(np.clip(np.nan_to_num(error / signal), _LEAST_NOISE, 1 / _LEAST_NOISE))
        for name, (error, signal) in totals.items()
    }


def _powers(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """Of the error and of the signal, wherever the float model's result is finite."""
    is_finite = np.isfinite(want)
    signal = want[is_finite].astype(np.float64)
    error = got[is_finite] - signal if got.shape == want.shape else signal
    return np.nan_to_num([error @ error, signal @ signal], nan=math.inf, posinf=math.inf)


class Probe:
    """Some samples, with the float model's results for them."""

    def __init__(self, prepared: Prepared, samples: Sequence[Sample]) -> None:
        self._tensors, self._samples = prepared.judged, samples
        self._wanted = [*map(Session(prepared.model, self._tensors).run, samples)]

    def noise(self, model: ir.Model) -> float:
        """That of the noisiest tensor."""
        got = map(Session(model, self._tensors).run, self._samples)
        return max(_noises(zip(got, self._wanted, strict=True)).values())


def compared(prepared: Prepared, written: Written, samples: Iterable[Sample]) -> dict[str, float]:
    """The signal-to-noise ratio in dB of each judged tensor, and of each layer's output."""
    graph = prepared.model.graph
    names = [*prepared.judged, *(layer.output for layer in prepared.layers)]
    names += (node.outputs[0].name or "" for node in prepared.declined if node.graph is graph)
    floats, quantized = (Session(model, names) for model in (prepared.model, written.model))

    def pair(sample: Sample) -> tuple[Tensors, Tensors]:
        got = quantized.run(sample)
        for layer, gains in written.gains.items():
            got[layer.output] = got[layer.output] / layer.per_channel(gains)
        return got, floats.run(sample)

    return {name: decibels(noise) for name, noise in _noises(map(pair, samples)).items()}


def check_upgrade(prepared: Prepared, sample: Sample) -> None:
    """ONNX's version converter changes the meaning of some operators."""
    if (old := prepared.before_upgrade) is None:
        return
    got, wanted = (
        Session(model, prepared.signature.outputs).run(sample) for model in (prepared.model, old)
    )
    wanted = {
        name: x for name, x in wanted.items() if isinstance(x, np.ndarray) and x.dtype != object
    }
    for name, noise in _noises([(got, wanted)]).items():
        if noise > _SAME_MODEL:
            raise Error(
                f"the output {name!r} changes when the model goes from opset {opset_of(old)} to "
                f"{opset_of(prepared.model)}, which int8 needs; export it with that or later"
            )

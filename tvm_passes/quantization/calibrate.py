"""Two passes over the samples: one for the ranges of activations, one for rounding the weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..errors import Error
from .activations import Activations, by_channel
from .equalise import upper_bound
from .importance import Importance
from .layers import Layer, Site
from .patches import Patches
from .prepare import Prepared
from .ranges import Encoding, choose_encoding
from .running import Session, Tensors, Workers
from .samples import Sample
from .weights import Rounded, rounded

_PATCHES = 1 << 14
"""For each layer, from all the samples together."""


@dataclass(frozen=True)
class Calibration:
    """For every layer that can be quantized, whether or not it will be."""

    encodings: dict[Site, Encoding]
    layers: dict[Layer, Rounded]


def calibrate(
    prepared: Prepared, importance: Importance, samples: Sequence[Sample], workers: Workers
) -> Calibration:
    session = Session(prepared.model, (layer.site.tensor for layer in prepared.layers))
    encodings = _encodings(prepared, importance, session, samples, workers)
    patches = [Patches(layer, encodings[layer.site]) for layer in prepared.layers]
    most = math.ceil(_PATCHES / len(samples))

    def add(sample: Sample, tensors: Tensors, each: Patches) -> None:
        each.add(tensors[each.layer.site.tensor], most, np.random.default_rng(sample.number))

    for run in workers.runs("Measuring the layers' inputs", session, samples):
        workers.each(partial(add, *run), patches)
    del session
    layers = workers.map("Rounding weights", rounded, patches)
    return Calibration(encodings, dict(zip(prepared.layers, layers, strict=True)))


def _encodings(
    prepared: Prepared,
    importance: Importance,
    session: Session,
    samples: Sequence[Sample],
    workers: Workers,
) -> dict[Site, Encoding]:
    readers = prepared.readers()
    halves = {
        site: [Activations(layers[0].channels) for _ in range(2)]
        for site, layers in readers.items()
    }

    def add(half: int, sample: Sample, tensors: Tensors, site: Site) -> None:
        if not np.isfinite(x := tensors[site.tensor]).all():
            raise Error(
                f"on sample {sample.number} the model's tensor {site.tensor!r} is not finite"
            )
        halves[site][half].add(by_channel(x, site.axis))

    for i, run in enumerate(workers.runs("Measuring ranges", session, samples)):
        workers.each(partial(add, i % 2, *run), list(readers))

    def choose(site: Site) -> Encoding:
        if not any(half.count for half in halves[site]):
            raise Error(
                f"the input of the layer {readers[site][0].name!r} is empty on every sample"
            )
        bound = upper_bound(readers[site][0].node.inputs[0], prepared)
        return choose_encoding(halves[site], readers[site], importance, bound)

    return dict(zip(readers, workers.map("Choosing ranges", choose, list(readers)), strict=True))

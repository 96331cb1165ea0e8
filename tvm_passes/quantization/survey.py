"""A first look at every tensor of the float model: its channels' moments, and each layer's work."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .activations import Moments, by_channel
from .layers import is_layer
from .prepare import Prepared
from .running import Session, Tensors, Workers
from .samples import Sample


@dataclass(frozen=True)
class Survey:
    moments: dict[str | None, Moments]
    """Of each tensor of floats that has a second axis, along that."""
    multiplies: dict[ir.Node, int]
    """Of each convolution and dense layer outside the branches, on the first sample."""


def survey(prepared: Prepared, samples: Sequence[Sample], workers: Workers) -> Survey:
    graph, found = prepared.model.graph, Survey({}, {})
    values = (*graph.inputs, *(y for node in graph for y in node.outputs))
    names = (x.name for x in values if x.name and prepared.constant(x) is None)
    session = Session(prepared.model, names)

    def add(named: tuple[str, np.ndarray]) -> None:
        name, x = named
        if isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.ndim > 1 and x.size:
            seen = found.moments.setdefault(name, Moments(x.shape[1]))
            if seen.channels == x.shape[1]:
                seen.add(by_channel(x, 1))

    for sample in workers.track("Weighing channels", samples):
        tensors = session.run(sample)
        workers.each(add, list(tensors.items()))
        for node in filter(is_layer, graph if sample is samples[0] else ()):
            found.multiplies[node] = _multiplies(node, tensors, prepared)
        del tensors
    return found


def _multiplies(node: ir.Node, tensors: Tensors, prepared: Prepared) -> int:
    x, w, y = (
        np.asarray(tensors.get(value.name or "", prepared.constant(value))).shape
        for value in (*node.inputs[:2], node.outputs[0])
        if value
    )
    if node.op_type.startswith("Conv"):
        return math.prod(y if node.op_type == "Conv" else x) * math.prod(w[1:])
    return math.prod(y) * math.prod(x[:1] if node.attributes.get_int("transA") else x[-1:])

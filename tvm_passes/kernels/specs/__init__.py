"""What a kernel computes, as frozen dataclasses. Nothing here imports TVM."""

from .array import BYTES, FLOATS, Array, Shape, widened
from .conv import Conv, FusedLayers
from .copy import Copy
from .dense import Dense
from .formula import Formula
from .number_types import NumberTypes, Quantized
from .pool import Axis, Pool
from .products import Attention, MatMul
from .recurrent import Recurrent
from .reductions import GlobalPool, InstanceNorm, InstanceNormGrad
from .resample import Resample
from .rows import RowNorm
from .shuffle import Shuffle
from .source import Pad, Remap, Source
from .view import View
from .window import Window

REDUCTIONS = GlobalPool, InstanceNorm, InstanceNormGrad
Reduction = GlobalPool | InstanceNorm | InstanceNormGrad | RowNorm
Spec = Attention | Conv | Copy | Dense | MatMul | Pool | Recurrent | Reduction | Resample | Shuffle


def number_type(spec: Spec | FusedLayers) -> str:
    """For people to read: the type of a kernel's input. Either kind of byte is "int8"."""
    if isinstance(spec, FusedLayers):
        return number_type(spec.first)
    if isinstance(spec, InstanceNormGrad | Recurrent):
        return ""
    if isinstance(spec, Conv | Dense):
        types = spec.types
        weights = types.stored_weights if types.stored_weights in FLOATS else "int8"
        narrow = f", {weights} weights" * types.has_narrow_weights
        return "int8" if spec.quantized else types.input + narrow
    read = max(spec.source.formula.tensors, key=lambda array: array.size).dtype
    return "int8" if read in BYTES else read

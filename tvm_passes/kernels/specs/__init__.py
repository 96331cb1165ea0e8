"""What a kernel computes, as frozen dataclasses. Nothing here imports TVM."""

from .array import FLOATS, Array, Shape, widened
from .conv import Conv, FusedLayers
from .copy import Copy
from .dense import Dense
from .formula import Formula
from .number_types import NumberTypes
from .pool import Axis, Pool
from .recurrent import Recurrent
from .reductions import GlobalPool, InstanceNorm, InstanceNormGrad
from .source import Pad, Remap, Source
from .window import Window

REDUCTIONS = GlobalPool, InstanceNorm, InstanceNormGrad
Spec = Conv | Copy | Dense | GlobalPool | InstanceNorm | InstanceNormGrad | Pool | Recurrent

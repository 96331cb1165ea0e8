"""What a kernel computes, as frozen dataclasses. Nothing here imports TVM."""

from .conv import Conv
from .copy import Copy
from .dense import Dense
from .pool import Pool
from .recurrent import Recurrent
from .reductions import GlobalPool, InstanceNorm, InstanceNormGrad

Spec = Conv | Copy | Dense | GlobalPool | InstanceNorm | InstanceNormGrad | Pool | Recurrent

"""Pools and instance norms of symbolic shape, as operators whose strategy is a TE schedule.

They are opaque. Fused with an add, they would get the strided buffers by which Relay broadcasts a
size that is 1 at run time, and no vector could be read whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relay, te
from tvm.relay.op import op as registry

from ..._tvm import tir
from ...kernels.backends import Backend
from ...kernels.registry import key_of, spec_of
from ...kernels.specs import FLOATS, Axis, Shape
from ...kernels.specs.array import Index
from ...kernels.specs.pool import POOL_DTYPES
from ...kernels.te import definitions, windows
from ...kernels.te.elements import plain, sizes
from ..graph import Current, Expr, dtype, ints, operator, padding
from ..graph import sizes as known_sizes
from ..lift import POOLS
from .layouts import spatial_letters
from .operators import register

KINDS = (*POOLS, "instance_norm")


@dataclass(frozen=True)
class _Pool:
    name = "pool"
    kind: str
    taps: Shape
    strides: Shape
    dilations: Shape
    pads: Shape
    ceil_mode: bool
    count_pads: bool

    def axis(self, i: int, size: Index) -> Axis:
        """Unlike ONNX's, Relay's `ceil_mode` keeps a window that starts in the pad at the end."""
        taps, stride, dilation = self.taps[i], self.strides[i], self.dilations[i]
        before, after = self.pads[i :: len(self.taps)]
        slack = before + after - (taps - 1) * dilation - 1 + (stride - 1) * self.ceil_mode
        return Axis(size, (size + slack) // stride + 1, taps, stride, dilation, before, after)

    def always_meets(self, i: int, size: int | None) -> bool:
        """Whether no window is all padding, to which Relay gives a value of its own."""
        axis = self.axis(i, size or 0)
        if size is not None:
            return axis.output > 0 and axis.always_meets
        overhang = axis.after + (axis.stride - 1) * self.ceil_mode
        starts = axis.before < (axis.taps if axis.dilation == 1 else 1)
        return starts and overhang <= (axis.taps - 1) * axis.dilation

    def output(self, i: int, size: Index) -> Index:
        return self.axis(i, size).output

    def compute(self, x: te.Tensor) -> te.Tensor:
        axes = [self.axis(i, plain(n)) for i, n in enumerate(sizes(x)[2:])]
        return windows.pool(x, self.kind, axes, self.count_pads)


@dataclass(frozen=True)
class _GlobalPool:
    name = "global_pool"
    kind: str

    def output(self, i: int, size: Index) -> Index:
        return 1

    def compute(self, x: te.Tensor) -> te.Tensor:
        return definitions.global_pool(x, self.kind, True)


@dataclass(frozen=True)
class _Norm:
    name = "norm"
    epsilon: float
    scale: bool
    center: bool

    def output(self, i: int, size: Index) -> Index:
        return size

    def compute(self, x: te.Tensor, scale: te.Tensor, bias: te.Tensor) -> te.Tensor:
        vectors = scale if self.scale else None, bias if self.center else None
        return definitions.instance_norm(x, *vectors, self.epsilon, str(x.dtype))[0]


_Layer = _Pool | _GlobalPool | _Norm
"""`output` gives the size of a spatial axis from the input's, and `compute` the TE compute."""


def layer_of(call: Expr) -> _Layer | None:
    """None unless a TE schedule serves the call, whose types are inferred."""
    if (name := operator(call)) not in KINDS:
        return None
    x, a, kind = call.args[0], call.attrs, "max" if "max" in name else "average"
    shape = known_sizes(x.checked_type) or ()
    dtypes, rank = POOL_DTYPES[kind] if name in POOLS else FLOATS, len(shape) - 2
    if None not in shape or 0 in shape or rank < 1 or dtype(x) not in dtypes:
        return None
    if name == "instance_norm":
        # Nothing would check at run time that the vectors are as long as the channels.
        fits = all(known_sizes(v.checked_type) == shape[1:2] != (None,) for v in call.args[1:])
        is_plain = fits and a.axis % len(shape) == 1
        return _Norm(float(a.epsilon), bool(a.scale), bool(a.center)) if is_plain else None
    if rank > 3 or a.layout != "NC" + spatial_letters(rank) or a.out_layout not in ("", a.layout):
        return None
    if not hasattr(a, "pool_size"):
        is_global = (known_sizes(call.checked_type) or ())[2:] == (1,) * rank
        return _GlobalPool(kind) if is_global else None
    pads = padding(call, rank)
    flags = bool(a.ceil_mode), bool(getattr(a, "count_include_pad", False))
    pool = _Pool(kind, ints(a.pool_size), ints(a.strides), ints(a.dilation), pads, *flags)
    return pool if all(pool.always_meets(i, n) for i, n in enumerate(shape[2:])) else None


def scheduled(call: relay.Call, layer: _Layer, current: Current) -> Expr:
    op = tvm.ir.Op.get(f"tvm_passes.te_{layer.name}")
    attrs = tvm.ir.make_node("DictAttrs", layer=key_of(layer))
    return relay.Call(op, [*map(current, call.args)], attrs, None, call.span)


def _type(types: Sequence[Any], attrs: Any) -> relay.TensorType | None:
    """None until the input's type is known."""
    if (shape := known_sizes(types[0])) is None:
        return None
    layer = spec_of(attrs["layer"])

    def output(i: int, n: int | None) -> int | None:
        return layer.output(i, n) if n is not None or isinstance(layer, _GlobalPool) else None

    spatial = (output(i, n) for i, n in enumerate(shape[2:]))
    result = [relay.Any() if n is None else n for n in (*shape[:2], *spatial)]
    return relay.TensorType(result, types[0].dtype)


def _shape(attrs: Any, shapes: Sequence[te.Tensor], _: Any) -> list[te.Tensor]:
    """The virtual machine runs this to allocate the result."""
    layer, given = spec_of(attrs["layer"]), shapes[0]

    def size(axis: Index) -> Index:
        chosen = given(axis)
        for i in range(2, int(given.shape[0])):
            output = tir.const(0, "int64") + layer.output(i - 2, given(i))
            chosen = tir.Select(axis.equal(i), output, chosen)
        return chosen

    return [te.compute(given.shape, size, name="shape")]


@tvm.target.override_native_generic_func("tvm_passes_te_strategy")
def _strategy(attrs: Any, inputs: Any, out_type: Any, target: tvm.target.Target) -> Any:
    strategy = registry.OpStrategy()
    strategy.add_implementation(
        lambda attrs, inputs, _: [spec_of(attrs["layer"]).compute(*inputs)],
        lambda attrs, outs, target: Backend.of(target).te_schedule(list(outs)).schedule,
        name="tvm_passes.te",
    )
    return strategy


for _kind in _Pool, _GlobalPool, _Norm:
    _name = f"tvm_passes.te_{_kind.name}"
    register(_name, 3 if _kind is _Norm else 1, (_name, _type), _strategy)
    registry.register_shape_func(_name, False, _shape)

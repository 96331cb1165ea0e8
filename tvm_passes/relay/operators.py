"""Our kernels as Relay operators.

Each is opaque, and its strategy hands the lowered body of a TensorIR kernel to `te.extern`. The
call's attributes name the kernel's spec.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relay, te
from tvm.relay.op import op as registry

from .._tvm import arguments
from ..kernels.backends import Backend
from ..kernels.registry import key_of
from ..kernels.registry import spec_of as kernel_spec
from ..kernels.specs import Spec
from .graph import Expr

KINDS = ("instance_norm", "max_pool", "average_pool", "global_max_pool", "global_average_pool")


def call(spec: Any, args: Sequence[Expr], span: Any, final: bool) -> Expr:
    """`spec` is a pool's or a norm's. Unless it is `final`, the call has yet to be planned."""
    key = key_of(spec)
    output = spec.source.array.like(spec.shape, spec.epilogue.dtype)
    attrs = tvm.ir.make_node(
        "DictAttrs", spec=key, shape=output.stored_shape, dtype=output.dtype, final=int(final)
    )
    op = tvm.ir.Op.get(f"tvm_passes.{spec.name}")
    return relay.Call(op, [relay.Tuple(args)], attrs, None, span)


def spec_of(call: relay.Call) -> Spec:
    return kernel_spec(call.attrs["spec"])


def _type(_: Any, attrs: Any) -> relay.TensorType:
    return relay.TensorType([int(n) for n in attrs["shape"]], str(attrs["dtype"]))


@tvm.target.override_native_generic_func("tvm_passes_strategy")
def _strategy(attrs: Any, inputs: Any, out_type: Any, target: tvm.target.Target) -> Any:
    def compute(attrs: Any, inputs: Sequence[te.Tensor], _: Any) -> list[te.Tensor]:
        func = Backend.of(target).kernel(kernel_spec(attrs["spec"])).func
        *buffers, output = arguments(func)
        # `te.extern` wants each buffer to have the very shape object of its tensor.
        views = [_view(buffer, x.shape) for buffer, x in zip(buffers, inputs, strict=True)]
        return [
            te.extern(
                output.shape,
                list(inputs),
                lambda *_: func.body,
                name="kernel",
                in_buffers=views,
                out_buffers=[output],
            )
        ]

    strategy = registry.OpStrategy()
    strategy.add_implementation(
        compute, lambda attrs, outs, target: te.create_schedule(outs[0].op), name="tvm_passes"
    )
    return strategy


def _view(buffer: Any, shape: Any) -> Any:
    return tvm.tir.decl_buffer(shape, buffer.dtype, buffer.name, buffer.data, elem_offset=0)


for _name in (f"tvm_passes.{kind}" for kind in KINDS):
    registry.register(_name)
    tvm.ir.Op.get(_name).set_num_inputs(1)
    tvm.ir.Op.get(_name).add_type_rel(_name, _type)
    registry.register_pattern(_name, registry.OpPattern.OPAQUE)
    registry.register_stateful(_name, False)
    registry.register_strategy(_name, _strategy)

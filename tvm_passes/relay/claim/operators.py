"""Our kernels as Relay operators.

Each is opaque, and its strategy hands the lowered body of a TensorIR kernel to `te.extern`. The
call's attributes name the kernel's spec and the device that its weights were packed for.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import tvm
from tvm import relay, te
from tvm.relay.op import op as registry

from ..._tvm import arguments
from ...kernels import registry as specs
from ...kernels.backends import Backend
from ...kernels.kernel import Kernel
from ...kernels.specs import Array, InstanceNorm
from ..graph import Expr, operator
from . import concat


@dataclass(frozen=True)
class _Planned:
    spec: Any
    backend: Backend

    def kernel(self) -> Kernel:
        is_concat = isinstance(self.spec, concat.InPlace)
        return (
            concat.kernel(self.spec, self.backend) if is_concat else self.backend.kernel(self.spec)
        )


def call(
    spec: Any, backend: Backend, args: Sequence[Expr], span: Any = None, name: str = ""
) -> relay.Call:
    """`name` is for a profile. By default it is the kernel's own."""
    kernel = (planned := _Planned(spec, backend)).kernel()
    return _call(name or kernel.name, planned, kernel.output, args, span, final=True)


def links_constants(module: tvm.IRModule) -> bool:
    """Whether the build puts weights in the library's code. The AOT executor always does."""
    executor = module.attrs.get("executor") if module.attrs else None
    return bool(executor and (executor.name == "aot" or dict(executor.attrs).get("link-params")))


def with_constants_inside(call: relay.Call) -> relay.Call:
    """Linked weights are aligned to 16 bytes only, and a function takes its arguments for 64."""
    pairs = list(zip(call.op.params, call.args, strict=True))
    constants = {param: x for param, x in pairs if isinstance(x, relay.Constant)}
    function = relay.Function(
        [param for param, _ in pairs if param not in constants],
        relay.bind(call.op.body, constants),
        attrs=call.op.attrs,
    )
    return relay.Call(function, [x for param, x in pairs if param not in constants], span=call.span)


def unplanned_norm(spec: InstanceNorm, backend: Backend, args: Sequence[Expr], span: Any) -> Expr:
    """It can be built as it is, but has yet to get its layout and its epilogue."""
    return _call(spec.name, _Planned(spec, backend), spec.source.array, args, span, final=False)


def unplanned_spec(expr: Expr) -> InstanceNorm | None:
    """The spec, if `expr` is what `unplanned_norm` made."""
    if not isinstance(expr, relay.Call) or not isinstance(expr.op, relay.Function):
        return None
    if operator(body := expr.op.body) != f"tvm_passes.{InstanceNorm.name}" or body.attrs["final"]:
        return None
    spec: InstanceNorm = specs.spec_of(body.attrs["spec"]).spec
    return spec


def _call(
    name: str, planned: _Planned, y: Array, args: Sequence[Expr], span: Any, final: bool
) -> relay.Call:
    """An operator has a fixed number of arguments, so it takes a tuple. That is made inside a
    primitive function, because the AOT executor passes garbage for a model's input in a tuple."""
    fields = {"spec": specs.key_of(planned), "shape": y.stored_shape, "dtype": y.dtype}
    attrs = tvm.ir.make_node("DictAttrs", **fields, final=int(final))
    params = [relay.var(f"p{i}", None) for i in range(len(args))]
    body = relay.Call(_operator(f"tvm_passes.{name}"), [relay.Tuple(params)], attrs)
    function = relay.Function(params, body).with_attr("Primitive", tvm.tir.IntImm("int32", 1))
    return relay.Call(function, list(args), span=span)


def _type(_: Any, attrs: Any) -> relay.TensorType:
    return relay.TensorType([int(n) for n in attrs["shape"]], str(attrs["dtype"]))


@tvm.target.override_native_generic_func("tvm_passes_strategy")
def _strategy(attrs: Any, inputs: Any, out_type: Any, target: tvm.target.Target) -> Any:
    def compute(attrs: Any, inputs: Sequence[te.Tensor], _: Any) -> list[te.Tensor]:
        func = specs.spec_of(attrs["spec"]).kernel().func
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


@cache
def _operator(name: str) -> tvm.ir.Op:
    """One for each kind of kernel, so that a profile of the build says what each function is."""
    return register(name, 1, (name, _type), _strategy)


def register(
    name: str,
    inputs: int,
    type_relation: tuple[Any, ...],
    strategy: Any,
    pattern: int = registry.OpPattern.OPAQUE,
) -> tvm.ir.Op:
    """A new operator with no state. `type_relation` is a name and, unless it is one of Relay's
    own, a function."""
    registry.register(name)
    (op := tvm.ir.Op.get(name)).set_num_inputs(inputs)
    op.add_type_rel(*type_relation)
    registry.register_pattern(name, pattern)
    registry.register_stateful(name, False)
    registry.register_strategy(name, strategy)
    return op

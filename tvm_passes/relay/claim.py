"""Replace pools and instance norms, with their epilogues, by calls to our kernels."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import tvm
from tvm import relay

from ..kernels.backends import Backend
from ..kernels.specs.array import FLOATS, Array
from ..kernels.specs.formula import Formula, read_formula
from ..kernels.specs.pool import adaptive_axes, pool_spec, sliding_axes
from ..kernels.specs.reductions import InstanceNorm
from ..kernels.specs.source import Source
from ..kernels.specs.window import Window
from . import operators
from .epilogue import epilogue, is_static, term
from .graph import (
    Current,
    Expr,
    Graph,
    dtype,
    functions,
    ints,
    operator,
    rewritten,
    sizes,
    to_relay,
    typed,
    with_functions,
)
from .lift import POOLS

_LAYOUT = re.compile(r"N(?:C(?P<plane>D?H?W)(?:(?P<block>\d+)c)?|(?P<last>D?H?W)C)")
_NORM = "tvm_passes.instance_norm"


@dataclass(frozen=True, eq=False)
class _Anchor:
    """A call that a kernel can compute."""

    input: Array
    spec: Callable[[Source, Formula], operators.Spec]
    args: Callable[[Current], list[Expr]]
    """The input, and then any that the kernel takes as they are."""


def _shape(expr: Expr) -> tuple[int, ...]:
    return ints(expr.checked_type.shape)


def _array(shape: tuple[int, ...], kind: str, layout: str, backend: Backend) -> Array | None:
    """What a tensor of a Relay layout is to a kernel."""
    if not (found := _LAYOUT.fullmatch(layout)):
        return None
    if found["last"]:
        return backend.channels_last((shape[0], shape[-1], *shape[1:-1]), kind)
    if not found["block"]:
        return Array(shape, kind)
    channels = shape[1] * shape[-1]
    return Array((shape[0], channels, *shape[2:-1]), kind, shape[-1]) if shape[-1] > 1 else None


def _pool(call: relay.Call, backend: Backend) -> _Anchor | None:
    x, a, kind = call.args[0], call.attrs, "max" if "max" in operator(call) else "average"
    dtypes = (*FLOATS, "int8", "uint8") if kind == "max" else FLOATS
    if not is_static(x, dtypes) or not is_static(call, dtypes):
        return None
    source, result = (_array(_shape(y), dtype(y), str(a.layout), backend) for y in (x, call))
    if not source or not result or str(a.out_layout) not in ("", str(a.layout)):
        return None
    plane, output = source.shape[2:], result.shape[2:]
    if hasattr(a, "pool_size"):
        rank, pads = len(plane), ints(a.padding)
        pads = pads * (2 * rank // len(pads))
        geometry = ints(a.pool_size), ints(a.strides), ints(a.dilation)
        axes = sliding_axes(plane, Window(*geometry, pads[:rank], pads[rank:], output))
    else:
        axes = adaptive_axes(plane, output)
    # Relay gives a window with no cell in it a value of its own.
    if not all(axis.always_meets for axis in axes):
        return None
    count_pads = bool(getattr(a, "count_include_pad", False))
    return _Anchor(
        source,
        lambda source, formula: pool_spec(source, kind, axes, formula, count_pads),
        lambda current: [current(x)],
    )


def _instance_norm(call: relay.Call, backend: Backend) -> _Anchor | None:
    (x, gamma, beta), a = call.args, call.attrs
    if not all(map(is_static, call.args)) or (rank := len(shape := _shape(x))) < 3:
        return None
    if (axis := a.axis % rank) not in (1, rank - 1):
        return None
    source = Array(shape, dtype(x))
    if axis > 1:
        source = backend.channels_last((shape[0], shape[-1], *shape[1:-1]), dtype(x))
    scale, bias = (Array(_shape(vector), dtype(vector)) for vector in (gamma, beta))

    def args(current: Current) -> list[Expr]:
        return [
            current(x),
            current(gamma) if a.scale else to_relay(np.ones(scale.shape, scale.dtype)),
            current(beta) if a.center else to_relay(np.zeros(bias.shape, bias.dtype)),
        ]

    return _Anchor(source, lambda s, f: InstanceNorm(s, scale, bias, float(a.epsilon), f), args)


def _claimed_norm(call: relay.Call, _: Backend) -> _Anchor | None:
    """One that was claimed early, and has yet to get its layout and epilogue."""
    spec = operators.spec_of(call)
    if not isinstance(spec, InstanceNorm) or call.attrs["final"]:
        return None
    return _Anchor(
        spec.source.array,
        lambda source, formula: replace(spec, source=source, epilogue=formula),
        lambda current: list(current(call.args[0]).fields),
    )


def claim_norms(module: tvm.IRModule, backend: Backend) -> tvm.IRModule:
    """Before `SimplifyInference`, which would take them apart."""
    return _claim(module, backend, {"instance_norm": _instance_norm}, final=False)


def claim_all(module: tvm.IRModule, backend: Backend) -> tvm.IRModule:
    """Before `FuseOps`. Any earlier, an opaque operator would keep Relay from choosing layouts."""
    return _claim(
        module, backend, {**dict.fromkeys(POOLS, _pool), _NORM: _claimed_norm}, final=True
    )


def left_to_tvm(module: tvm.IRModule, backend: Backend | None) -> tuple[str, ...]:
    """A warning, if a typed module has pools or norms that get no kernel for a reason so plain."""
    names = [
        graph.name(call)
        for _, graph in functions(module)
        for call in graph.inputs
        if operator(call) in (*POOLS, "instance_norm")
        and (backend is None or None in (sizes(call.checked_type) or ()))
    ]
    cause = (
        "their shapes are symbolic" if backend else "the build has not just one llvm or cuda target"
    )
    count = f"{len(names)}, the first being {names[0]!r}" if names else ""
    return (f"pools and instance norms ({count}) are left to TVM: {cause}",) if names else ()


def _claim(
    module: tvm.IRModule,
    backend: Backend,
    readers: dict[str, Callable[[relay.Call, Backend], _Anchor | None]],
    final: bool,
) -> tvm.IRModule:
    if not any(operator(expr) in readers for _, g in functions(module) for expr in g.inputs):
        return module
    module, changed = typed(module), {}
    for name, graph in functions(module):
        new: dict[Expr, Callable[[Current], Expr]] = {}
        taken: set[Expr] = set()
        for call in reversed(graph.inputs):
            reader = None if graph.is_fixed(call) else readers.get(operator(call))
            if reader and (anchor := reader(call, backend)):
                can_read = partial(_can_read, anchor.input, len(_shape(call)))
                members = epilogue(graph, call, can_read, taken) if final else []
                taken.update([call, *members])
                new[[call, *members][-1]] = partial(_call, graph, call, anchor, members, final)
        if new:
            copies = (x for x in graph.inputs if operator(x) == "layout_transform")
            new |= {copy: partial(_unless_undone, copy) for copy in copies}
            changed[name] = rewritten(graph.function, new, taken)
    return with_functions(module, changed)


def _operand(like: Array, rank: int, expr: Expr) -> Array | None:
    """An operand that Relay broadcasts to a tensor of `rank` axes, in the layout of `like`."""
    shape = (1,) * (rank - len(_shape(expr))) + _shape(expr)
    if like.last:
        return replace(like, shape=(shape[0], shape[-1], *shape[1:-1]), dtype=dtype(expr))
    if like.block == 1:
        return Array(shape, dtype(expr))
    if (channels := shape[1] * shape[-1]) not in (1, like.shape[1]):
        return None
    return Array((shape[0], channels, *shape[2:-1]), dtype(expr), shape[-1])


def _can_read(like: Array, rank: int, expr: Expr) -> bool:
    return _operand(like, rank, expr) is not None


def _unblocked_from(expr: Expr, plain: Array) -> tuple[Expr, Array]:
    """The blocked tensor that `expr` is a plain copy of, or else `expr` itself."""
    if operator(expr) == "layout_transform" and plain.block == 1 and not plain.last:
        found = _LAYOUT.fullmatch(str(expr.attrs.src_layout))
        is_blocked = found and found["block"] and int(found["block"]) > 1
        if found and is_blocked and expr.attrs.dst_layout == f"NC{found['plane']}":
            return expr.args[0], replace(plain, block=int(found["block"]))
    return expr, plain


def _unless_undone(copy: relay.Call, current: Current) -> Expr:
    x, a = current(copy.args[0]), copy.attrs
    is_copy = operator(x) == "layout_transform"
    if is_copy and (x.attrs.src_layout, x.attrs.dst_layout) == (a.dst_layout, a.src_layout):
        return x.args[0]
    return relay.Call(copy.op, [x], a, None, copy.span)


def _call(
    graph: Graph,
    call: relay.Call,
    anchor: _Anchor,
    members: list[Expr],
    final: bool,
    current: Current,
) -> Expr:
    x, *vectors = anchor.args(current)
    stored, source = _unblocked_from(x, anchor.input)

    def operand(expr: Expr) -> tuple[Expr, Array]:
        array = _operand(anchor.input, len(_shape(call)), expr)
        assert array is not None
        if array.stored_shape == _shape(expr):
            return _unblocked_from(current(expr), array)
        if (known := graph.constant(expr)) is not None:
            return to_relay(known.reshape(array.stored_shape)), array
        return relay.reshape(current(expr), array.stored_shape), array

    terms = {member: term(graph, member) for member in members}
    formula, extras = read_formula([call, *members][-1], terms, call, dtype, operand)
    spec = anchor.spec(Source.of(source), formula)
    y = operators.call(spec, [stored, *vectors, *extras], call.span, final)
    # Relay fuses the copy with what follows, which is often a copy back.
    return y if stored is x else relay.layout_transform(y, x.attrs.src_layout, x.attrs.dst_layout)

"""Fuse and schedule every TIR function that is not one of our kernels."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import filterfalse, groupby

import numpy as np
import tvm
from tvm import relax, topi

from ..._tvm import PrimFunc, keeping_errors, tir
from ..._tvm.nodes import contains, map_nodes, nodes_of, operator
from ...kernels import registry
from ...kernels.backends import Backend
from ...kernels.cuda import suppression
from ...kernels.cuda.builder import unless_empty
from ...kernels.cuda.gpu import Gpu
from ...kernels.te import calls
from ...kernels.tir.open_sizes import BOUNDS
from ...kernels.tir.suppression import STAGE
from ..constants import to_relax
from ..graph import Graph, module_pass, own_functions, rule_pass, tidied, with_defaults
from .origins import Origins

KERNEL = "tvm_passes.kernel"
"""An attribute of a plain function: the key of the spec of a kernel that computes the same or,
for symbolic shapes, of the TE computes that it was made from."""
_BINARY = (
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "power"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "floor_divide", "floor_mod", "mod"),
)
_OPAQUE = 8
"""The pattern of a function that is fused with no other."""
_FOLDED = ("add", "subtract", "multiply", "divide")


def keep_scalars() -> tvm.transform.Pass:
    """TVM writes a scalar constant into a kernel as a literal. It then takes `x * 0` for 0 even if
    `x` is NaN, refuses `x / 0`, logs a warning about `x ** 3`, and cannot write every integer.
    Those constants become vectors of one."""
    return rule_pass("KeepScalars", _with_vectors)


def _with_vectors(graph: Graph, var: relax.Var) -> relax.Expr | None:
    if not (call := graph.call(var, *_BINARY)):
        return None

    def is_unsafe(x: np.ndarray | None) -> bool:
        if x is None or x.ndim:
            return False
        if "float" in x.dtype.name:
            return bool(x >= 3 if call.name == "power" else x == 0 and call.name in _FOLDED)
        return abs(int(x)) >= 1 << 31

    known = [*map(graph.constant, call.args)]
    if not any(map(is_unsafe, known)):
        return None
    pairs = zip(call.args, known, strict=True)
    args = [to_relax(x.ravel()) if x is not None and is_unsafe(x) else arg for arg, x in pairs]
    y = relax.Call(call.op, args)
    return y if var.ty.ndim else relax.op.reshape(y, ())


def scan_by_rows() -> tvm.transform.Pass:
    """A cumulative sum or product as on a CPU, so that a GPU gives each row a thread.

    TVM's own for a GPU fails past 65,535 rows, and is right only while a warp's threads keep in
    step, which CUDA does not promise.
    """

    def transform(module: tvm.IRModule) -> tvm.IRModule:
        builder = relax.BlockBuilder(module)

        def by_rows(call: relax.Call) -> relax.Expr:
            if (name := operator(call)) not in ("cumsum", "cumprod"):
                return call
            axis, dtype, exclusive = call.attrs.axis, call.attrs.dtype, call.attrs.exclusive
            scan = builder.call_te(getattr(topi, name), call.args[0], axis, dtype, exclusive)
            return builder.normalize(scan)

        changed = {name: map_nodes(f, relax.Call, by_rows) for name, f in own_functions(module)}
        return tidied(builder.get(), changed)

    return module_pass("ScanByRows", transform)


def fuse_ops(origins: Origins) -> tvm.transform.Pass:
    """TVM's default of 256 operators to a fusion makes expressions too deep to rewrite."""

    def transform(module: tvm.IRModule) -> tvm.IRModule:
        if any(BOUNDS in function.attrs for _, function in own_functions(module)):
            module = tir.transform.prim_func_pass(_alone_with_formulas, opt_level=0)(module)
        module = _apart_at_new_sizes(module)
        with with_defaults({"relax.FuseOps.max_depth": 32}):
            fused = relax.transform.FuseOps(fuse_opt_level=1)(module)
        origins.note_fusion(module, fused)
        return fused

    return module_pass("FuseOps", transform)


def _alone_with_formulas(func: PrimFunc, *_: object) -> PrimFunc:
    """Fusion compares shapes by their spelling, and fails on `2 + n` against `n + 2`."""
    sizes = (n for param in filter(tir.is_buffer_var, func.params) for n in param.shape)
    is_simple = all(isinstance(n, tir.IntImm | tir.Var) for n in sizes)
    return func if is_simple else func.with_attr("op_pattern", _OPAQUE)


def _apart_at_new_sizes(module: tvm.IRModule) -> tvm.IRModule:
    """End a dataflow block at each match_cast, or fusion may move a size's use before it."""
    plain: dict[relax.Var, relax.Var] = {}

    def outliving(var: relax.Var) -> relax.Var:
        return plain.setdefault(var, relax.Var(var.name, var.ty))

    def split(body: relax.SeqExpr) -> relax.SeqExpr:
        blocks = [
            (relax.BindingBlock if is_cast else type(block))(list(run))
            for block in body.blocks
            for is_cast, run in groupby(block.bindings, lambda b: isinstance(b, relax.MatchCast))
        ]
        return relax.SeqExpr(blocks, body.body)

    changed = {
        name: map_nodes(map_nodes(function, relax.DataflowVar, outliving), relax.SeqExpr, split)
        for name, function in own_functions(module)
        if contains(function, relax.MatchCast)
    }
    return relax.transform.CanonicalizeBindings()(tidied(module, changed)) if changed else module


def has_schedule(func: PrimFunc) -> bool:
    """Whether `schedule_rest` does better for it than the fallback."""
    return KERNEL in func.attrs or bool(func.attrs.get("tirx.is_scheduled"))


def schedule_rest(backend: Backend) -> tvm.transform.Pass:
    @keeping_errors()
    def transform(func: PrimFunc, *_: object) -> PrimFunc:
        if isinstance(backend.device, Gpu) or not has_schedule(func):
            func = _anonymous(func)
        if STAGE in func.attrs and isinstance(backend.device, Gpu):
            return suppression.in_place_of(func, backend.device)
        if isinstance(spec := registry.spec_of(func.attrs.get(KERNEL)), calls.Computes):
            scheduled = backend.te_schedule(spec.arguments).function()
            return unless_empty(scheduled.without_attr("global_symbol"))
        if spec:
            return calls.in_place_of(func, backend.kernel(spec).func)
        return func if has_schedule(func) else backend.fallback(func)

    return tvm.tirx.transform.prim_func_pass(transform, opt_level=0, name="tvm_passes.ScheduleRest")


def _anonymous(func: PrimFunc) -> PrimFunc:
    """TVM names arguments and scratch after a model's values, and would write those names into
    source code. The sizes come last, since a buffer with a new size is another variable."""

    def renamed(func: PrimFunc, variables: Iterable[tir.Var], stem: str) -> PrimFunc:
        names = {x: tir.Var(f"{stem}{i}", x.ty) for i, x in enumerate(dict.fromkeys(variables))}
        return map_nodes(func, tir.Var, lambda var: names.get(var, var))

    func = renamed(func, filter(tir.is_buffer_var, nodes_of(func, tir.Var)), "value")
    return renamed(func, filterfalse(tir.is_buffer_var, func.params), "size")

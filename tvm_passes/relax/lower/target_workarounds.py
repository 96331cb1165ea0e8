"""Keep kernels clear of what TVM gets wrong on RISC-V and on 32-bit Arm."""

from __future__ import annotations

import tvm
from tvm.target import Target, codegen

from ..._tvm import Expr, PrimFunc, dtype_of, keeping_errors, tir
from ..._tvm.nodes import Call, Load, contains, map_nodes, operator
from ...errors import Error
from ...kernels.tir import functions as fn

_IS_32_BIT_ARM = "v4t"


def work_around_faults(target: Target) -> tvm.transform.Pass:
    features = set(map(str, codegen.llvm_get_cpu_features(target)))
    lacking = _lacking_for_float16(str(target.attrs.get("mtriple", "")), features)

    @keeping_errors()
    def transform(func: PrimFunc, *_: object) -> PrimFunc:
        if lacking and contains(func, (Load, tir.Cast, tir.FloatImm), _is_float16):
            raise Error(
                f"TVM computes float16 wrongly on this CPU without {' and '.join(lacking)}: "
                "convert the model to float32 or, if the CPU has them, add them to the profile's "
                "features"
            )
        if _IS_32_BIT_ARM in features:
            func = map_nodes(func, Call, _by_comparing)
        return func.with_attr("target", _fixed_vectors(target)) if "v" in features else func

    return tvm.tirx.transform.prim_func_pass(transform, opt_level=0, name="tvm_passes.FitToTarget")


def _by_comparing(call: Expr) -> Expr:
    """LLVM aborts on its own maximum and minimum of float64."""
    if operator(call) != "call_llvm_pure_intrin" or dtype_of(call) != "float64":
        return call
    name = codegen.llvm_get_intrinsic_name(call.args[0].value)
    if not (choose := {"llvm.maximum": fn.maximum, "llvm.minimum": fn.minimum}.get(name)):
        return call
    return fn.let(call.args[-2], lambda a: fn.let(call.args[-1], lambda b: choose(a, b)))


def _is_float16(expr: Expr) -> bool:
    return dtype_of(expr).startswith("float16")


def _lacking_for_float16(triple: str, features: set[str]) -> list[str]:
    """Without instructions that convert, TVM calls helpers of its own with the wrong registers."""
    needed = []
    if triple.startswith("riscv"):
        needed = ["zfhmin", "zvfhmin"] if "zve32f" in features else ["zfhmin"]
    elif _IS_32_BIT_ARM in features:
        needed = ["fp16"]
    return [f"+{feature}" for feature in needed if feature not in features]


def _fixed_vectors(target: Target) -> Target:
    """What a kernel is lowered for. Its code is still generated for `target`.

    Seeing RISC-V's "v", TVM makes some loops' vectors scalable and masked. Such a tile leaves the
    registers, and a loop that mixes them with fixed ones fails to compile.
    """
    features = [*target.attrs.get("mattr", ()), "-v"]
    return Target(dict(target.export()) | {"mattr": features}).with_host(target)

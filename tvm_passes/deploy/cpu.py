"""What this CPU can run, and what a target's code needs."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tvm.target import Target, codegen

from .._tvm.codegen import host_features
from ..errors import Error

_EMITTED = re.compile(
    r"s?sse[\d.]+a?|avx.*|fma4?|f16c|bmi2?|lzcnt|popcnt|movbe|adx|gfni|xop|tbm"
    r"|egpr|ndd|ppx|push2pop2|ccmp|nf|cf|zu|neon|sve2?|dotprod|i8mm|fullfp16|v|zv?fh(min)?|zb[abs]"
)
"""Instruction sets that LLVM may use unasked. Its other features are tuning or system ones."""
_FAMILIES = (
    (r"(arm|thumb)(v[4-9][a-z]*)?", "arm"),
    (r"arm64", "aarch64"),
    (r"amd64", "x86_64"),
    (r"i[3-6]86", "i386"),
)


def host(target: Target) -> Target:
    """The CPU of a target, which for a GPU is the one beside it."""
    return target if target.kind.name == "llvm" else target.host or Target("llvm")


def triple(target: Target) -> str:
    return str(host(target).attrs.get("mtriple", codegen.llvm_get_system_triple()))


def architecture(target: Target) -> str:
    return triple(target).partition("-")[0]


def family(triple: str) -> str:
    """LLVM's back end for a triple: "arm" for "armv7l-linux-gnueabihf"."""
    arch = triple.partition("-")[0]
    return next((name for pattern, name in _FAMILIES if re.fullmatch(pattern, arch)), arch)


def is_android(triple: str) -> bool:
    return "android" in triple


def features(target: Target) -> list[str]:
    present = codegen.llvm_get_cpu_features(host(target))
    return sorted(str(f) for f in present if _EMITTED.fullmatch(f))


def lacking(needed: Iterable[str]) -> list[str]:
    return [feature for feature in needed if not host_features().get(feature, True)]


def check_runs_here(arch: str, needed: Iterable[str]) -> None:
    if arch != (here := architecture(Target("llvm"))):
        raise Error(f"the model was compiled for {arch}, and this machine is {here}")
    if missing := lacking(needed):
        raise Error(f"the model needs CPU features that this machine lacks: {', '.join(missing)}")


def runs_here(target: Target) -> bool:
    same = architecture(target) == architecture(Target("llvm")) and not is_android(triple(target))
    return same and not lacking(features(target))

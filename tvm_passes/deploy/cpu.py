"""A target's CPU, and what its code needs."""

from __future__ import annotations

from tvm.target import Target, codegen

from . import this_cpu
from .instruction_sets import FLAGS
from .this_cpu import canonical, family


def host(target: Target) -> Target:
    """The CPU of a target, which for a GPU is the one beside it."""
    return target if target.kind.name == "llvm" else target.host or Target("llvm")


def triple(target: Target) -> str:
    return canonical(str(host(target).attrs.get("mtriple", codegen.llvm_get_system_triple())))


def architecture(target: Target) -> str:
    return triple(target).partition("-")[0]


def is_android(triple: str) -> bool:
    return "android" in triple


def features(target: Target) -> list[str]:
    """The instruction sets that the target's code may use."""
    present = map(str, codegen.llvm_get_cpu_features(host(target)))
    return sorted(FLAGS.get(family(triple(target)), {}).keys() & present)


def is_this_system(target: Target) -> bool:
    """Whether its code is for this machine's architecture, and not for Android."""
    same = family(triple(target)) == family(this_cpu.architecture())
    return same and not is_android(triple(target))


def runs_here(target: Target) -> bool:
    return is_this_system(target) and not this_cpu.lacking(features(target))

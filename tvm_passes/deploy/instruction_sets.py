"""The instruction sets that compiled code may use, and where a machine reports each of them.

They have LLVM's names, and are those that LLVM may use unasked. Its other features are for tuning,
for the system, or for atomics and intrinsics that no kernel has. A CPU may well lack those: LLVM
gives every Cortex-A72 "aes", which a Raspberry Pi 4's does not have.
"""

from __future__ import annotations

import ctypes
import platform
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Flag:
    word: str
    """The number that holds the flag, as an expression in a bundle's `cpu.h.in`."""
    mask: int
    """The CPU has the instruction set if any of these bits is set."""
    since: tuple[int, int] | None = None
    """The first Linux to set the flag, if an earlier one runs the instructions all the same."""
    state: int = 0
    """On x86, the bits of XCR0 that say that the system saves the instruction set's registers."""


def _flags(
    word: str, bits: dict[str, int], since: tuple[int, int] | None = None
) -> dict[str, Flag]:
    return {name: Flag(word, 1 << bit, since) for name, bit in bits.items()}


_HWCAP, _HWCAP2, _HWPROBE = "getauxval(AT_HWCAP)", "getauxval(AT_HWCAP2)", "hwprobe()"
_GLIBC_LEAVES = {"1, 0": 0, "7, 0": 1, "0x80000001, 0": 2, "7, 1": 6}
"""Their numbers in <sys/platform/x86.h>."""

# The bits are those of the compilers' <cpuid.h>. Whatever uses the wider registers implies "avx" or
# "avx512f", so only those two ask for the registers to be saved.
_X86 = {
    **_flags("cpuid(1, 0, EDX)", {"sse2": 26}),
    **_flags("cpuid(1, 0, ECX)", {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20}),
    **_flags("cpuid(1, 0, ECX)", {"movbe": 22, "popcnt": 23, "f16c": 29}),
    "avx": Flag("cpuid(1, 0, ECX)", 1 << 28, state=0x6),
    "avx512f": Flag("cpuid(7, 0, EBX)", 1 << 16, state=0xE6),
    **_flags("cpuid(7, 0, EBX)", {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512dq": 17, "adx": 19}),
    **_flags(
        "cpuid(7, 0, EBX)", {"avx512ifma": 21, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31}
    ),
    **_flags("cpuid(7, 0, ECX)", {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11}),
    **_flags("cpuid(7, 0, ECX)", {"avx512bitalg": 12, "avx512vpopcntdq": 14}),
    **_flags("cpuid(7, 0, EDX)", {"avx512vp2intersect": 8, "avx512fp16": 23}),
    **_flags("cpuid(7, 1, EAX)", {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23}),
    **_flags("cpuid(7, 1, EDX)", {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10}),
    **_flags("cpuid(7, 1, EDX)", {"avx10.1": 19}),
    "avx10.2": Flag("cpuid(0x24, 0, EBX)", 0xFE),  # The low byte is the version.
    **dict.fromkeys(
        ("egpr", "ndd", "ppx", "push2pop2", "ccmp", "nf", "cf", "zu"),  # The parts of APX.
        Flag("cpuid(7, 1, EDX)", 1 << 21, state=1 << 19),
    ),
    **_flags("cpuid(0x80000001, 0, ECX)", {"lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16}),
    **_flags("cpuid(0x80000001, 0, ECX)", {"tbm": 21}),
}
# From here on, the bits are those of Linux's <asm/hwcap.h> and <asm/hwprobe.h>.
_AARCH64 = {
    **_flags(_HWCAP, {"neon": 1, "fullfp16": 9, "sve": 22}),
    **_flags(_HWCAP, {"complxnum": 14}, since=(4, 12)),
    **_flags(_HWCAP, {"sha3": 17, "dotprod": 20}, since=(4, 15)),
    **_flags(_HWCAP, {"fp16fml": 23}, since=(4, 16)),
    **_flags(_HWCAP2, {"mops": 43}),
    **_flags(_HWCAP2, {"sve2": 1}, since=(5, 2)),
    **_flags(_HWCAP2, {"fptoint": 8}, since=(5, 4)),
    **_flags(_HWCAP2, {"i8mm": 13, "bf16": 14}, since=(5, 6)),
    **_flags(_HWCAP2, {"cssc": 34}, since=(6, 2)),
    **_flags(_HWCAP2, {"faminmax": 50}, since=(6, 9)),
}
_ARM = {
    **_flags(_HWCAP, {"vfp2": 6, "neon": 12, "vfp3": 13, "vfp4": 16, "hwdiv-arm": 17, "hwdiv": 18}),
    **_flags(_HWCAP, {"fullfp16": 22, "dotprod": 24, "fp16fml": 25}, since=(6, 3)),
    **_flags(_HWCAP, {"bf16": 26, "i8mm": 27}, since=(6, 3)),
    # Armv8's new float instructions have no flag, so this one, which came with them, stands in.
    **_flags(_HWCAP2, {"crc": 4}, since=(3, 15)),
}
_RISCV = {
    **_flags(_HWCAP, {"c": 2, "v": 21}),
    **_flags(_HWPROBE, {"zba": 3, "zbb": 4, "zbs": 5}, since=(6, 5)),
    **_flags(_HWPROBE, {"zbkb": 8, "zvbb": 17, "zfh": 27, "zvfh": 30}, since=(6, 8)),
    **_flags(_HWPROBE, {"zfa": 32, "zicond": 35}, since=(6, 8)),
    **_flags(_HWPROBE, {"zcb": 44}, since=(6, 11)),
    # Linux may report an extension and not its subset.
    "zvkb": Flag(_HWPROBE, 1 << 19 | 1 << 17, since=(6, 8)),
    "zfhmin": Flag(_HWPROBE, 1 << 28 | 1 << 27, since=(6, 8)),
    "zvfhmin": Flag(_HWPROBE, 1 << 31 | 1 << 30, since=(6, 8)),
    "zve32f": Flag(_HWPROBE, 1 << 38 | 1 << 2, since=(6, 11)),
    # Code for longer vectors than the CPU's raises no signal: its results are wrong.
    **_flags("vector_lengths()", {f"zvl{1 << bit}b": bit for bit in range(8, 17)}),
}
FLAGS = {"x86_64": _X86, "i386": _X86, "aarch64": _AARCH64, "arm": _ARM, "riscv64": _RISCV}
"""By `cpu.family`."""


def reported_by_linux(family: str) -> dict[str, bool]:
    """Whether this Arm or RISC-V machine has each instruction set that its kernel knows of."""
    words = _words(family)
    release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    return {
        name: bool(words[flag.word] & flag.mask)
        for name, flag in FLAGS[family].items()
        if flag.word in words and release >= (flag.since or ())
    }


def _words(family: str) -> dict[str, int]:
    libc = ctypes.CDLL(None)
    libc.getauxval.argtypes, libc.getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    words = {_HWCAP: libc.getauxval(16), _HWCAP2: libc.getauxval(26)}
    if family == "riscv64":
        # riscv_hwprobe, for the key IMA_EXT_0 on all CPUs.
        pair, zero = (ctypes.c_uint64 * 2)(4, 0), ctypes.c_long(0)
        if libc.syscall(ctypes.c_long(258), pair, ctypes.c_long(1), zero, zero, zero) == 0:
            words[_HWPROBE] = pair[1]
    return words


def usable_on_x86() -> set[str]:
    """The instruction sets that glibc, from 2.33 on, shows this CPU to have. It may have more."""
    if not (leaf := getattr(ctypes.CDLL(None), "__x86_get_cpuid_feature_leaf", None)):
        return set()
    # A leaf is what CPUID gave, and then the same less what the system has not enabled.
    leaf.restype = ctypes.POINTER(ctypes.c_uint32 * 4 * 2)
    words = {
        f"cpuid({name}, {register})": [half[i] for half in leaf(number).contents]
        for name, number in _GLIBC_LEAVES.items()
        for i, register in enumerate(("EAX", "EBX", "ECX", "EDX"))
    }
    return {
        name
        for name, flag in _X86.items()
        if words.get(flag.word, (0, 0))[bool(flag.state)] & flag.mask
    }

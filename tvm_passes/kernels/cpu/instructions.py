"""The multiply-add instructions of each family of CPUs. A row is for vectors of one width."""

from functools import partial

from ..instruction import Instruction as Row

_F32, _F16 = (("float32", "float32"), "float32"), (("float16", "float16"), "float16")
_S16, _S8 = (("int16", "int16"), "int32"), (("int8", "int8"), "int32")
_U8_S8 = ("uint8", "int8"), "int32"

_vpmaddwd = partial(Row, terms=2, form="adding", cycles=0.66, latency=1, temporaries=1)
_vpmaddubsw = partial(
    Row, terms=4, form="flipped", cycles=1.15, latency=1, temporaries=2, weight_registers=2
)
_of_pairs = partial(Row, terms=2, cycles=0.6, temporaries=2)

X86 = (
    Row("vfmadd", "fma", *_F32, 8),
    Row("vfmadd", "avx512f", *_F32, 16),
    _vpmaddwd("vpmaddwd", "avx2", *_S16, 8, intrinsic="llvm.x86.avx2.pmadd.wd"),
    _vpmaddwd("vpmaddwd", "avx512bw", *_S16, 16, intrinsic="llvm.x86.avx512.pmaddw.d.512"),
    _vpmaddubsw("vpmaddubsw", "avx2", *_U8_S8, 8, intrinsic="llvm.x86.avx2.pmadd.ub.sw"),
    _vpmaddubsw("vpmaddubsw", "avx512bw", *_U8_S8, 16, intrinsic="llvm.x86.avx512.pmaddubs.w.512"),
    Row("vpdpwssd", "avxvnni", *_S16, 8, 2, "llvm.x86.avx512.vpdpwssd.256"),
    Row("vpdpwssd", "avx512vnni", *_S16, 16, 2, "llvm.x86.avx512.vpdpwssd.512"),
    Row("vpdpbusd", "avxvnni", *_U8_S8, 8, 4, "llvm.x86.avx512.vpdpbusd.256"),
    Row("vpdpbusd", "avx512vnni", *_U8_S8, 16, 4, "llvm.x86.avx512.vpdpbusd.512"),
)
AARCH64 = (
    Row("fmla", "neon", *_F32, 4),
    Row("fmla", "fullfp16", *_F16, 8),
    Row("smlal", "neon", *_S16, 4),
    _of_pairs("sadalp", "neon", *_S8, 4, intrinsic="llvm.aarch64.neon.saddlp", form="adding_pairs"),
    Row("sdot", "dotprod", *_S8, 4, 4, "llvm.aarch64.neon.sdot", "by_lane"),
    Row(
        "smmla", "i8mm", *_S8, 4, 8, "llvm.aarch64.neon.smmla", "matrix", rows=2, weight_registers=2
    ),
)
ARMV7 = (
    Row("vmlal", "neon", *_S16, 4),
    _of_pairs(
        "vpadal", "neon", *_S8, 4, intrinsic="llvm.arm.neon.vpadals", form="accumulating_pairs"
    ),
)
RISCV = (
    *(Row("vfmacc", "zve32f", *_F32, lanes) for lanes in (4, 8, 16)),
    # LLVM finds the widening form only in a tile of up to 16 vectors, which these leave room for.
    *(Row("vwmacc", "zve32x", *_S16, lanes, temporaries=13) for lanes in (4, 8, 16)),
)

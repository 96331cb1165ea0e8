"""The multiply-add instructions of each family of CPUs. A row is for vectors of one width."""

from ..instruction import Instruction as Row

_F32, _F16 = (("float32", "float32"), "float32"), (("float16", "float16"), "float16")
_S16, _S8 = (("int16", "int16"), "int32"), (("int8", "int8"), "int32")
_U8_S8 = ("uint8", "int8"), "int32"

X86 = (
    Row("vfmadd", "fma", *_F32, 8),
    Row("vfmadd", "avx512f", *_F32, 16),
    Row("vpmaddwd", "avx2", *_S16, 8, 2, "llvm.x86.avx2.pmadd.wd", accumulates=False),
    Row("vpdpbusd", "avxvnni", *_U8_S8, 8, 4, "llvm.x86.avx512.vpdpbusd.256"),
    Row("vpdpbusd", "avx512vnni", *_U8_S8, 16, 4, "llvm.x86.avx512.vpdpbusd.512"),
)
AARCH64 = (
    Row("fmla", "neon", *_F32, 4),
    Row("fmla", "fullfp16", *_F16, 8),
    Row("sdot", "dotprod", *_S8, 4, 4, "llvm.aarch64.neon.sdot"),
)
RISCV = tuple(Row("vfmacc", "zve32f", *_F32, lanes) for lanes in (4, 8, 16))

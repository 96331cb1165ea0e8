"""A GPU for a machine that has none. `install` must run before TVM is imported."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
_FOLDER = tempfile.TemporaryDirectory(prefix="emulated-gpu-")
_CXX = "g++", "-std=c++20", "-shared", "-fPIC", "-w", "-fno-strict-aliasing"
driver = None


def _run(*command):
    result = subprocess.run(command, capture_output=True, text=True, cwd=_FOLDER.name)
    assert result.returncode == 0, result.stderr[:3000]


def install():
    """Libraries that are already loaded satisfy TVM's need for those of the same name."""
    global driver
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    flags = "-O1", "-march=native", f"-I{toolkit}/include", "-Wl,-soname,libcuda.so.1"
    _run(*_CXX, *flags, _HERE / "driver.cc", _HERE / "threads.cc", "-o", "libcuda.so.1")
    driver = ctypes.CDLL(f"{_FOLDER.name}/libcuda.so.1", ctypes.RTLD_GLOBAL)
    ctypes.CDLL(toolkit / "lib64" / "libcudart.so.13")


def variable(name):
    """A counter or a setting of the driver's."""
    return ctypes.c_uint.in_dll(driver, f"emulated_{name}")


def _as_call(found):
    opcode, _, operands = found["text"].partition(" ")
    values = re.findall(r'"[=+]?\w"\((\w+)\)', found["constraints"])
    operands = re.sub(r"%(\d+)", lambda number: values[int(number[1])], operands)
    return f"{opcode.replace('.', '_')}({re.sub(r'[][{}]', '', operands)});"


def compiled(source, fast_math=False):
    """In place of nvcc. A wide load or store that is not aligned traps, as on a GPU."""
    helpers = "".join(
        re.findall(r"__device__ __forceinline__ \w+ (?:ptx|shared)_.*\n.*\n}\n", source)
    )
    helpers = re.sub(
        r'asm(?: volatile)?\("(?P<text>.*?);"(?P<constraints>.*)\);', _as_call, helpers
    )
    source = helpers + source[source.index('extern "C" __global__') :]
    source = re.sub(r"extern __shared__ (.*)\[\]", r"static \1[1]", source)
    source = re.sub(r"__shared__ (alignas\(\d+\))?", r"\1 static", source)
    for name in dict.fromkeys(re.findall(r"__global__ void (?:__\w+\([^)]*\) )?(\w+)\(", source)):
        source += f"Kernel launch_{name} = launcher<{name}>({name});\n"
    stem = Path(_FOLDER.name, hashlib.sha256(repr((source, fast_math)).encode()).hexdigest()[:20])
    stem.with_suffix(".cc").write_text(source)
    checks = "-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"
    files = "-include", _HERE / "device.h", f"{stem}.cc", "-o", f"{stem}.so"
    if not stem.with_suffix(".so").exists():
        _run(*_CXX, "-O1", "-march=native", *["-DFAST_MATH"] * fast_math, *checks, *files)
    return bytearray(f"file:{stem}.so\0".encode())


def compiled_by_tvm(source):
    return compiled(source, fast_math=not os.environ.get("TVM_CUDA_NVCC_NO_FAST_MATH"))

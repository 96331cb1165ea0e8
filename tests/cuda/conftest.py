"""These tests run on the machine's GPU or, if it has no driver, on an emulated one."""

import ctypes.util
import os
import sys

from hypothesis import Phase, settings

from tests.cuda import emulator

assert "tvm" not in sys.modules, "run tests/cuda by itself"
os.environ["TVM_PASSES_TEST_TARGET"] = "cuda"
# For the tests that build through TVM, as the manual asks of its users.
os.environ |= {"TVM_CUDA_COMPILE_MODE": "nvcc", "TVM_CUDA_NVCC_NO_FAST_MATH": "1"}
settings.register_profile(
    "quick", settings.get_profile("quick"), max_examples=8, phases=[Phase.generate]
)
settings.load_profile("quick")

if not ctypes.util.find_library("cuda"):
    emulator.install()
    import tvm
    import tvm.support.nvcc

    from tvm_passes.deploy import nvcc

    tvm.register_global_func("tvm_callback_cuda_compile", emulator.compiled_by_tvm, override=True)
    nvcc.compiled = lambda kind, arch, source: emulator.compiled(source.decode())

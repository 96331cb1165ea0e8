"""What can be checked of CUDA with nvcc and no device. tests/cuda runs the kernels."""

import re
import subprocess
from contextlib import nullcontext

import pytest
import tvm
from tvm.target import Target

import tvm_passes
from tests.cases.gpu import SPECS, large_convolution
from tests.deploy.support import ELF_MACHINES, elf_machine, every_kernel
from tests.support import inputs_for
from tvm_passes._tvm.schedule import lower_blocks
from tvm_passes.deploy import library
from tvm_passes.deploy.gpu import runs_on
from tvm_passes.kernels.backends import Backend
from tvm_passes.kernels.cuda.gpu import Gpu
from tvm_passes.kernels.notes import with_notes

LIMITS = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 48 << 10}
FATBIN = b"\x50\xed\x55\xba"


def cuda_source(funcs):
    module = tvm.IRModule({name: f.with_attr("global_symbol", name) for name, f in funcs.items()})
    return tvm.tirx.build(module, tvm_passes.target("cuda")).imports[0].inspect_source("cuda")


def ptx_with_no_spills(source, arch, folder):
    (folder / "kernels.cu").write_text(source)
    command = "nvcc", "-cubin", "-keep", f"-arch={arch}", "-Xptxas", "-v", "kernels.cu"
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    pattern = r"properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores"
    found = re.findall(pattern, result.stderr)
    kernels = re.split(r"\.entry ", (folder / "kernels.ptx").read_text())[1:]
    assert len(found) == len(kernels) > 0
    assert [each for each in found if each[1:] != ("0", "0")] == []
    return kernels


@pytest.fixture(scope="module")
def source():
    funcs = {name.replace("-", "_"): Backend(Gpu()).kernel(s).func for name, s in SPECS.items()}
    return cuda_source(funcs)


@pytest.mark.parametrize("arch", ["sm_87", "sm_90"])
def test_every_kernel_compiles_and_stays_in_registers(source, arch, tmp_path):
    kernels = ptx_with_no_spills(source, arch, tmp_path)
    assert len(kernels) >= len(SPECS)
    for name in (name.replace("-", "_") for name in SPECS):
        code = "".join(each for each in kernels if each.startswith(f"{name}_kernel"))
        assert re.search(r"ld\.global\S*\.v4\.[fub]32", code), name
        assert name.startswith("global") or re.search(r"st\.global\S*\.v4\.[fub]32", code), name
        assert ("shfl.sync.bfly" in code) == name.startswith(("norm", "gradient", "global")), name


@pytest.mark.parametrize(("threads", "shared"), [(1024, 48 << 10), (128, 12 << 10)])
def test_launches_follow_the_targets_limits(threads, shared):
    target = {"kind": "cuda", "max_num_threads": threads, "max_shared_memory_per_block": shared}
    gpu = Gpu.of(tvm.target.Target(target | {"arch": "sm_87"}))
    limits = dict(zip(LIMITS, (threads, shared), strict=True)) | {"max_vector_bytes": 16}
    for name, spec in SPECS.items():
        func = lower_blocks(Backend(gpu).kernel(spec).func, small_on_stack=False)
        assert tvm.s_tir.analysis.verify_gpu_code(func, limits), name
        assert not tvm.s_tir.analysis.verify_gpu_code(func, {"max_threads_per_block": 4}), name


def test_a_plane_that_fits_is_read_once_and_few_planes_are_split(source):
    launches = re.findall(r"void (?:__\w+\(\d+\) )?(\w+?)_kernel\w*\(.*{", source)
    assert launches.count("norm_float32_plain_176") == 1
    assert launches.count("norm_float32_plain_512") == 3


@pytest.mark.parametrize(
    ("target", "cpu"), [("cuda", "x86_64"), ("jetson-orin-jetpack7", "aarch64")]
)
def test_with_no_device_a_model_is_saved_with_machine_code(target, cpu, tmp_path):
    compiled = tvm_passes.compile(model := every_kernel(), target)
    compiled.save(path := tmp_path / "model.so")
    assert elf_machine(path) == ELF_MACHINES[cpu]
    assert FATBIN in path.read_bytes()
    assert b"__global__" not in path.read_bytes()
    if not tvm.cuda().exist:
        with pytest.raises(tvm_passes.Error, match="no CUDA device"):
            compiled.run(inputs_for(model))
        with pytest.raises(tvm_passes.Error, match="no CUDA device"):
            tvm_passes.load(path)


@pytest.mark.parametrize(
    ("release", "problem"),
    [
        ("13.0", "nvcc is of CUDA 13.0, .* of CUDA 12, cannot load"),
        ("", "cannot tell"),
        ("12.6", ""),
    ],
)
def test_a_toolkit_that_is_too_new_for_the_driver_is_refused(
    release, problem, tmp_path, monkeypatch
):
    (tmp_path / "nvcc").write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release}, V1")
    (tmp_path / "nvcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with pytest.raises(tvm_passes.Error, match=problem) if problem else nullcontext():
        assert library.linker(tvm_passes.target("jetson-orin")).triple == "aarch64-linux-gnu"


@pytest.mark.parametrize(
    ("arch", "gpus"),
    [("sm_89", [89, 90, 100, 103, 120]), ("sm_90a", [90]), ("sm_100f", [100, 103])],
)
def test_which_gpus_run_an_architectures_code(arch, gpus):
    assert [here for here in (87, 89, 90, 100, 103, 120) if runs_on(arch, here)] == gpus


@pytest.mark.parametrize("arch", ["sm_87", "sm_90"])
def test_each_instruction_is_emitted_and_the_largest_tiles_stay_in_registers(arch, tmp_path):
    """A padded convolution with a shortcut has the most addresses to keep."""
    gpu = Gpu.of(Target(with_notes({"kind": "cuda", "arch": arch}, {"tensor_cores": True})))
    rows = {f"row{i}": row for i, row in enumerate(gpu.instructions)}
    kernels = {name: Backend(gpu).kernel(large_convolution(row)) for name, row in rows.items()}
    source = cuda_source({name: kernel.func for name, kernel in kernels.items()})
    compiled = ptx_with_no_spills(source, arch, tmp_path)
    assert len(rows) == 5
    for name, row in rows.items():
        (code,) = (each for each in compiled if each.startswith(f"{name}_kernel"))
        assert row.name in code
        assert row.name in (tile := kernels[name].plan["tile"])
        assert row.rows == 1 or (tile.startswith("128x128") and "cp.async.cg" in code)
        assert re.search(r"st\.global\S*\.v[24]\.", code)

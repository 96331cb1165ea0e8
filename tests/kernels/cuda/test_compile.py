"""What can be checked of CUDA with nvcc and no device. tests/cuda runs the kernels."""

import re
import subprocess

import numpy as np
import pytest
import tvm

import tvm_passes
from tests.cases.gpu import SPECS
from tests.deploy.support import ELF_MACHINES, elf_machine, every_kernel
from tests.support import inputs_for
from tvm_passes import deploy
from tvm_passes._tvm.schedule import lower_blocks
from tvm_passes.compare.net import Net
from tvm_passes.kernels.backends import Backend
from tvm_passes.kernels.cuda.gpu import Gpu
from tvm_passes.kernels.specs import Array, Dense, Formula, NumberTypes, Source

LIMITS = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 48 << 10}
FATBIN = b"\x50\xed\x55\xba"


@pytest.fixture(scope="module")
def source():
    funcs = {name.replace("-", "_"): Backend(Gpu()).kernel(s).func for name, s in SPECS.items()}
    module = tvm.IRModule({name: f.with_attr("global_symbol", name) for name, f in funcs.items()})
    return tvm.tirx.build(module, tvm_passes.target("cuda")).imports[0].inspect_source("cuda")


@pytest.mark.parametrize("arch", ["sm_87", "sm_90"])
def test_every_kernel_compiles_and_stays_in_registers(source, arch, tmp_path):
    (tmp_path / "kernels.cu").write_text(source)
    command = "nvcc", "-cubin", "-keep", f"-arch={arch}", "-Xptxas", "-v", "kernels.cu"
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    pattern = r"properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores"
    found = re.findall(pattern, result.stderr)
    assert len(found) >= len(SPECS)
    assert [each for each in found if each[1:] != ("0", "0")] == []

    kernels = re.split(r"\.entry ", (tmp_path / "kernels.ptx").read_text())[1:]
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


@pytest.mark.parametrize(("target", "cpu"), [("cuda", "x86_64"), ("jetson-orin", "aarch64")])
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


def test_a_kernel_that_is_only_for_a_cpu_is_refused_by_name():
    net = Net()
    model = net.model(
        net.op(
            "NonMaxSuppression", net.input(1, 3, 4), net.input(1, 1, 3), net.constant([2], np.int64)
        )
    )
    with pytest.raises(tvm_passes.Error, match="NonMaxSuppression runs only on a CPU"):
        tvm_passes.compile(model, "cuda")


@pytest.mark.parametrize(
    "row", Gpu.of(tvm_passes.target("cuda")).instructions, ids=lambda r: r.name
)
def test_each_instruction_is_emitted(row, tmp_path):
    target, types = (
        tvm_passes.target("cuda"),
        NumberTypes(row.multiplied, row.summed, row.multiplied[1]),
    )
    spec = Dense(Source.of(Array((8, 32), types.input)), 32, Formula.keeping(row.summed), types)
    kernel = Backend.of(target).kernel(spec)
    module = tvm.tirx.build(kernel.func.with_attr("global_symbol", "dense"), target)
    source = module.imports[0].inspect_source("cuda").encode()
    assert row.name in kernel.plan["tile"]
    assert row.name.encode() in deploy.gpu.compiled("ptx", "sm_90", tmp_path, source)

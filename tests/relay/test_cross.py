import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tvm_passes
from tests import reference
from tests.relay.support import build, imported, kernels, run
from tests.support import assert_close, inputs_for
from tvm_passes.compare.net import Net
from tvm_passes.kernels.cpu.machine import Machine, _vector_unit


def network():
    net = Net()
    x = net.relu(net.batch_norm(net.conv(net.input(1, 3, 24, 24, name="x"), 32, 3)))
    x = net.relu(net.op("Add", x, net.batch_norm(net.conv(x, 32, 3))))
    x = net.instance_norm(net.conv(net.op("MaxPool", x, kernel_shape=[2, 2]), 32, 3, 2, group=32))
    x = net.op("GlobalAveragePool", net.relu(net.concat(net.conv(x, 16, 1), net.conv(x, 7, 1))))
    return net.model(net.op("Gemm", net.op("Flatten", x), net.weights(23, 10), net.weights(10)))


def run_under_qemu(library, target, inputs, folder):
    """The graph's own calls, on its own plan of memory, by a small C program."""
    graph = json.loads(library.get_graph_json())
    shapes, places = (graph["attrs"][key][1] for key in ("shape", "storage_id"))
    slot = max(np.prod(shape) for shape in shapes) // 16 * 16 + 16
    memory = np.full((max(places) + 1, slot), np.nan, np.float32)
    given, lines = inputs | {k: x.numpy() for k, x in library.get_params().items()}, []
    for number, node in enumerate(graph["nodes"]):
        if node["op"] == "null":
            memory[places[number], : given[node["name"]].size] = given[node["name"]].ravel()
        elif (name := node["attrs"]["func_name"]) != "__nop":
            args = [*(each[0] for each in node["inputs"]), number]
            fields = ((4 * slot * places[i], len(shapes[i]), *shapes[i]) for i in args)
            tensors = (f"TENSOR({', '.join(map(str, each))})" for each in fields)
            lines.append(f"CALL({name}, {len(args)}, {', '.join(tensors)})\n")
    (folder / "calls.h").write_text("".join(lines))
    library.get_lib().save(str(folder / "model.o"))
    source = Path(__file__).with_name("run_graph.c")
    command = ["aarch64-linux-gnu-gcc", "-static", "-I.", source, "model.o", "-lm", "-o", "run"]
    subprocess.run(command, cwd=folder, check=True)
    command = ["qemu-aarch64", "-cpu", target.mcpu, folder / "run", str(memory.nbytes)]
    after = np.frombuffer(subprocess.check_output(command, input=memory.tobytes()), np.float32)
    ((head, *_),) = graph["heads"]
    return after[slot * places[head] :][: np.prod(shapes[head])].reshape(shapes[head])


def test_a_build_for_a_raspberry_pi_is_right_under_qemu(tmp_path):
    inputs, target = inputs_for(model := network()), tvm_passes.target("raspberry-pi-4")
    library, report = build(*imported(model), target)
    names = {name.removeprefix("tvm_passes_") for name in kernels(library)}
    assert names >= {"conv", "winograd", "depthwise", "max_pool", "instance_norm", "dense"}
    assert (report.warnings, "fmla" in library.get_lib().get_source("asm")) == ((), True)
    (want,) = reference.evaluate(model, inputs)
    assert_close(run_under_qemu(library, target, inputs, tmp_path), want)


def test_the_tiles_of_risc_v_are_right(monkeypatch):
    """This build's LLVM has no RISC-V, so they run on the host."""
    monkeypatch.setattr(Machine, "of", lambda _: _vector_unit({"zve32f", "zvl256b"}))
    inputs = inputs_for(model := network())
    library, _ = build(*imported(model))
    assert_close(run(library, **inputs)[0], *reference.evaluate(model, inputs))


def test_gpu_profiles_resolve():
    target = tvm_passes.target("jetson-orin")
    assert (target.arch, target.host.mcpu) == ("sm_87", "cortex-a78ae")


def test_a_cpu_that_this_llvm_was_built_without_is_an_error_and_no_crash():
    with pytest.raises(tvm_passes.Error, match="unknown to this TVM's LLVM"):
        tvm_passes.target("riscv64")

"""Building and running C bundles."""

import struct
import types

import tvm_passes
from tests import reference
from tests.support import assert_close, inputs_for
from tvm_passes.compare.net import Net
from tvm_passes.deploy import cpu, device, toolchain
from tvm_passes.fold.plan import Options
from tvm_passes.program import read_program
from tvm_passes.request import Request

ELF_MACHINES = {"x86_64": 62, "aarch64": 183, "arm": 40, "riscv64": 243}


def elf_machine(path):
    return struct.unpack_from("<18xH", path.read_bytes())[0]


def every_kernel(dtype="float32", seed=0):
    """Each kind of conv, alone and paired; a lowered BatchNorm; each pool; norms; views."""
    net = Net(seed, dtype)
    x = net.relu(net.batch_norm(net.conv(net.input(1, 3, 41, 38), 18, 3)))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = net.relu(net.instance_norm(net.conv(x, 36, 3)))
    x = net.op("AveragePool", net.batch_norm(x), kernel_shape=[2, 2], pads=[1, 0, 0, 1])
    x = net.op("Tanh", net.conv(x, 36, 3, 2, group=36))
    a, b = net.split(net.conv(net.conv(x, 96, 1), 96, 3, group=96), 2)
    y = net.transposed_conv(net.instance_norm(net.concat(a, b, net.conv(b, 32, 3))), 16, 3, 2)
    y = net.op("Add", x, net.conv(y, 1, 5, 2))
    return net.model(net.op("Softmax", net.classifier(x, 7)), net.op("GlobalMaxPool", x), y)


def bundle_of(
    model,
    target="host",
    name="model",
    threads=None,
    capacity=None,
    max_ram=None,
    precision=None,
    shapes=None,
):
    program, target = read_program(model), tvm_passes.target(target)
    signatures = program.signature.with_each(shapes)
    request = Request(program, signatures, target, Options(), precision=precision)
    return request.bundle(name, threads, capacity, max_ram)[0]


def write(bundle, folder, target="host"):
    return bundle.write(folder, toolchain.find(tvm_passes.target(target)))


def imported(path):
    """A bundle's Python module. No bytecode is kept, which could outlast a new build."""
    module = types.ModuleType(path.stem)
    module.__file__ = str(path)
    exec(path.read_text(), vars(module))
    return module


def run(bundle, inputs, target="host"):
    target = tvm_passes.target(target)
    where = device.Device("here") if cpu.runs_here(target) else device.emulator(target)
    return device.run(bundle, toolchain.find(target), where, list(inputs.values()))[0]


def check(bundle, model, target="host", inputs=None, tolerance=None):
    inputs = inputs or inputs_for(model)
    for got, want in zip(
        run(bundle, inputs, target), reference.evaluate(model, inputs), strict=True
    ):
        assert_close(got, want, tolerance)

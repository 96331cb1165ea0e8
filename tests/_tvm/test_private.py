"""One test for each private part of TVM that we use. A failure here means that TVM has changed it,
and the test's name is that of the function in `tvm_passes/_tvm` to mend."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
from onnx import helper
from tvm import relax

import tvm_passes
from tests.support import const, function_of, run_main
from tvm_passes._tvm import codegen, nodes, onnx, runtime, tir
from tvm_passes._tvm import relax as private
from tvm_passes.kernels.specs import Array
from tvm_passes.kernels.tir.builder import Builder

X = np.arange(-3, 3, dtype="float32")
LLVM = tvm.target.Target("llvm")


def lowered(build, target=LLVM):
    with target:
        return tvm_passes.relax.pipeline()(function_of(build, x=X))


def doubling(dtype="float32"):
    code = Builder()
    x = code.argument(Array((1,), dtype), "x")
    code.store(x, [0], (x(0).astype("float32") * 2.0).astype(dtype))
    return tvm.IRModule({"double": code.function().with_attr("global_symbol", "double")})


def test_resize_pool_and_pool_size():
    def sizes():
        cpus = os.sched_getaffinity(0)
        for count in min(len(cpus), 2), 1:
            runtime.resize_pool(count, cpus)
            assert runtime.pool_size() == count
        assert os.sched_getaffinity(0) == cpus

    ThreadPoolExecutor(1).submit(sizes).result()


def test_release_idle_memory():
    executable = tvm.compile(lowered(lambda x: relax.op.nn.relu(x)), LLVM, relax_pipeline=None)
    run_main(executable, X)
    runtime.release_idle_memory()
    np.testing.assert_array_equal(run_main(executable, X), X.clip(0))


def test_host_features():
    features = codegen.host_features()
    assert features.get("sse2") or features.get("neon")
    assert set(features.values()) == {True, False} or "neon" in features


def test_phases():
    for kind, phases in private.PHASES.items():
        target = tvm_passes.target("cuda") if kind == "cuda" else LLVM
        assert "StaticPlanBlockMemory" in [p.info.name for p in phases.finalize_passes(target)]
        assert "CallTIRRewrite" in [p.info.name for p in phases.dataflow_lower_passes(target)]
        assert isinstance(phases.library_dispatch_passes(target), list)


def test_to_first_gpu():
    call = private.to_first_gpu(relax.Var("x", relax.TensorType([6], "float32")))
    to_device, (kind, number) = tvm.get_global_func(call.args[0].global_symbol), call.args[2:]
    assert (int(kind), int(number)) == (tvm.cuda().dlpack_device_type(), 0)
    np.testing.assert_array_equal(to_device(tvm.runtime.tensor(X), 1, 0).numpy(), X)


def test_read_on_host():
    module = function_of(private.read_on_host, vector=np.zeros(1, "int64"))
    main = relax.VirtualMachine(tvm.compile(module, LLVM), tvm.cpu())["main"]
    assert list(main(tvm.runtime.tensor(np.array([7], "int64")))) == [7]


def test_is_builtin():
    executable, names = tvm.compile(lowered(relax.op.exp), LLVM, relax_pipeline=None), []
    machine = relax.VirtualMachine(executable, tvm.cpu())
    machine.set_instrument(lambda _, name, *rest: names.append(str(name)))
    machine["main"](tvm.runtime.tensor(X))
    assert len(set(names)) > 1
    assert len({name for name in names if not private.is_builtin(name)}) == 1


@pytest.mark.parametrize("target", ["host", "cuda"])
def test_fresh_outputs(target):
    def outputs(x):
        emit, op = relax.BlockBuilder.current().emit, relax.op
        twice, reshaped = emit(op.negative(x)), op.reshape(emit(op.sum(x, keepdims=True)), [1, 1])
        return relax.Tuple([op.exp(x), x, const(X), twice, twice, reshaped, op.reshape(x, [2, 3])])

    main = lowered(outputs, tvm_passes.target(target))["main"]
    assert private.fresh_outputs(main, 7) == (0, 5)
    assert private.fresh_outputs(main, 6) == ()


def test_relinked(capfd):
    module = lowered(lambda x: x * const(X))
    run_main(executable := tvm.compile(module, LLVM, relax_pipeline=None), X)
    codegen.serialized(again := private.relinked(module, executable, LLVM))
    assert not capfd.readouterr().err
    np.testing.assert_array_equal(run_main(relax.VMExecutable(again), X), X * X)


def test_sequence():
    x, builder = relax.Var("x", relax.TensorType([6], "float32")), relax.BlockBuilder()
    body = private.sequence(builder, lambda: relax.op.exp(builder.emit(relax.op.negative(x))))
    assert [nodes.operator(b.value) for b in body.blocks[0].bindings] == ["negative", "exp"]


def test_convert():
    def convert(x):
        node = helper.make_node("LeakyRelu", ["x"], ["y"], alpha=0.5)
        return onnx.convert(relax.BlockBuilder.current(), node, [x], 16)

    got = run_main(tvm.compile(function_of(convert, x=X), LLVM), X)
    np.testing.assert_array_equal(got, np.where(X < 0, X / 2, X))


def test_serialized_and_object_code(tmp_path):
    module = tvm.compile(lowered(lambda x: x * const(X)), LLVM, relax_pipeline=None).mod
    (tmp_path / "imports.bin").write_bytes(codegen.serialized(module))
    (tmp_path / "imports.s").write_text(codegen.INCLUDE_SERIALIZED)
    (kernels,) = (part for part in codegen.modules_in(module) if part.kind == "llvm")
    (tmp_path / "kernels.o").write_bytes(codegen.object_code(kernels))
    subprocess.run(
        ["gcc", "-shared", "-o", "m.so", "imports.s", "kernels.o"], cwd=tmp_path, check=True
    )
    np.testing.assert_array_equal(
        run_main(tvm.runtime.load_module(str(tmp_path / "m.so")), X), X * X
    )


def test_with_machine_code():
    target = tvm_passes.target("cuda")
    module = tvm.compile(lowered(relax.op.exp, target), target, relax_pipeline=None).mod
    content = codegen.with_machine_code(module, lambda source: b"compiled")
    # Beside a driver, TVM has compiled the source already.
    assert (b"cubin" in content and b"compiled" in content) or tvm.cuda().exist
    assert b"__global__" not in content


def test_c_functions(tmp_path):
    def for_c(func):
        pointer = tvm.ir.Var("x", func.params[0].data.ty)
        body = tir.stmt_seq(tir.DeclBuffer(func.params[0], data=pointer), func.body)
        return tir.PrimFunc([pointer], body, attrs=func.attrs)

    (tmp_path / "m.o").write_bytes(
        codegen.object_code(codegen.c_functions(doubling(), LLVM, for_c))
    )
    subprocess.run(["gcc", "-shared", "-o", "m.so", "m.o"], cwd=tmp_path, check=True)
    x = np.from_dlpack(tvm.runtime.tensor(X[:1]))
    ctypes.CDLL(tmp_path / "m.so")["double"](ctypes.c_void_p(x.ctypes.data))
    assert x[0] == -6


def test_with_private_helpers():
    code = codegen.object_code(tir.build(doubling("float16"), LLVM))
    for name in b"__extendhfsf2", b"__truncsfhf2":
        assert name + b"\0" in code
        assert name + b"\0" not in codegen.with_private_helpers(code)


def test_on_stack():
    code = Builder()
    x = code.argument(Array((1000,), "float32"), "x")
    copy = code.local(1000, "float32")
    with code.loop(1000) as i:
        code.set(copy, i, x(i))
    with code.loop(1000) as i:
        code.store(x, [i], copy[999 - i])
    func = code.function().with_attr("global_symbol", "main")
    func = func.with_attr("target", LLVM)
    for key, number in ("device_id", 0), ("device_type", 1):
        func = func.with_body(tir.AttrStmt("default", key, tir.const(number), func.body))
    modules = (tvm.IRModule({"main": each}) for each in (func, nodes.on_stack(func)))
    texts = (tir.transform.LowerTVMBuiltin()(module).script() for module in modules)
    assert ["AllocWorkspace" in text for text in texts] == [True, False]

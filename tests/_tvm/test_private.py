"""One test for each private part of TVM that we use. A failure here means that TVM has changed it,
and the test's name is that of the function in `tvm_passes/_tvm` to mend."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi
from onnx import helper
from tvm import relax

import tvm_passes
from tests.support import const, function_of, run_main
from tvm_passes._tvm import codegen, nodes, onnx, runtime, tir
from tvm_passes._tvm import relax as private
from tvm_passes.kernels.specs import Array
from tvm_passes.kernels.tir.builder import Builder
from tvm_passes.runtime.gpu_arrays import is_aligned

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


def test_bytes_of():
    tensor = tvm.runtime.tensor(X.astype("float16"))
    assert (content := runtime.bytes_of(tensor)).tobytes() == X.astype("float16").tobytes()
    tensor.copyfrom(np.zeros(6, "float16"))
    assert not content.any()


def test_from_llvm_ir():
    module = codegen.from_llvm_ir(
        """define i32 @__tvm_ffi_seven(ptr %self, ptr %args, i32 %count, ptr %result) {
          store {i32, i64} {i32 1, i64 7}, ptr %result
          ret i32 0
        }"""
    )
    assert module["seven"]() == 7


def test_load_library(tmp_path):
    tir.build(doubling(), LLVM).export_library(path := str(tmp_path / "double.so"))
    runtime.load_library(path)["double"](x := tvm.runtime.tensor(X[:1]))
    assert x.numpy() == 2 * X[0]
    assert path not in Path("/proc/self/maps").read_text()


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


def test_from_host():
    module = function_of(lambda x: private.from_host(x, x.ty), x=X)
    np.testing.assert_array_equal(run_main(tvm.compile(module, LLVM), X), X)


def test_view_of_a_tensor_and_is_shared():
    tensor = tvm.runtime.tensor(X)
    assert not runtime.is_shared(tensor)
    view = runtime.view_of(tensor, "int32", (2, 2))
    np.testing.assert_array_equal(view.numpy().ravel(), X[:4].view("int32"))
    assert runtime.is_shared(tensor)
    del view
    assert not runtime.is_shared(tensor)


def test_is_aligned():
    tensor = tvm.runtime.tensor(np.zeros(99, "uint8"))
    views = (tensor._create_view((1,), relative_byte_offset=n) for n in (0, 64))
    moved = tvm_ffi.from_dlpack(np.from_dlpack(tensor)[4:])
    assert [*map(is_aligned, (*views, moved))] == [True, False, False]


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
    assert list(private.fresh_outputs(main, 7)) == [0, 5]
    assert private.fresh_outputs(main, 6) == {}


def test_with_bytecode_and_renamed(capfd):
    module = lowered(lambda x: x * const(X))
    names = {var: tvm.ir.GlobalVar(f"{var.name_hint}_0") for var in module.get_global_vars()}
    functions = {names[var]: private.renamed(module[var], var, names) for var in names}
    main = {(var := names[module.get_global_var("main")]): functions.pop(var)}
    kernels = [tir.build(tvm.IRModule(functions), LLVM)]
    to_run, to_save = (private.with_bytecode(tvm.IRModule(main), kernels, {}, LLVM) for _ in "12")
    y = relax.VirtualMachine(to_run, tvm.cpu())["main_0"](tvm.runtime.tensor(X))
    np.testing.assert_array_equal(y.numpy(), X * X)
    codegen.serialized(to_save)
    assert not capfd.readouterr().err


def test_view_of():
    x = relax.Var("x", relax.TensorType([6], "float32"))
    view = private.view_of(x, relax.ShapeExpr([2]), x, x).op.global_symbol
    y = tvm.get_global_func(view)(tvm.runtime.tensor(X), tvm_ffi.Shape([2]), "float32", 8)
    np.testing.assert_array_equal(y.numpy(), X[2:4])


def test_external_modules():
    kernels, constant = tir.build(doubling(), LLVM), tvm.runtime.tensor(X)
    attrs = {"external_mods": [kernels], "const_name_to_constant": {"c": constant}}
    (found,), constants = private.external_modules(tvm.IRModule(attrs=attrs).attrs)
    assert found.same_as(kernels)
    assert list(constants) == ["c"]
    assert private.external_modules(tvm.IRModule().attrs) == ([], {})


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

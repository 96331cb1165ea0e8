"""The time of FoldBatchNorm on chains of conv+BatchNorm pairs, and what repair does for int8."""

import gc
import statistics
import time

import numpy as np
import onnx
import onnx_ir as ir
import tvm
from tvm import relax

import tvm_passes
from tvm_passes.compare.net import Net
from tvm_passes.fold.plan import Options
from tvm_passes.onnx.batch_norm import rewrite_batch_norms
from tvm_passes.onnx.read import read, signature_of
from tvm_passes.onnx.value_info import ValueInfo

ROUNDS = 5


def relax_chain(pairs):
    rng, builder = np.random.default_rng(0), relax.BlockBuilder()

    def random(*shape):
        return relax.const(rng.uniform(0.5, 1.5, shape).astype(np.float32))

    x = relax.Var("x", relax.TensorType((1, 8, 8, 8), "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            for _ in range(pairs):
                x = relax.op.nn.conv2d(x, random(8, 8, 3, 3), padding=1)
                vectors = [random(8) for _ in range(4)]
                x = builder.emit(relax.op.nn.batch_norm(x, *vectors, 1, training=False)[0])
            x = builder.emit_output(x)
        builder.emit_func_output(x)
    return builder.get()


def onnx_chain(pairs):
    net = Net()
    x = net.input(1, 8, 8, 8)
    for _ in range(pairs):
        x = net.batch_norm(net.conv(x, 8, 3))
    return net.model(x)


def fold_relax(module: tvm.IRModule):
    fold = tvm_passes.FoldBatchNorm()
    fold(module)
    return fold.report


def fold_onnx(proto: onnx.ModelProto, zero_variance="keep"):
    model = read(proto)
    options = Options(lower=False, zero_variance=zero_variance)
    report = rewrite_batch_norms(model, ValueInfo(model, signature_of(model)), options)
    return report, ir.to_proto(model)


def pass_times():
    print("| Adapter | 200 pairs, s | 2,000 pairs, s | Ratio |\n|---|---|---|---|")
    for name, make, fold in [
        ("Relax", relax_chain, fold_relax),
        ("ONNX", onnx_chain, lambda proto: fold_onnx(proto)[0]),
    ]:
        models = {pairs: make(pairs) for pairs in (200, 2000)}
        seconds = {pairs: [] for pairs in models}
        for _ in range(ROUNDS):
            for pairs, model in models.items():
                gc.collect()  # Or this run would pay for the garbage of the one before.
                start = time.perf_counter()
                report = fold(model)
                seconds[pairs].append(time.perf_counter() - start)
                assert [record.action for record in report.batch_norms] == ["folded"] * pairs
        few, many = map(statistics.median, seconds.values())
        print(f"| {name} | {few:.2f} | {many:.2f} | {many / few:.1f} |")


def int8_errors(channels=32, dead=3):
    """A depthwise layer whose first channels get only zeros, as from a ReLU that never fires."""
    net = Net()
    x = net.rng.normal(size=(8, channels, 28, 28)).clip(0).astype(np.float32)
    x[:, :dead] = 0
    y = net.conv(net.input(*x.shape, name="x"), channels, 3, group=channels)
    (seen,) = tvm_passes.compile(net.model(y)).run({"x": x})
    gamma, beta = net.rng.uniform(0.6, 1.4, channels), net.rng.uniform(-0.3, 0.3, channels)
    vectors = map(net.constant, (gamma, beta, seen.mean((0, 2, 3)), seen.var((0, 2, 3))))
    model = net.model(net.op("BatchNormalization", y, *vectors))
    (want,) = tvm_passes.compile(model).run({"x": x})

    def error(proto):
        (got,) = tvm_passes.compile(proto).run({"x": x})
        return np.linalg.norm(got - want) / np.linalg.norm(want)

    print("\n| `zero_variance` | Largest weight | Error in float32 | Error with int8 weights |")
    print("|---|---|---|---|")
    for policy in "keep", "repair":
        folded = fold_onnx(model, policy)[1]
        unquantized = error(folded)
        (kernel,) = (t for t in folded.graph.initializer if len(t.dims) == 4)
        weights = onnx.numpy_helper.to_array(kernel)
        step = np.abs(weights).max() / 127
        kernel.CopyFrom(onnx.numpy_helper.from_array(np.round(weights / step) * step, kernel.name))
        print(f"| `{policy}` | {127 * step:.1f} | {unquantized:.0e} | {error(folded):.2%} |")


if __name__ == "__main__":
    pass_times()
    int8_errors()

"""Time `relay.build` under our context beside the stock build and beside our Relax build."""

import argparse
import logging
import statistics
import subprocess
import sys
import tempfile
import time
import types
import warnings
from functools import partial
from pathlib import Path

import networks
import numpy as np
import onnx
import tvm
from publish import publish
from tvm import relay
from tvm.contrib import graph_executor
from tvm.relay import testing
from tvm_threads import use_threads

import tvm_passes
from tvm_passes.compare import timing

# Relay's importer and exporter want a module that onnx has since dropped.
_TYPES = {k: onnx.helper.tensor_dtype_to_np_dtype(k) for k in onnx.helper.get_all_tensor_dtypes()}
onnx.mapping = sys.modules["onnx.mapping"] = types.SimpleNamespace(
    TENSOR_TYPE_TO_NP_TYPE=_TYPES, NP_TYPE_TO_TENSOR_TYPE={v: k for k, v in _TYPES.items()}
)

RESNET18 = partial(testing.resnet.get_workload, num_layers=18)
WORKLOADS = {
    "resnet18": RESNET18,
    "resnet18, NHWC": partial(RESNET18, layout="NHWC", image_shape=(224, 224, 3)),
    "mobilenet": testing.mobilenet.get_workload,
    "squeezenet": testing.squeezenet.get_workload,
}
"""The networks of `tvm.relay.testing` that the geometric mean is over."""
IMPORTED = ("resnet50", "mobilenet_v2", "densenet121", "style_transfer", "yolo")
RELAX = """
import sys, statistics, numpy as np, tvm_passes
from tvm_passes.compare import timing
models = {n: tvm_passes.compile(sys.argv[1], threads=n) for n in (1, 2)}
inputs = {sys.argv[2]: np.load(sys.argv[3])}
print(flush=True)
for line in sys.stdin:
    turn = timing.race({"": models[int(line)].run}, inputs, rounds=1)
    timing.wait_until_idle()
    print(turn[""].median, flush=True)
"""
"""Runs beside TVM 0.27. For each thread count that it reads, it takes one turn."""


def logits(workload):
    module, params = workload()
    main = module["main"]
    return tvm.IRModule.from_expr(relay.Function(main.params, main.body.args[0])), params


def network(name):
    """The module, its weights, and the same architecture in ONNX."""
    if name not in WORKLOADS:
        model = networks.NETWORKS[name]()
        with warnings.catch_warnings(action="ignore"):
            return *relay.frontend.from_onnx(model), model
    from tvm.contrib.target.onnx import to_onnx

    module, params = logits(WORKLOADS[name.removesuffix(", NHWC")])
    main = relay.build_module.bind_params_by_name(module["main"], params)
    # The exporter knows neither a BatchNorm without a gamma, nor the weights of Relay's dense.
    passes = relay.transform.InferType(), relay.transform.SimplifyInference()
    plain = tvm.transform.Sequential([*passes, relay.transform.FoldConstant()])
    model = to_onnx(plain(tvm.IRModule.from_expr(main)), {}, "network")
    return *logits(WORKLOADS[name]), model


def built(module, params, context, name, x):
    """The executor, and the seconds from the module to its first result."""
    start = time.perf_counter()
    # This build's LLVM rejects some of TVM's own kernels unless the pass is off.
    with context(opt_level=3, config={"tir.disable_cse_tir": True}):
        library = relay.build(module, tvm_passes.target("host"), params=params)
    graph = graph_executor.GraphModule(library["default"](tvm.cpu()))
    graph.run(**{name: x})
    return graph, time.perf_counter() - start


def relax_process(python, model, folder):
    constants = {tensor.name for tensor in model.graph.initializer}
    (value,) = (each for each in model.graph.input if each.name not in constants)
    shape = [n.dim_value for n in value.type.tensor_type.shape.dim]
    onnx.save(model, path := folder / "model.onnx")
    np.save(x := folder / "x.npy", np.random.default_rng(0).normal(size=shape).astype(np.float32))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen([python, "-c", RELAX, path, value.name, x], **pipes)
    process.stdout.readline()
    return process


def measure(name, python, rounds):
    """For each thread count a row of the table, and the lead over stock."""
    module, params, model = network(name)
    var = module["main"].params[0]
    x = np.random.default_rng(0).normal(size=var.type_annotation.concrete_shape).astype(np.float32)
    contexts = tvm_passes.relay.PassContext, tvm.transform.PassContext
    graphs, builds = zip(
        *(built(module, params, c, var.name_hint, x) for c in contexts), strict=True
    )
    got, want = (graph.get_output(0).numpy() for graph in graphs)
    difference = np.abs(got - want).max() / np.abs(want).max()
    engines = {str(i): lambda _, graph=graph: graph.run() for i, graph in enumerate(graphs)}
    with (
        tempfile.TemporaryDirectory() as folder,
        relax_process(python, model, Path(folder)) as relax,
    ):
        for threads in 1, 2:
            use_threads(threads)
            turns = []
            for _ in range(rounds):
                times = [each.median for each in timing.race(engines, {}, 1).values()]
                timing.wait_until_idle()
                print(threads, file=relax.stdin, flush=True)
                turns.append([*times, float(relax.stdout.readline())])
            ours, stock, on_relax = 1e3 * np.median(turns, 0)
            cells = f"{ours:.1f} | {stock:.1f} | {stock / ours:.2f} | {on_relax:.1f}"
            cells += (
                f" | {ours / on_relax:.2f} | {builds[0]:.0f} / {builds[1]:.0f} | {difference:.0e}"
            )
            yield f"| {name} | {threads} | {cells} |", threads, stock / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=", ".join([*WORKLOADS, *networks.NETWORKS]))
    parser.add_argument("--relax-python", required=True, help="a Python that has TVM 0.27")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--publish", action="store_true", help="rewrite the manual's figures")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    use_threads(None)
    times = "Our context | Stock | Lead | On Relax | Over Relax"
    table = [f"| Model | Threads | {times} | Build, s | Difference |", "|---|" + "--:|" * 8]
    leads = {1: [], 2: []}
    print(*table, sep="\n")
    for name in args.models or [*WORKLOADS, *IMPORTED]:
        for row, threads, lead in measure(name, args.relax_python, args.rounds):
            table.append(row)
            leads[threads] += [lead] * (name in WORKLOADS)
            print(row, flush=True)
    for threads, each in leads.items():
        if each:
            mean = statistics.geometric_mean(each)
            table.append(
                f"| Geometric mean of the first four | {threads} | | | {mean:.2f} | | | | |"
            )
            print(table[-1])
    if args.publish:
        publish("relay", table, "relay.md")


if __name__ == "__main__":
    main()

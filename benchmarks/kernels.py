"""Time pools and instance norms beside other engines and the speed of memory."""

import argparse
import math
import statistics
import sys
from functools import partial

import avx2
import numpy as np
import onnxruntime as ort
import openvino as ov
import torch
import tvm
from layers import CPU_LAYERS
from publish import publish, ratio_chart
from tvm import relax, te
from tvm_threads import use_threads

import tvm_passes
from tvm_passes import ops
from tvm_passes.compare import peers, timing

HOST = tvm_passes.target(avx2.profile())
OURS, STOCK, TORCH, LIMIT = "tvm-passes", "Stock TVM", "PyTorch", "Memory"
PEERS = peers.ONNX_RUNTIME, peers.OPENVINO, TORCH, STOCK
LARGE = 4e6
ROW = 64


def like(tensor):
    return tvm.runtime.tensor(np.zeros([int(n) for n in tensor.shape], str(tensor.dtype)))


def streaming(reads):
    """The plainest vector loop over `[parts, rows, ROW]`: a copy, or each part's sum of rows."""

    def build(x):
        inputs, k = te.placeholder(x.shape), te.reduce_axis((0, x.shape[1]))
        if reads:
            y = te.compute((x.shape[0], ROW), lambda i, j: te.sum(inputs(i, k, j), k), name="y")
        else:
            y = te.compute(x.shape, lambda *i: inputs(*i), name="y")
        s = tvm.s_tir.Schedule(te.create_prim_func([inputs, y]))
        part, *rest = s.get_loops(block := s.get_sblock("y"))
        row, lane = rest[::-1] if reads else rest
        s.reorder(row, lane)
        s.parallel(part)
        s.vectorize(lane)
        if reads:
            s.decompose_reduction(block, row)
        return partial(tvm.tirx.build(s.mod, HOST)["main"], x, like(y))

    return build


def limits(layer, tensors):
    """A read of the input, or copies that move as many bytes as the kernel must."""
    reads = layer.is_pool and not layer.size
    floats = sum(math.prod(x.shape) for x in tensors) // (1 if reads else 2)
    x = tvm.runtime.tensor(np.ones((8, floats // 8 // ROW, ROW), np.float32))
    source = torch.from_dlpack(x)
    library = source.sum if reads else partial(torch.ones_like(source).copy_, source)
    return {f"{LIMIT}, loop": streaming(reads)(x), f"{LIMIT}, library": library}


def onnx_runtime(model, threads, x, y):
    session = peers.onnx_session(model.SerializeToString(), threads)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(x))
    binding.bind_ortvalue_output(model.graph.output[0].name, ort.OrtValue.ortvalue_from_numpy(y))
    return partial(session.run_with_iobinding, binding)


def openvino(model, threads, x, y):
    request = peers.openvino_request(model.SerializeToString(), threads, {"x": x})
    request.set_input_tensor(ov.Tensor(x, shared_memory=True))
    request.set_output_tensor(ov.Tensor(y, shared_memory=True))
    # The Python wrapper would convert the results on each call.
    return partial(ov._pyopenvino.InferRequest.infer, request, {}, True, False)


def measure(layer, thread_counts, rounds, only_ours):
    """Seconds by thread count and engine. All engines read the same buffers."""
    inputs, outputs = layer.ours(arrays := layer.inputs())
    tensors = [*map(tvm.runtime.tensor, arrays), *map(like, outputs)]
    views = [torch.from_dlpack(x) for x in tensors]
    given, y = views[: len(inputs)], views[len(inputs)]
    engines = {OURS: partial(tvm.tirx.build(ops.schedule(inputs + outputs, HOST), HOST), *tensors)}
    engines[OURS]()
    want = layer.torch(*given)
    torch.testing.assert_close(y, want[0] if isinstance(want, tuple) else want, atol=1e-4, rtol=0)
    engines |= limits(layer, tensors)
    has_peers = layer.kind != "gradient" and not only_ours
    if not only_ours:
        engines[TORCH] = partial(layer.torch, *given, out=y)
    if has_peers:
        stock = tvm.compile(
            layer.relax(arrays), HOST, relax_pipeline=relax.get_default_pipeline(HOST)
        )
        engines[STOCK] = partial(relax.VirtualMachine(stock, tvm.cpu())["main"], tensors[0])
    for threads in thread_counts:
        use_threads(threads)
        torch.set_num_threads(threads)
        if has_peers:
            arguments = layer.onnx(arrays), threads, given[0].numpy(), y.numpy()
            engines[peers.ONNX_RUNTIME] = onnx_runtime(*arguments)
            engines[peers.OPENVINO] = openvino(*arguments)
        calls = {name: lambda _, call=call: call() for name, call in engines.items()}
        times = {k: t.median for k, t in timing.race(calls, {}, rounds, seconds=0.04).items()}
        times[LIMIT] = min(times.pop(f"{LIMIT}, {way}") for way in ("loop", "library"))
        yield threads, times


def lead(times):
    return min((times[peer] for peer in PEERS if peer in times), default=math.nan) / times[OURS]


def summary(results):
    yield "| Kernel | Threads | Lead, geometric mean | Least lead | Worst over 4 MB, times memory |"
    yield "|---|--:|--:|--:|--:|"
    groups = {"Instance norm": ["norm"], "Pools": ["max", "avg"], "Gradient": ["gradient"]}
    for name, kinds in groups.items():
        for threads, by_layer in results.items():
            if own := {layer: t for layer, t in by_layer.items() if layer.kind in kinds}:
                leads = [lead(times) for times in own.values()]
                large = (t for layer, t in own.items() if 4 * math.prod(layer.shape) > LARGE)
                worst = max((times[OURS] / times[LIMIT] for times in large), default=math.nan)
                figures = statistics.geometric_mean(leads), min(leads), worst
                yield f"| {name} | {threads} | {' | '.join(f'{x:.2f}' for x in figures)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only layers whose name has one of these")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only-ours", action="store_true")
    parser.add_argument("--publish", action="store_true", help="rewrite the manual's figures")
    parser.add_argument("--avx2", action="store_true", help="hold every engine to AVX2")
    args = parser.parse_args()
    if args.avx2 and avx2.cpu_has("avx512f") and avx2.profile() == "host":
        raise SystemExit(avx2.run_held(sys.argv))
    use_threads(None)
    names = OURS, *PEERS, LIMIT
    table = [f"| Layer | From | Threads | {' | '.join(names)} | Lead |", "|---|---|" + "--:|" * 8]
    results = {threads: {} for threads in args.threads}
    print(*table, sep="\n")
    for layer in CPU_LAYERS:
        if any(word in str(layer) for word in args.words or [""]):
            for threads, times in measure(layer, args.threads, args.rounds, args.only_ours):
                results[threads][layer] = times
                cells = (
                    f"{1e6 * times[name]:,.{int(times[name] < 1e-4)}f}" if name in times else ""
                    for name in names
                )
                cells = str(layer), layer.network, str(threads), *cells, f"{lead(times):.2f}"
                table.append(f"| {' | '.join(cells)} |")
                print(table[-1], flush=True)
    print("", *summary(results), sep="\n")
    if args.publish and args.avx2:
        publish("kernels", [*summary(results)], part="AVX2")
    elif args.publish:
        leads = {n: {str(k): lead(t) for k, t in each.items()} for n, each in results.items()}
        ratio_chart("kernels", leads)
        publish(
            "kernels", [*summary(results), "", "![Lead on each layer](kernels.svg)", "", *table]
        )


if __name__ == "__main__":
    main()

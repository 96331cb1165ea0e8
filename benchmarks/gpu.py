"""Time the CUDA kernels and whole models beside PyTorch, stock TVM and a copy."""

import argparse
import os
import statistics
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
import tvm
import tvm_ffi
from layers import GPU_LAYERS
from networks import NETWORKS
from onnx_in_torch import as_function
from tvm import relax

import tvm_passes
from tvm_passes import ops

RUNS = 30


def median_time(call):
    """Microseconds between events, with L2 flushed before each run.

    The host queues the work while the GPU is held up, so no engine is charged for its launches.
    """
    flush, times = torch.empty(1 << 28, dtype=torch.uint8, device="cuda"), []
    for _ in range(RUNS + 3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(20_000_000)
        flush.sum()
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return statistics.median(times[3:])


def kernel_row(layer, target):
    inputs, outputs = layer.ours(arrays := layer.inputs())
    given = [torch.from_numpy(x).cuda() for x in arrays]
    results = [given[0].new_empty([int(n) for n in y.shape]) for y in outputs]
    tensors = [tvm_ffi.from_dlpack(x) for x in (*given, *results)]
    with target:
        ours = tvm.tirx.build(ops.schedule(inputs + outputs, target), target)
    ours(*tensors)
    want = layer.torch(*(x.float() for x in given))
    want = want[0] if isinstance(want, tuple) else want
    error = (results[0] - want).abs().max() / want.abs().max()
    moved = sum(x.nbytes for x in (*given, *results))
    source = torch.zeros(moved // 2, dtype=torch.uint8, device="cuda")
    torch.compiler.reset()
    engines = [
        partial(ours, *tensors),
        partial(torch.empty_like(source).copy_, source),
        partial(layer.torch, *given),
        partial(torch.compile(layer.torch, dynamic=False), *given),
    ]
    if layer.kind != "gradient":
        with target:
            pipeline = relax.get_default_pipeline(target)
            stock = tvm.compile(layer.relax(arrays), target, relax_pipeline=pipeline)
        engines.append(partial(relax.VirtualMachine(stock, tvm.cuda())["main"], tensors[0]))
    own, copy, *peers = times = list(map(median_time, engines))
    cells = [f"{time:.0f}" for time in times] + [""] * (5 - len(times))
    lead = min(peers) / own
    print(f"| {layer} | {' | '.join(cells)} | {copy / own:.0%} | {lead:.2f} | {error:.0e} |")
    return lead


def steady_time(call):
    """Milliseconds for one of many calls in a row, so an engine is charged for slow launches."""
    times = []
    for _ in range(6):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(RUNS):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / RUNS)
    return statistics.median(times[1:])


def in_graph(function, x):
    """What replays it. The first calls choose cuDNN's algorithms, which a capture cannot."""
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        function(x)
    return graph.replay


def model_row(name, batch, dtype, target):
    """Ours takes and gives float32. The peers are given their own type, channels-last."""
    (port,) = (proto := NETWORKS[name]()).graph.input
    port.type.tensor_type.shape.dim[0].dim_value = batch
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    shape = [n.dim_value for n in port.type.tensor_type.shape.dim]
    x = torch.from_numpy(np.random.default_rng(0).standard_normal(shape, np.float32)).cuda()
    model = tvm_passes.compile(proto, target, precision=dtype if dtype == "float16" else None)
    ours = partial(model.run, {port.name: x})
    got, want = torch.from_dlpack(ours()[0]), as_function(proto, x.device)(x)
    error = (got - want).abs().max() / want.abs().max()
    given = x.to(getattr(torch, dtype), memory_format=torch.channels_last)
    eager = as_function(proto, x.device, given.dtype, torch.channels_last)
    torch.compiler.reset()
    peers = [in_graph(each, given) for each in (eager, torch.compile(eager, dynamic=False))]
    own, *others = times = [*map(steady_time, (ours, *peers))]
    cells = " | ".join(f"{time:.3f}" for time in times)
    print(f"| {name} | {batch} | {cells} | {min(others) / own:.2f} | {error:.0e} |", flush=True)


def show_kernels(target):
    names = "Ours, us", "Copy", "PyTorch", "torch.compile", "Stock TVM", "Of the copy's speed"
    print(f"\n| Layer | {' | '.join(names)} | Lead | Error |\n|---|{'--:|' * 8}")
    leads = [kernel_row(layer, target) for layer in GPU_LAYERS]
    mean = statistics.geometric_mean(leads)
    print(f"\nLead: {mean:.2f} in geometric mean, {min(leads):.2f} at least")


def main():
    parts = "kernels", "float16", "float32"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "mobilenet_v2", "style_transfer"])
    parser.add_argument("--only", nargs="*", choices=parts, default=parts)
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 32])
    args = parser.parse_args()
    os.environ |= {"TVM_CUDA_COMPILE_MODE": "nvcc", "TVM_CUDA_NVCC_NO_FAST_MATH": "1"}
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    target = tvm_passes.target(Path(__file__).with_name("gpu.toml"))
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__} with TF32 off")
    for part in args.only:
        if part == "kernels":
            show_kernels(target)
            continue
        names = "Batch", "Ours, ms", "cuDNN", "torch.compile", "Lead", "From float32"
        print(f"\n| Model in {part} | {' | '.join(names)} |\n|---|{'--:|' * 6}")
        for name, batch in product(args.models, args.batches):
            model_row(name, batch, part, target)


if __name__ == "__main__":
    with torch.no_grad():
        main()

"""Time the TE schedules beside stock TVM, both built for a symbolic batch and image size."""

import argparse
import statistics
from functools import partial

import numpy as np
import tvm
from layers import CPU_LAYERS
from numpy.lib.stride_tricks import sliding_window_view
from tvm import te, topi
from tvm_threads import use_threads

import tvm_passes
from tvm_passes import ops
from tvm_passes._tvm import HAS_RELAY
from tvm_passes.compare import timing

HOST = tvm_passes.target("host")
OURS, STOCK = "TE schedule", "Stock TVM"
tensor = tvm.nd.array if HAS_RELAY else tvm.runtime.tensor


def symbolic(layer, dtype):
    """The channels stay fixed, as a network's weights fix them."""
    sizes = [te.var(f"size{i}", dtype) for i in range(len(layer.shape))]
    return (sizes[0], layer.shape[1], *sizes[2:])


def reference(layer, x, *vectors):
    x, plane = x.astype(np.float64), tuple(range(2, x.ndim))
    if layer.kind == "norm":
        scale, bias = (v.reshape(-1, *[1] * layer.rank) for v in vectors)
        deviation = np.sqrt(x.var(plane, keepdims=True) + 1e-5)
        return (x - x.mean(plane, keepdims=True)) / deviation * scale + bias
    if not layer.size:
        return (np.max if layer.kind == "max" else np.mean)(x, plane, keepdims=True)

    def each_axis(x, combine, fill):
        for axis in plane:
            widths = [(layer.pad * (i == axis),) * 2 for i in range(x.ndim)]
            x = sliding_window_view(np.pad(x, widths, constant_values=fill), layer.size, axis)
            x = x[(slice(None),) * axis + (slice(None, None, layer.stride),)]
            x = combine.reduce(np.moveaxis(x, -1, 0).copy())
        return x

    if layer.kind == "max":
        return each_axis(x, np.maximum, -np.inf)
    return each_axis(x, np.add, 0) / each_axis(np.ones_like(x[:1, :1]), np.add, 0)


def ours(layer, arrays, given, y):
    inputs, outputs = layer.ours(arrays, symbolic(layer, "int32" if HAS_RELAY else "int64"))
    s = ops.te_schedule(outputs, HOST)
    library = tvm.build(s, inputs + outputs, HOST) if HAS_RELAY else tvm.tirx.build(s.mod, HOST)
    return partial(library, *given, y)


def stock_relax(layer, arrays, given, y):
    module = layer.relax(arrays, symbolic(layer, "int64"))
    built = tvm.compile(module, HOST, relax_pipeline=tvm.relax.get_default_pipeline(HOST))
    return partial(tvm.relax.VirtualMachine(built, tvm.cpu())["main"], given[0])


def stock_topi(layer, arrays, given, y):
    """The compute and the schedule that Relay's strategy picks, with no virtual machine."""
    x, layout = te.placeholder(symbolic(layer, "int32")), "NC" + "DHW"[-layer.rank :]
    with HOST:
        if layer.size:
            window = ([n] * layer.rank for n in (layer.size, layer.stride, 1))
            pool, pads = getattr(topi.nn, f"pool{layer.rank}d"), [layer.pad] * 2 * layer.rank
            out = pool(x, *window, pads, layer.kind, False, layout, False)
            s = topi.x86.schedule_pool([out], layout)
        else:
            out = topi.nn.global_pool(x, layer.kind)
            s = topi.x86.schedule_adaptive_pool([out])
    with tvm.transform.PassContext(opt_level=3, config={"tir.disable_cse_tir": True}):
        return partial(tvm.build(s, [x, out], HOST), given[0], y)


def stock_relay(layer, arrays, given, y):
    """Relay takes a norm apart into several kernels, which its virtual machine calls."""
    from tvm import relay

    x = relay.var("x", shape=(relay.Any(), layer.shape[1], *[relay.Any()] * layer.rank))
    module = tvm.IRModule.from_expr(relay.nn.instance_norm(x, *map(relay.const, arrays[1:])))
    with tvm.transform.PassContext(opt_level=3, config={"tir.disable_cse_tir": True}):
        machine = tvm.runtime.vm.VirtualMachine(relay.vm.compile(module, HOST), tvm.cpu())
    machine.set_input("main", given[0])
    return partial(machine.invoke, "main")


def measure(layer, thread_counts, rounds):
    """Seconds by thread count and engine."""
    arrays = layer.inputs()
    want = reference(layer, *arrays)
    stock = (stock_topi if layer.is_pool else stock_relay) if HAS_RELAY else stock_relax
    given, engines = [*map(tensor, arrays)], {}
    # Stock TVM adds float32 terms one after another.
    for name, build, tolerance in (OURS, ours, 1e-5), (STOCK, stock, 1e-2):
        y = tensor(np.full(want.shape, np.nan, layer.dtype))
        engines[name] = call = build(layer, arrays, given, y)
        got = y if (result := call()) is None else result
        assert np.abs(got.numpy() - want).max() <= tolerance * np.abs(want).max(), (name, layer)
    for threads in thread_counts:
        use_threads(threads)
        calls = {name: lambda _, call=call: call() for name, call in engines.items()}
        yield (
            threads,
            {k: t.median for k, t in timing.race(calls, {}, rounds, seconds=0.04).items()},
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only layers whose name has one of these")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    use_threads(None)
    leads = {}
    print(f"| Layer | Threads | {OURS}, us | {STOCK}, us | Lead |", "|---|" + "--:|" * 4, sep="\n")
    for layer in CPU_LAYERS:
        # Stock TVM has no gradient of an instance norm.
        if layer.kind != "gradient" and any(word in str(layer) for word in args.words or [""]):
            for threads, times in measure(layer, args.threads, args.rounds):
                group = "Pools" if layer.is_pool else "Instance norm"
                leads.setdefault((group, threads), []).append(lead := times[STOCK] / times[OURS])
                cells = " | ".join(f"{1e6 * times[name]:,.1f}" for name in (OURS, STOCK))
                print(f"| {layer} | {threads} | {cells} | {lead:.2f} |", flush=True)
    print(
        "\n| Kernel | Threads | Lead, geometric mean | Least lead |", "|---|" + "--:|" * 3, sep="\n"
    )
    for (group, threads), each in leads.items():
        print(f"| {group} | {threads} | {statistics.geometric_mean(each):.2f} | {min(each):.2f} |")


if __name__ == "__main__":
    main()

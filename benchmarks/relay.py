"""Time `relay.build` under our context beside the stock build, on TVM 0.19, as a Markdown table."""

import argparse
import itertools

import numpy as np
import tvm
from tvm import relay
from tvm.contrib import graph_executor

import tvm_passes
from tvm_passes.compare import timing
from tvm_passes.runtime.threads import use_threads

RNG = np.random.default_rng(0)
ROUNDS = 31


def const(*shape, low=0.5, high=1.5):
    return relay.const(RNG.uniform(low, high, shape).astype(np.float32))


def shape(x):
    return [int(n) for n in relay.transform.InferTypeLocal(x).shape]


def conv(x, channels, size, stride=1, pad=None):
    _, depth, *plane = shape(x)
    kernel, limit = [size] * len(plane), (3 / depth / size ** len(plane)) ** 0.5
    return getattr(relay.nn, f"conv{len(plane)}d")(
        x,
        const(channels, depth, *kernel, low=-limit, high=limit),
        strides=stride,
        padding=size // 2 if pad is None else pad,
        channels=channels,
        kernel_size=kernel,
    )


def conv_bn(x, channels, *args):
    gamma, variance = const(channels), const(channels)
    beta, mean = (const(channels, low=-0.3, high=0.3) for _ in range(2))
    return relay.nn.batch_norm(conv(x, channels, *args), gamma, beta, mean, variance)[0]


def norm(x):
    return relay.nn.instance_norm(x, const(shape(x)[1]), const(shape(x)[1], low=-0.3, high=0.3))


def classifier(x, classes):
    x = relay.nn.batch_flatten(x)
    return relay.nn.dense(x, const(classes, shape(x)[1], low=-0.1, high=0.1))


def resnet18(x):
    x = relay.nn.max_pool2d(relay.nn.relu(conv_bn(x, 64, 7, 2)), 3, 2, padding=1)
    for level, block in itertools.product(range(4), range(2)):
        width, stride = 64 << level, 2 if level and not block else 1
        y = conv_bn(relay.nn.relu(conv_bn(x, width, 3, stride)), width, 3)
        x = relay.nn.relu(y + (conv_bn(x, width, 1, stride) if stride > 1 else x))
    return classifier(relay.nn.global_avg_pool2d(x), 1000)


def audio1d(x):
    """The M5 network of Dai et al. Relay makes each row one vector, so long ones never compile."""
    for layer in (32, 80, 16), (32, 3), (64, 3), (64, 3):
        x = relay.nn.max_pool1d(relay.nn.relu(conv_bn(x, *layer)), 4, 4)
    return classifier(relay.nn.global_avg_pool1d(x), 35)


def style_transfer(x):
    """The image transformation network of Johnson et al."""

    def layer(x, channels, size, stride=1):
        x = relay.nn.mirror_pad(x, [(0, 0)] * 2 + [(size // 2,) * 2] * 2, "REFLECT")
        return conv(x, channels, size, stride, pad=0)

    for sizes in (32, 9), (64, 3, 2), (128, 3, 2):
        x = relay.nn.relu(norm(layer(x, *sizes)))
    for _ in range(5):
        x += norm(layer(relay.nn.relu(norm(layer(x, 128, 3))), 128, 3))
    for channels in 64, 32:
        x = relay.nn.relu(norm(layer(relay.nn.upsampling(x, 2, 2), channels, 3)))
    return layer(x, 3, 9)


NETWORKS = {
    "resnet18": (resnet18, (1, 3, 224, 224)),
    "audio1d": (audio1d, (1, 1, 4080)),
    "style_transfer": (style_transfer, (1, 3, 256, 256)),
    "instance_norm": (norm, (1, 32, 256, 256)),
}


def executor(module, context, x):
    # This build's LLVM rejects some of TVM's own kernels unless the pass is off.
    with context(opt_level=3, config={"tir.disable_cse_tir": True}):
        library = relay.build(module, tvm_passes.target("host"))
    graph = graph_executor.GraphModule(library["default"](tvm.cpu()))
    graph.run(x=x)
    return graph


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=", ".join(NETWORKS))
    use_threads(None)
    print("| Model | Threads | Our context, ms | Stock, ms | Ratio | Difference |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in parser.parse_args().models or NETWORKS:
        network, sizes = NETWORKS[name]
        module = tvm.IRModule.from_expr(network(relay.var("x", shape=sizes)))
        x = RNG.normal(size=sizes).astype(np.float32)
        contexts = tvm_passes.relay.PassContext, tvm.transform.PassContext
        graphs = [executor(module, context, x) for context in contexts]
        got, want = (graph.get_output(0).numpy() for graph in graphs)
        difference = np.abs(got - want).max() / np.abs(want).max()
        for threads in 1, 2:
            use_threads(threads)
            engines = {str(i): lambda _, graph=graph: graph.run() for i, graph in enumerate(graphs)}
            ours, stock = (1e3 * time.median for time in timing.race(engines, {}, ROUNDS).values())
            cells = f"{ours:.2f} | {stock:.2f} | {stock / ours:.2f} | {difference:.0e}"
            print(f"| {name} | {threads} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

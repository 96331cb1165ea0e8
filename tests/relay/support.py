"""Helpers for the tests that run on TVM 0.19. Without Relay they fail here, and do not skip."""

import json
import os
import re
import sys
import types
import warnings

import numpy as np
import onnx
import tvm
from tvm import relay
from tvm.contrib import graph_executor

import tvm_passes
from tests.reference import interpreter
from tvm_passes.relay.graph import to_relay

os.environ["TOPHUB_LOCATION"] = "NONE"
HOST = tvm_passes.target("host")
FOR_STOCK_KERNELS = {"tir.disable_cse_tir": True}
"""Without it this build's LLVM rejects TVM's resize and conv3d. Our kernels must not need it."""

# Relay's importer wants a module that onnx has since dropped.
sys.modules["onnx.mapping"] = types.SimpleNamespace(
    TENSOR_TYPE_TO_NP_TYPE={
        kind: onnx.helper.tensor_dtype_to_np_dtype(kind)
        for kind in onnx.helper.get_all_tensor_dtypes()
    }
)


def imported(model, **options):
    with warnings.catch_warnings(action="ignore"):
        return relay.frontend.from_onnx(model, **options)


def random(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).uniform(0.5, 1.5, shape).astype(dtype)


def normal(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


def laid_out(array, plain, layout):
    return np.ascontiguousarray(array.transpose([plain.index(letter) for letter in layout]))


def stored(x, layout):
    """A channels-first array in one of Relay's layouts."""
    if layout.endswith("4c"):
        x = x.reshape(len(x), -1, 4, *x.shape[2:])
        return np.ascontiguousarray(np.moveaxis(x, 2, -1))
    return np.ascontiguousarray(np.moveaxis(x, 1, layout.index("C")))


def conv(x, w, layout="NCHW", groups=1, pad=None):
    """`w` is OIHW. Unless `pad` is given, the image keeps its size."""
    order, pad = "OIHW" if layout == "NCHW" else "HWIO", w.shape[-1] // 2 if pad is None else pad
    sizes = {"groups": groups, "channels": len(w), "kernel_size": w.shape[2:], "padding": pad}
    weights = const(laid_out(w, "OIHW", order))
    return relay.nn.conv2d(x, weights, data_layout=layout, kernel_layout=order, **sizes)


def const(array):
    return relay.Constant(tvm.nd.array(array))


def module_of(build, **inputs):
    variables = {k: relay.var(k, shape=x.shape, dtype=x.dtype.name) for k, x in inputs.items()}
    return tvm.IRModule.from_expr(relay.Function([*variables.values()], build(**variables)))


def build(module, params=None, target=HOST, opt_level=3, **options):
    with tvm_passes.relay.PassContext(opt_level, **options) as context:
        return relay.build(module, target, params=params), context.report


def run(library, **inputs):
    executor = graph_executor.GraphModule(library["default"](tvm.cpu()))
    executor.run(**inputs)
    return [executor.get_output(i).numpy() for i in range(executor.get_num_outputs())]


def kernels(library):
    """The functions that a graph calls, in order, less prefix and number."""
    nodes = json.loads(library.get_graph_json())["nodes"]
    names = (node["attrs"]["func_name"] for node in nodes if node["op"] == "tvm_op")
    return [re.sub(r"^tvmgen_default_fused_|_\d+$", "", name) for name in names]


def calls(module, name):
    return module.astext(show_meta_data=False).count(f"{name}(")


def constants(module):
    found = []
    relay.analysis.post_order_visit(module["main"], found.append)
    return [expr.data.numpy() for expr in found if isinstance(expr, relay.Constant)]


def batch_norm(x, channels, axis=1, dtype="float32", **options):
    """A Relay BatchNorm, and the function that it is of a channels-first float64 array."""
    rng = np.random.default_rng(channels)
    parts = rng.uniform(0.5, 2, (4, channels)).astype(dtype)
    parts[0, ::2] *= -1
    y = relay.nn.batch_norm(x, *map(to_relay, parts), axis, epsilon := 2**-10, **options)[0]
    gamma, beta, mean, variance = parts.astype(np.float64)
    gamma = gamma if options.get("scale", True) else np.ones(channels)
    beta = beta if options.get("center", True) else np.zeros(channels)
    return y, lambda x: interpreter.batch_norm(x, gamma, beta, mean, variance, epsilon)

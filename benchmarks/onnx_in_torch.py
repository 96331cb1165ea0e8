"""The networks of `networks.py`, run by PyTorch one node at a time, as its eager mode would."""

from collections import Counter

import torch
from onnx import helper, numpy_helper
from torch.nn import functional as f
from torch.nn.utils import fuse_conv_bn_weights


def _conv(x, w, b=None, *, strides, pads, group=1, **_):
    return f.conv2d(x, w, b, strides, pads[:2], groups=group)


def _pool(pool):
    return lambda x, kernel_shape, strides, pads=(0, 0): pool(x, kernel_shape, strides, pads[:2])


_OPERATORS = {
    "Add": torch.add,
    "AveragePool": _pool(f.avg_pool2d),
    "BatchNormalization": lambda x, g, b, mean, variance: f.batch_norm(x, mean, variance, g, b),
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _conv,
    "Flatten": lambda x: x.flatten(1),
    "Gemm": lambda x, w, b, transB=0: f.linear(x, w if transB else w.T, b),
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "InstanceNormalization": lambda x, g, b: f.instance_norm(x, weight=g, bias=b),
    "MaxPool": _pool(f.max_pool2d),
    "Pad": lambda x, pads, mode: f.pad(x, [pads[3], pads[7], pads[2], pads[6]], mode.decode()),
    "Relu": f.relu,
    "Resize": lambda x, _, scales, **__: f.interpolate(x, scale_factor=scales[2:]),
}
_NUMBERS = ("Clip", "Pad", "Resize")
"""Their constants stay on the host."""


def as_function(model, device, dtype=torch.float32, layout=torch.contiguous_format):
    """A BatchNorm that alone reads a convolution is folded into it, as PyTorch's users do."""
    graph, steps = model.graph, {}
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    constants, readers = {"": None}, Counter(name for node in graph.node for name in node.input)
    for node in graph.node:
        for name in arrays.keys() & set(node.input):
            array, is_number = arrays[name], node.op_type in _NUMBERS
            constants[name] = array.tolist() if is_number else torch.tensor(array)
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        step, x = (_OPERATORS[node.op_type], list(node.input), attributes), node.input[0]
        is_foldable = readers[x] == 1 and x in steps and steps[x][0] is _conv
        if node.op_type == "BatchNormalization" and is_foldable:
            _, (x, weights, *bias), attributes = steps.pop(x)
            gamma, shift, mean, variance = (constants[name] for name in node.input[1:])
            given = (
                constants[weights],
                constants[[*bias, ""][0]],
                mean,
                variance,
                1e-5,
                gamma,
                shift,
            )
            constants[weights], constants[node.input[2]] = fuse_conv_bn_weights(*given)
            step = _conv, [x, weights, node.input[2]], attributes
        steps[node.output[0]] = step
    for name, x in constants.items():
        if isinstance(x, torch.Tensor):
            own = layout if x.ndim == 4 else torch.preserve_format
            constants[name] = x.detach().to(device, dtype, memory_format=own)
    first, last = graph.input[0].name, graph.output[0].name

    def run(x):
        values = constants | {first: x}
        for output, (operator, inputs, attributes) in steps.items():
            values[output] = operator(*(values[name] for name in inputs), **attributes)
        return values[last]

    return run

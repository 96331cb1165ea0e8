"""Pools and instance norms of well-known networks, as each engine spells them."""

from dataclasses import dataclass

import numpy as np
import onnx
from tvm import relax, te

from tvm_passes import ops
from tvm_passes.compare.net import Net


@dataclass(frozen=True)
class Layer:
    network: str
    kind: str
    """"norm", "gradient", "max" or "avg"."""
    shape: tuple[int, ...]
    size: int = 0
    """Of the window on each axis. 0 is the whole plane."""
    stride: int = 1
    pad: int = 0
    dtype: str = "float32"

    @property
    def is_pool(self):
        return self.kind in ("max", "avg")

    @property
    def rank(self):
        return len(self.shape) - 2

    def __str__(self):
        name = f"{self.kind} {self.size}/{self.stride}" if self.size else f"global {self.kind}"
        name = f"{name if self.is_pool else self.kind}, {'x'.join(map(str, self.shape))}"
        return name if self.dtype == "float32" else f"{name}, {self.dtype}"

    def inputs(self):
        """x, and then the scale and the bias, or the scale, dy and the statistics."""
        rng = np.random.default_rng(0)

        def random(*shape):
            return rng.standard_normal(shape, np.float32).astype(self.dtype)

        x, channels = random(*self.shape), self.shape[1]
        if self.kind != "gradient":
            return [x] if self.is_pool else [x, random(channels), random(channels)]
        planes = x.reshape(len(x) * channels, -1)
        stats = planes.mean(1, np.float64), (planes.var(1, np.float64) + 1e-5) ** -0.5
        return [x, random(channels), random(*self.shape), *(s.astype(self.dtype) for s in stats)]

    def _attributes(self):
        window = {"kernel_shape": [self.size] * self.rank, "strides": [self.stride] * self.rank}
        return window | {"pads": [self.pad] * 2 * self.rank}

    def ours(self, arrays, shape=None):
        """The TE inputs and outputs. `shape` is that of x, if it is to be symbolic."""
        shape = shape or self.shape
        shapes = [shape, shape[1:2], shape[1:2]]
        if self.kind == "gradient":
            shapes[2:] = [shape, *[(shape[0] * shape[1],)] * 2]
        inputs = [
            te.placeholder(*pair) for pair in zip(shapes, [self.dtype] * len(arrays), strict=False)
        ]
        if self.kind == "gradient":
            return inputs, list(ops.instance_norm_grad(*inputs))
        if self.kind == "norm":
            return inputs, [ops.instance_norm(*inputs)]
        if not self.size:
            return inputs, [getattr(ops, f"global_{self.kind}_pool")(*inputs)]
        return inputs, [getattr(ops, f"{self.kind}_pool")(*inputs, **self._attributes())]

    def onnx(self, arrays) -> onnx.ModelProto:
        net, name = Net(), {"max": "MaxPool", "avg": "AveragePool"}.get(self.kind)
        x = net.input(*self.shape, name="x")
        if self.kind == "norm":
            return net.model(net.op("InstanceNormalization", x, *map(net.constant, arrays[1:])))
        attributes = self._attributes() if self.size else {}
        return net.model(net.op(name if self.size else f"Global{name}", x, **attributes))

    def relax(self, arrays, shape=None):
        """A module whose `main` takes x."""
        x, plane = (
            relax.Var("x", relax.TensorType(shape or self.shape, self.dtype)),
            [*range(2, 2 + self.rank)],
        )
        if self.kind == "norm":
            y = relax.op.nn.instance_norm(x, *map(relax.const, arrays[1:]), 1, plane)
        elif self.size:
            pool = getattr(relax.op.nn, f"{self.kind}_pool{self.rank}d")
            y = pool(x, *map(tuple, self._attributes().values()))
        else:
            y = (relax.op.max if self.kind == "max" else relax.op.mean)(x, plane, keepdims=True)
        builder = relax.BlockBuilder()
        with builder.function("main", [x]):
            with builder.dataflow():
                y = builder.emit_output(y)
            builder.emit_func_output(y)
        return builder.get()

    def torch(self, x, *others, out=None):
        """`out` is used where PyTorch takes one."""
        # The environment of TVM 0.19 has no PyTorch.
        import torch
        from torch.nn import functional

        if self.kind == "norm":
            return functional.instance_norm(x, weight=others[0], bias=others[1])
        if self.kind == "gradient":
            # What autograd calls for an instance norm, less autograd's own cost.
            (scale, dy, mean, inv_std), images = others, len(x)
            dy, x = (each.view(1, -1, *x.shape[2:]) for each in (dy, x))
            stats = None, None, mean.float(), inv_std.float()
            dx, *vectors = torch.ops.aten.native_batch_norm_backward(
                dy, x, scale.float().repeat(images), *stats, True, 1e-5, [True] * 3
            )
            return dx.view(self.shape), *(v.view(images, -1).sum(0) for v in vectors)
        if not self.size:
            reduce = torch.amax if self.kind == "max" else torch.mean
            return reduce(x, [*range(2, x.ndim)], keepdim=True, out=out)
        pool = getattr(functional, f"{self.kind}_pool{self.rank}d")
        options = {"count_include_pad": False} if self.kind == "avg" else {}
        options |= {"out": out} if options and out is not None else {}
        return pool(x, self.size, self.stride, self.pad, **options)


CPU_LAYERS = [
    Layer("pix2pix", "norm", (1, 512, 16, 16)),
    Layer("IBN-Net", "norm", (8, 128, 14, 14)),
    Layer("PatchGAN", "norm", (1, 512, 31, 31)),
    Layer("style transfer", "norm", (1, 128, 64, 64)),
    Layer("wav2vec 2.0", "norm", (1, 512, 3199)),
    Layer("style transfer", "norm", (1, 32, 256, 256)),
    Layer("style transfer", "norm", (1, 3, 720, 1280)),
    Layer("pix2pixHD", "norm", (1, 64, 512, 512)),
    Layer("nnU-Net", "norm", (1, 32, 80, 96, 96)),
    Layer("AlexNet", "max", (1, 256, 13, 13), 3, 2),
    Layer("GoogLeNet", "max", (1, 480, 14, 14), 3, 1, 1),
    Layer("VGG", "max", (1, 512, 14, 14), 2, 2),
    Layer("YOLOv5", "max", (1, 256, 20, 20), 5, 1, 2),
    Layer("AlexNet", "max", (1, 96, 55, 55), 3, 2),
    Layer("ResNet", "max", (1, 64, 112, 112), 3, 2, 1),
    Layer("Inception-v3", "max", (1, 64, 147, 147), 3, 2),
    Layer("M5", "max", (4, 128, 7981), 4, 4),
    Layer("VGG", "max", (1, 64, 224, 224), 2, 2),
    Layer("3D U-Net", "max", (1, 32, 64, 64, 64), 2, 2),
    Layer("ResNet", "max", (32, 64, 112, 112), 3, 2, 1),
    Layer("Inception-v3", "avg", (1, 1280, 8, 8), 3, 1, 1),
    Layer("Inception-v3", "avg", (1, 288, 35, 35), 3, 1, 1),
    Layer("DenseNet", "avg", (1, 128, 56, 56), 2, 2),
    Layer("DenseNet", "avg", (32, 256, 28, 28), 2, 2),
    Layer("ResNet", "avg", (1, 2048, 7, 7)),
    Layer("EfficientNet", "avg", (1, 672, 14, 14)),
    Layer("EfficientNet", "avg", (1, 96, 112, 112)),
    Layer("ResNet", "avg", (128, 2048, 7, 7)),
    Layer("CBAM", "max", (1, 256, 56, 56)),
    Layer("IBN-Net", "gradient", (8, 128, 14, 14)),
    Layer("style transfer", "gradient", (1, 128, 64, 64)),
    Layer("style transfer", "gradient", (4, 32, 256, 256)),
]

GPU_LAYERS = [
    Layer("CycleGAN", "norm", (16, 64, 128, 128)),
    Layer("CycleGAN", "norm", (16, 256, 64, 64), dtype="float16"),
    Layer("pix2pixHD", "norm", (1, 32, 1024, 1024)),
    Layer("pix2pixHD", "norm", (1, 32, 1024, 1024), dtype="float16"),
    Layer("PatchGAN", "norm", (32, 512, 31, 31)),
    Layer("CycleGAN", "gradient", (16, 256, 64, 64)),
    Layer("ResNet", "max", (32, 64, 112, 112), 3, 2, 1),
    Layer("ResNet", "max", (32, 64, 112, 112), 3, 2, 1, "float16"),
    Layer("Inception-v3", "avg", (32, 288, 35, 35), 3, 1, 1),
    Layer("DenseNet", "avg", (32, 128, 56, 56), 2, 2),
    Layer("ResNet", "avg", (128, 2048, 7, 7)),
    Layer("EfficientNet", "avg", (16, 96, 112, 112)),
    Layer("CBAM", "max", (32, 256, 56, 56)),
]

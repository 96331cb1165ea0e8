"""The names of the Relax operators that come in families."""

CONVS = ("conv1d", "conv2d", "conv3d")
TRANSPOSED_CONVS = tuple(f"{conv}_transpose" for conv in CONVS)
MAX_POOLS = ("max_pool1d", "max_pool2d", "max_pool3d")
AVERAGE_POOLS = ("avg_pool1d", "avg_pool2d", "avg_pool3d")
ADAPTIVE_POOLS = tuple(f"adaptive_{pool}" for pool in AVERAGE_POOLS)
RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten", "batch_flatten")
PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
"""Relax's name for each mode of ONNX, whose names the kernels use."""

"""The private parts of Relax and of its virtual machine that we rely on."""

from __future__ import annotations

from tvm import relax

_FIRST_GPU = 2, 0
"""As DLPack numbers it."""


def to_first_gpu(x: relax.Expr) -> relax.Expr:
    return relax.call_pure_packed("vm.builtin.to_device", x, *_FIRST_GPU, ty_args=x.ty)


def read_on_host(vector: relax.Expr) -> relax.Expr:
    """A vector of one int64, on any device, as a shape. The host waits for it."""
    ty = relax.ShapeType(ndim=1)
    return relax.call_pure_packed("vm.builtin.tensor_to_shape", vector, ty_args=ty)

"""A kernel that makes a contiguous copy of a caller's tensor, whatever its strides."""

from __future__ import annotations

from ..._tvm import PrimFunc, buffer, index
from ..._tvm.cuda import placed_at
from ..specs import Array, Shape
from .builder import GpuBuilder
from .gpu import Gpu


def gather(shape: Shape, itemsize: int, gpu: Gpu) -> PrimFunc:
    """Takes the copy, as unsigned integers; the address of the first element; and each axis's
    stride, in elements. A stride may be zero or negative."""
    code, dtype = GpuBuilder(gpu), f"uint{8 * itemsize}"
    copy = code.argument(Array(shape, dtype), "copy")
    address, *strides = (code.scalar_argument("int64", "x") for _ in range(1 + len(shape)))
    with code.each(*shape) as at:
        offset = sum(i * stride for i, stride in zip(at, strides, strict=True))
        code.emit(
            placed_at(element := buffer([index(1)], dtype, "element"), address + offset * itemsize)
        )
        code.store(copy, at, element[index(0)])
    return code.kernel("gather", copy.array).func

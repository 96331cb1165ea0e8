"""All that differs between the two versions of TVM, and every use of its private parts.

This module has one name for each thing that TVM 0.27 (Relax) and 0.19 (Relay) spell differently.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import tvm
from tvm import te

from ..errors import Error

HAS_RELAY = find_spec("tvm.relay") is not None

if TYPE_CHECKING or not HAS_RELAY:
    from . import v0_27 as _version
else:
    from . import v0_19 as _version

tir: Any = _version.tir
Expr: TypeAlias = Any
"""A scalar expression, or a Python number that stands for one."""
Block: TypeAlias = Any
Loop: TypeAlias = Any
PrimFunc: TypeAlias = Any
Schedule: TypeAlias = Any
BlockNode: Any = _version.BlockNode
Allocation: Any = _version.Allocation
ScheduleError = _version.scheduling.schedule.ScheduleError
Call, Load = _version.Call, _version.Load
dtype_of, get_block = _version.dtype_of, _version.get_block
map_nodes, nodes_of = _version.map_nodes, _version.nodes_of
buffer, allocating, arguments = _version.buffer, _version.allocating, _version.arguments
NO_ALIAS, loaded, rooted = _version.NO_ALIAS, _version.loaded, _version.rooted
Analyzer, barrier, prefetch = _version.Analyzer, _version.barrier, _version.prefetch
sealed, opaque, is_valid_cpu = _version.sealed, _version.opaque, _version.is_valid_cpu

ON_STACK = "disable_lower_builtin"
"""The annotation that keeps an allocation from TVM's workspace allocator."""
_STACK_ELEMENTS = 4096
_LOWER_BLOCKS = tvm.transform.Sequential(
    [
        _version.scheduling.transform.LowerInitBlock(),
        _version.scheduling.transform.PlanAndUpdateBufferAllocationLocation(),
        _version.scheduling.transform.ConvertBlocksToOpaque(),
        _version.scheduling.transform.CompactBufferAllocation(),
        _version.scheduling.transform.LowerMatchBuffer(),
        _version.scheduling.transform.LowerOpaqueBlock(),
    ]
)


def wrong_version(name: str) -> Error:
    """For a feature that needs the other version of TVM."""
    if HAS_RELAY:
        return Error(
            f"{name} needs the Relax of TVM 0.27, and TVM {tvm.__version__} is installed: use "
            "tvm_passes.relay with this one, or `pip install apache-tvm` in another environment"
        )
    return Error(
        f"{name} needs Relay, which TVM {tvm.__version__} does not have: use tvm_passes.relax with "
        "this one, or install tvm-passes with `pip install --no-deps` beside a TVM 0.19"
    )


def unavailable(name: str) -> Any:
    """Stands in for a function or a class that needs the other version of TVM."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise wrong_version(name)

    return refuse


@_version.register_error
class TvmPassesError(Error):
    """TVM rebuilds an exception that leaves a pass from the name of its class."""


_version.register_error("KeyboardInterrupt", KeyboardInterrupt)


@contextmanager
def keeping_errors() -> Iterator[None]:
    """Around the body of a pass, so that an `Error` is still one when the caller gets it."""
    try:
        yield
    except Error as error:
        raise TvmPassesError(str(error)) from error


def operator(value: Any) -> str | None:
    """The last part of the name of the operator that `value` calls: "conv2d", "exp"."""
    if isinstance(value, Call) and isinstance(value.op, tvm.ir.Op):
        return str(value.op.name).rpartition(".")[2]
    return None


def index(value: Expr) -> Expr:
    """`value` as a 64-bit index. TVM narrows indices again wherever 32 bits are enough."""
    return tir.const(value, "int64") if isinstance(value, int) else value


def prim_func(tensors: Sequence[te.Tensor]) -> PrimFunc:
    return te.create_prim_func(list(tensors), index_dtype_override="int64")


def schedule_of(func: PrimFunc) -> Schedule:
    return _version.scheduling.Schedule(func, error_render_level="fast")


def contains(
    root: Any, kind: type | tuple[type, ...], test: Callable[[Any], bool] = lambda _: True
) -> bool:
    """Whether `root` has a node of a kind that passes `test`."""
    return any(map(test, nodes_of(root, kind)))


def calls_runtime(kernel: PrimFunc) -> bool:
    return contains(kernel, Call, lambda call: "packed" in (operator(call) or ""))


def substituted(body: Expr, name: Expr, value: Expr) -> Expr:
    return map_nodes(body, tir.Var, lambda var: value if var.same_as(name) else var)


def variables_in(expr: Expr) -> list[Expr]:
    return list(tir.analysis.undefined_vars(expr))


def unrooted(body: Any) -> Any:
    """A function's body, less its root block if it has one."""
    return body.block.body if hasattr(body, "block") else body


def on_stack(func: PrimFunc) -> PrimFunc:
    """Keep the small buffers of a function without blocks on the stack.

    TVM takes a buffer of 1 kB or more from its workspace allocator, and LLVM cannot keep such a
    buffer in registers.
    """

    def marked(node: Any) -> Any:
        sizes = (int(n) if isinstance(n, tir.IntImm) else math.inf for n in _version.shape_of(node))
        if math.prod(sizes) > _STACK_ELEMENTS:
            return node
        return _version.annotated(node, {ON_STACK: tir.const(True)})

    return map_nodes(func, Allocation, marked)


def lower_blocks(func: PrimFunc, small_on_stack: bool = True) -> PrimFunc:
    """A scheduled function as plain loops."""
    # These passes are ours, and no business of the caller's instruments or `disabled_pass`.
    with tvm.transform.PassContext():
        func = _LOWER_BLOCKS(tvm.IRModule({"main": func}))["main"]
    return on_stack(func) if small_on_stack else func

"""The table of decompositions that a program goes through before it is exported."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

import torch

OPSET = 20
CUMPROD_OPSET = 26
"""The first opset with CumProd. No other operator that the exporter writes changed since OPSET."""

Tensor: TypeAlias = Any
Rule: TypeAlias = Callable[..., Any]
"""Takes an operator's arguments, and computes it from others. With `NotImplemented` it leaves the
operator to the exporter. A size may be symbolic, and then nothing may branch on it."""

aten: Any = torch.ops.aten
_OURS: dict[Any, Rule] = {}
_KEPT_WHOLE: list[Any] = []


def rule(*operators: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _OURS.update(dict.fromkeys(operators, function))
        return function

    return register


def keep_whole(*operators: Any) -> None:
    """Leave undecomposed what the exporter gets right and we have a kernel or fold rule for."""
    _KEPT_WHOLE.extend(operators)


@cache
def default_rules() -> dict[Any, Rule]:
    """PyTorch's own decompositions, by operator."""
    return dict(torch.export.default_decompositions().items())


def decompositions() -> Any:
    table = torch.export.default_decompositions()
    for operator in _KEPT_WHOLE:
        table.pop(operator, None)
    table.update(_OURS)
    return table


def in_onnx(kind: str, inputs: Sequence[Tensor | None], like: Tensor, **attributes: Any) -> Tensor:
    """A node of an ONNX operator, whose result has the type of `like`."""
    return torch.onnx.ops.symbolic(kind, inputs, attributes, dtype=like.dtype, shape=like.shape)


def scalar(value: Any, dtype: torch.dtype) -> Tensor:
    """`value` as a tensor, if it is a number."""
    is_tensor = isinstance(value, torch.Tensor)
    return value.to(dtype) if is_tensor else torch.scalar_tensor(value, dtype=dtype)


def promoted(*operands: Any) -> list[Tensor]:
    return [scalar(x, torch.result_type(*operands)) for x in operands]


def each_axis(sizes: Sequence[Any], rank: int) -> list[Any]:
    """One size may stand for all the axes of a window."""
    return list(sizes) * (rank // len(sizes))


def is_fixed(*sizes: Any) -> bool:
    return all(isinstance(n, int) for n in sizes)


def is_narrow(x: Tensor) -> bool:
    return x.dtype in (torch.float16, torch.bfloat16)


def is_short(x: Tensor) -> bool:
    """Bools, and integers under 32 bits, which many of ONNX's operators do not take."""
    return not x.is_floating_point() and x.dtype.itemsize < 4


def widened(x: Tensor) -> Tensor:
    """`x` in the dtype that PyTorch does float arithmetic in."""
    return x if x.dtype == torch.float64 else x.float()


def float_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a float function of `x`, such as `log`."""
    return x.dtype if x.is_floating_point() else torch.get_default_dtype()

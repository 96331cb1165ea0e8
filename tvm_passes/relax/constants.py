"""Constant expressions: in numpy where it can, since TVM builds a kernel for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax

from .._tvm.nodes import operator
from .op_names import RESHAPES
from .values import ints, static_shape

Known = Callable[[relax.Expr], np.ndarray | None]

_EXACT: dict[str, Callable[..., np.ndarray]] = {
    **dict.fromkeys(RESHAPES, lambda _, shape, x: x.reshape(shape)),
    "astype": lambda _, shape, x: x,
    "broadcast_to": lambda _, shape, x: np.broadcast_to(x, shape),
    "permute_dims": lambda attrs, shape, x: x.transpose(attrs.axes and ints(attrs.axes)),
    "full": lambda _, shape, x: np.full(shape, x),
    "zeros": lambda _, shape: np.zeros(shape),
    "ones": lambda _, shape: np.ones(shape),
    "isnan": lambda _, shape, x: np.isnan(x),
    "where": lambda _, shape, *args: np.where(*args),
}
_FLOAT_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negative": np.negative,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x.astype(np.float64)),
}


def to_numpy(constant: tvm.ir.GenericConst) -> np.ndarray | None:
    tensor = constant.value
    if not isinstance(tensor, tvm.runtime.Tensor):
        return None
    shareable = tensor.device == tvm.cpu() and str(tensor.dtype).startswith(("float32", "float64"))
    return np.from_dlpack(tensor) if shareable else tensor.numpy()


def to_relax(array: np.ndarray) -> tvm.ir.GenericConst:
    """Unlike `relax.const` on an array, this never narrows float64 or int64."""
    return relax.const(tvm.runtime.tensor(np.asarray(array, order="C")))


def in_numpy(value: relax.Expr, ty: Any, known: Known) -> np.ndarray | None:
    """The array that a binding of type `ty` holds, if its arguments are `known`."""
    if isinstance(value, relax.Var | tvm.ir.GenericConst):
        return known(value)
    name = operator(value)
    if name not in _EXACT and name not in _FLOAT_ARITHMETIC:
        return None
    args = []
    for arg in value.args:
        if isinstance(arg.ty, relax.TensorType):
            if (array := known(arg)) is None:
                return None
            args.append(array)
    if (shape := static_shape(ty)) is None:
        return None
    with np.errstate(all="ignore"):
        if name in _EXACT:
            result = _EXACT[name](value.attrs, shape, *args)
        elif "float" in str(ty.dtype):
            result = _FLOAT_ARITHMETIC[name](*args)
        else:
            return None
        return np.asarray(result, str(ty.dtype))


def by_tvm(value: relax.Expr, known: Known, module: tvm.IRModule) -> np.ndarray | None:
    """The same for any other operator that returns a tensor."""
    if operator(value) is None or static_shape(value.ty) is None:
        return None
    arrays = {}
    for var in relax.analysis.free_vars(value):
        if (array := known(var)) is None:
            return None
        arrays[var] = array
    callees = {name: module[name] for name in relax.analysis.all_global_vars(value)}
    if not all(isinstance(callee, tvm.tirx.PrimFunc) for callee in callees.values()):
        return None
    result = relax.Var("result", value.ty)
    body = relax.SeqExpr([relax.DataflowBlock([relax.VarBinding(result, value)])], result)
    function = relax.Function(list(arrays), body, value.ty)
    function = function.bind_params({var: to_relax(array) for var, array in arrays.items()})
    alone = tvm.IRModule({**callees, tvm.ir.GlobalVar("constant"): function})
    try:
        folded = relax.transform.CanonicalizeBindings()(relax.transform.FoldConstant()(alone))
    except RuntimeError:
        return None  # TVM cannot build every operator that we have a kernel for.
    body = folded["constant"].body
    last = body.blocks[-1].bindings[-1].value if body.blocks else body.body
    return to_numpy(last) if isinstance(last, tvm.ir.GenericConst) else None

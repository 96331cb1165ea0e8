"""Weights that a Relax function takes as parameters, turned into constants."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ..errors import Error
from .constants import to_relax
from .values import dtype, static_shape


def bind_params(module: tvm.IRModule, params: Mapping[str, Any]) -> tvm.IRModule:
    """Bind arrays by parameter name, or by function name as the lists of `detach_params`."""
    module, used = module.clone(), set()
    for name, function in module.functions_items():
        if not isinstance(function, relax.Function):
            continue
        given = {p: params[p.name] for p in function.params if p.name in params}
        used |= {p.name for p in given}
        if isinstance(trailing := params.get(name.name_hint), list | tuple):
            if len(trailing) > len(function.params):
                raise Error(f"params has more arrays than {name.name_hint!r} has parameters")
            given |= dict(zip(function.params[::-1], trailing[::-1], strict=False))
            used.add(name.name_hint)
        if given:
            module[name] = _bound(function, given)
    if unknown := sorted(set(params) - used):
        raise Error(f"params names {unknown[0]!r}, which is no parameter of the module")
    return module


def bind_attached_params(module: tvm.IRModule) -> tvm.IRModule:
    """Bind the weights that `keep_params_in_input=True` leaves in a function's attributes."""
    module, params = relax.frontend.detach_params(module)
    return bind_params(module, params)


def _bound(function: relax.Function, given: Mapping[relax.Var, Any]) -> relax.Function:
    constants = {}
    for var, value in given.items():
        array = value.numpy() if isinstance(value, tvm.runtime.Tensor) else np.asarray(value)
        if array.dtype.name != dtype(var) or static_shape(var.ty) not in (None, array.shape):
            raise Error(f"params gives {var.name!r} a {array.dtype}{array.shape}, not a {var.ty}")
        constants[var] = to_relax(array)
    bound = function.bind_params(constants)
    if "num_input" in function.attrs:
        inputs = function.params[: int(function.attrs["num_input"])]
        bound = bound.with_attr("num_input", sum(var not in constants for var in inputs))
    return bound

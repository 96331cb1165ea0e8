"""A `torch.export` program, run by PyTorch itself, one operator after another."""

import copy
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument

from ..errors import reported_as
from .peers import PYTORCH, Engine, Inputs

_NARROW = torch.float16, torch.bfloat16


def narrow_dtypes(program: torch.export.ExportedProgram) -> set[str]:
    """Which of float16 and bfloat16 the program computes in."""
    inputs = program.graph_signature.user_inputs
    values = (
        node.meta.get("val")
        for graph in _graphs(program.graph_module)
        for node in graph.graph.nodes
        if node.op == "call_function" or node.name in inputs
    )
    dtypes = {x.dtype for x in values if isinstance(x, torch.Tensor) and x.dtype in _NARROW}
    return {str(dtype).removeprefix("torch.") for dtype in dtypes}


def pytorch(
    program: torch.export.ExportedProgram,
    threads: int,
    optimised: bool = True,
    in_float32: bool = False,
) -> Engine:
    """Unless `optimised`, oneDNN is off. `in_float32` is for a float16 program."""
    module, signature = copy.deepcopy(program.graph_module), program.graph_signature

    def held(x: Any) -> Any:
        """A copy, since a program may write to its inputs and buffers."""
        if not isinstance(x, torch.Tensor):
            return x
        dtype = torch.float32 if in_float32 and x.dtype in _NARROW else x.dtype
        return x.detach().to(dtype, copy=True)

    def argument(spec: Any, inputs: Inputs) -> Any:
        if spec.kind != InputKind.USER_INPUT:
            return state[spec.target]
        if isinstance(spec.arg, ConstantArgument):
            return spec.arg.value
        x = inputs[spec.arg.name]
        return held(_tensor(x)) if isinstance(spec.arg, TensorArgument) else x.item()

    def run(inputs: Inputs) -> list[np.ndarray]:
        torch.set_num_threads(threads)
        was_enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, optimised
        try:
            with reported_as(f"{PYTORCH} cannot run the model"), torch.no_grad():
                results = module(*(argument(spec, inputs) for spec in signature.input_specs))
        finally:
            torch.backends.mkldnn.enabled = was_enabled
        outputs = zip(signature.output_specs, results, strict=True)
        return [_array(y) for s, y in outputs if s.kind == OutputKind.USER_OUTPUT and y is not None]

    state = {name: held(x) for name, x in (program.state_dict | program.constants).items()}
    for graph in _graphs(module) if in_float32 else ():
        for node in graph.graph.nodes:
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), _wide)
        graph.recompile()
    return run


def _graphs(module: torch.fx.GraphModule) -> list[torch.fx.GraphModule]:
    return [each for each in module.modules() if isinstance(each, torch.fx.GraphModule)]


def _wide(argument: Any) -> Any:
    return torch.float32 if isinstance(argument, torch.dtype) and argument in _NARROW else argument


def _tensor(x: np.ndarray) -> torch.Tensor:
    """Neither numpy nor PyTorch knows the other's bfloat16."""
    is_bfloat = x.dtype.name == "bfloat16"
    return torch.tensor(x.astype("float32")).bfloat16() if is_bfloat else torch.as_tensor(x)


def _array(y: Any) -> np.ndarray:
    if (y := torch.as_tensor(y)).dtype == torch.bfloat16:
        return y.float().numpy().astype(ir.DataType.BFLOAT16.numpy())
    return y.numpy()

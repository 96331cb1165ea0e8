"""`tvm-passes fold`"""

import onnx
import onnx_ir as ir

from ..files import replacing
from ..fold.plan import Options
from ..onnx.batch_norm import rewrite_batch_norms
from ..onnx.read import read, signature_of
from ..onnx.value_info import ValueInfo
from . import options, output
from .model_file import ModelFile

_FOLDING = ("BatchNormalization", "Conv", "ConvTranspose", "Gemm")
"""Other functions stay whole, since a vendor's toolchain may know them by name."""


def fold(
    model: options.ModelPath,
    out: options.OnnxOutput,
    input_shapes: options.InputShapes = None,
    inputs: options.InputFiles = None,
    threads: options.Threads = None,
    zero_variance: options.ZeroVariance = "keep",
) -> None:
    """Write the model as plain ONNX with its BatchNorms folded, for any runtime."""
    options.check_output(out, model, inputs)
    settings, file = Options(lower=False, zero_variance=zero_variance), ModelFile(model)
    loaded = read(file.onnx, _FOLDING)
    declared = signature_of(loaded)
    signature, _ = options.shaped(declared, input_shapes, inputs)
    # A fold may hold for the given sizes only, so they go into the result.
    fixed = {port.name: port.shape for port in set(signature.inputs) - set(declared.inputs)}
    for value in loaded.graph.inputs:
        if shape := fixed.get(value.name or ""):
            value.shape = ir.Shape(shape)
    report = rewrite_batch_norms(loaded, ValueInfo(loaded, signature), settings)
    with replacing(out) as draft:
        onnx.save(ir.to_proto(file.for_export(loaded)), draft, "protobuf")
    with output.beside(out):
        output.fates(report, only_left=True)
        output.summarize(report)
        output.wrote(out)

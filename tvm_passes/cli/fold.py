"""`tvm-passes fold`"""

from pathlib import Path

import onnx
import onnx_ir as ir

from ..files import replacing
from ..fold.plan import Options
from ..onnx.batch_norm import rewrite_batch_norms
from ..onnx.read import read, signature_of
from ..onnx.value_info import ValueInfo
from . import inputs, output
from .model_file import ModelFile
from .settings import Settings

_FOLDING = ("BatchNormalization", "Conv", "ConvTranspose", "Gemm")
"""Other functions stay whole, since a vendor's toolchain may know them by name."""


def fold(model: Path, out: Path, settings: Settings) -> None:
    (file := ModelFile(model)).check_output(out, settings)
    options = Options(lower=False, zero_variance=settings.zero_variance)
    loaded = read(file.onnx, _FOLDING)
    declared = signature_of(loaded)
    signature = inputs.one_signature("fold", declared, settings)
    # A fold may hold for the given sizes only, so they go into the result.
    fixed = {port.name: port.shape for port in set(signature.inputs) - set(declared.inputs)}
    for value in loaded.graph.inputs:
        if shape := fixed.get(value.name or ""):
            value.shape = ir.Shape(shape)
    report = rewrite_batch_norms(loaded, ValueInfo(loaded, signature), options)
    with replacing(out) as draft:
        onnx.save(ir.to_proto(file.for_export(loaded)), draft, "protobuf")
    with output.beside(out):
        output.fates(report, only_left=True)
        output.summarize(report)
        output.wrote(out)

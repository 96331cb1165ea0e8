"""`tvm-passes explain`"""

import json

from ..fold.plan import Options
from ..onnx import batch_norm
from ..onnx.operator_form import to_qdq
from ..onnx.read import read, signature_of
from ..onnx.value_info import ValueInfo
from . import options, output
from .model_file import ModelFile


def explain(
    model: options.ModelPath,
    as_json: options.AsJson = False,
    input_shapes: options.InputShapes = None,
    inputs: options.InputFiles = None,
    threads: options.Threads = None,
    zero_variance: options.ZeroVariance = "keep",
) -> None:
    """Say where each BatchNorm goes, or why it stays. Nothing is compiled."""
    settings, loaded = Options(zero_variance=zero_variance), read(ModelFile(model).onnx)
    to_qdq(loaded)
    signature, _ = options.shaped(signature_of(loaded), input_shapes, inputs)
    report = batch_norm.explain(loaded, ValueInfo(loaded, signature), settings)
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        output.fates(report)
        output.summarize(report, warn=output.say)

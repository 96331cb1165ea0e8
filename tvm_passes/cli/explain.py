"""`tvm-passes explain`"""

import json
from pathlib import Path

from ..fold.plan import Options
from ..onnx import batch_norm
from ..onnx.operator_form import to_qdq
from ..onnx.read import read, signature_of
from ..onnx.value_info import ValueInfo
from . import inputs, output
from .model_file import ModelFile
from .settings import Settings


def explain(model: Path, settings: Settings, as_json: bool) -> None:
    options, loaded = Options(zero_variance=settings.zero_variance), read(ModelFile(model).onnx)
    to_qdq(loaded)
    signature = inputs.one_signature("explain", signature_of(loaded), settings)
    report = batch_norm.explain(loaded, ValueInfo(loaded, signature), options)
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        output.fates(report)
        output.summarize(report, warn=output.say)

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
    options, file = Options(zero_variance=settings.zero_variance), ModelFile(model)
    to_qdq(loaded := read(file.onnx))
    signature = inputs.one_signature("explain", signature_of(loaded), settings)
    report = batch_norm.explain(loaded, ValueInfo(loaded, signature), options)
    if not as_json:
        output.fates(report)
        output.summarize(report, warn=output.say)
    with output.working("Examining the operators"):
        # Only now, since TVM takes longer to import than all the above.
        from ..deploy.profile import resolve
        from .operators import examine

        about = resolve(settings.target), settings.threads, file.is_from_torch
        findings = examine(loaded, signature, options, *about)
    if as_json:
        print(json.dumps(report.to_dict() | findings.to_dict(), indent=2))
    else:
        findings.show()

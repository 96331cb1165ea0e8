"""`tvm-passes quantize`"""

import json
from pathlib import Path

import onnx

from ..files import check_writable, replacing
from ..quantization import pipeline
from ..quantization.prepare import prepared
from ..quantization.report import Report
from . import data, inputs, output
from .images import Preparation, files_in
from .model_file import ModelFile
from .settings import Settings


def quantize(
    model: Path,
    source: Path,
    out: Path,
    settings: Settings,
    preparation: Preparation,
    min_snr: float | None,
    as_json: bool,
) -> None:
    wanted, source = pipeline.Settings(min_snr, settings.threads), source.expanduser()
    (file := ModelFile(model)).check_output(out, settings, str(source))
    check_writable(out, files_in(source) if source.is_dir() else ())
    with output.working("Folding"):
        start = prepared(file.onnx, settings.zero_variance)
    signature = inputs.one_signature("quantize", start.signature, settings)
    with data.opened(source, signature, preparation) as given:
        samples = output.tracked(f"Reading {given.description}", given.samples, given.count)
        result = pipeline.quantized(start, samples, wanted, output.tracked)
    with replacing(out) as draft:
        onnx.save(result.model, draft, "protobuf")
    with output.beside(out):
        if as_json:
            print(json.dumps(result.report.to_dict(), indent=2))
        else:
            _describe(result.report)
            output.wrote(out)
    for warning in result.report.warnings:
        output.note(f"warning: {warning}")


def _describe(report: Report) -> None:
    def shown(ratio: float | None) -> str:
        return "" if ratio is None else f"{ratio:.1f}"

    rows = (
        (x.name, "int8" if x.int8 else "float32", shown(x.snr_db), shown(x.alone_db), x.reason)
        for x in report
    )
    output.table(("Layer", "Type", "SNR, dB", "Alone, dB", "Why not int8"), rows)
    output.say("SNR: the signal-to-noise ratio of the layer's output, against the float model's.")
    output.say("Alone: that of the model's outputs, if only this layer is in int8.")
    output.say(
        f"In int8: {sum(x.int8 for x in report)} of {len(report)} layers, with "
        f"{report.int8_share:.1%} of the multiplies"
    )
    output.say(
        f"Samples: {report.calibrated_on} of {report.samples} to calibrate on, and "
        f"{report.held_out} held out to measure"
    )
    for name, ratio in report.outputs.items():
        output.say(f"The model's SNR at {name}: {ratio:.1f} dB")

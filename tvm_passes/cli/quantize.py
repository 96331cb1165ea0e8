"""`tvm-passes quantize`"""

import json
from pathlib import Path
from typing import Annotated

import onnx
import typer

from ..files import check_writable, replacing
from ..quantization.pipeline import Settings, quantized
from ..quantization.prepare import prepared
from ..quantization.report import Report
from . import data, options, output
from .images import Preparation, files_in
from .model_file import ModelFile

DataPath = Annotated[
    Path,
    typer.Option(
        "--data", metavar="DATA", help="Real inputs: a .npy, a .npz or a folder of images."
    ),
]
MinSnr = Annotated[
    float | None,
    typer.Option(metavar="DB", help="Leave layers in float32 until the outputs have this ratio."),
]
Scale = Annotated[
    str | None,
    typer.Option(metavar="X", help="Images become (pixel * scale - mean) / std. By default 1/255."),
]
Mean = Annotated[str | None, typer.Option(metavar="R,G,B", help="For images. By default 0.")]
Std = Annotated[str | None, typer.Option(metavar="R,G,B", help="For images. By default 1.")]
Bgr = Annotated[bool, typer.Option("--bgr", help="Put blue first, before --mean and --std.")]


def quantize(
    model: options.ModelPath,
    source: DataPath,
    out: options.OnnxOutput,
    min_snr: MinSnr = None,
    scale: Scale = None,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = False,
    as_json: options.AsJson = False,
    input_shapes: options.InputShapes = None,
    threads: options.Threads = None,
    zero_variance: options.ZeroVariance = "keep",
) -> None:
    """Write the model in int8, calibrated on real inputs, and report what each layer loses."""
    settings, source = Settings(min_snr, threads), source.expanduser()
    options.check_output(out, model, None, str(source))
    check_writable(out, files_in(source) if source.is_dir() else ())
    with output.working("Folding"):
        start = prepared(ModelFile(model).onnx, zero_variance)
    signature, _ = options.shaped(start.signature, input_shapes, None)
    with data.opened(source, signature, Preparation(scale, mean, std, bgr)) as given:
        samples = output.tracked(f"Reading {given.description}", given.samples, given.count)
        result = quantized(start, samples, settings, output.tracked)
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

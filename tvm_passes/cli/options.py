"""The arguments and options that `commands` declares, each with its help."""

from pathlib import Path
from typing import Annotated, Literal

import typer

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX or a .pt2 file.")]
OnnxOutput = Annotated[Path, typer.Option("-o", "--output", metavar="OUT.onnx", help="The result.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
TargetName = Annotated[
    str, typer.Option("--target", help="A name from `tvm-passes targets`, or a profile's path.")
]
InputShapes = Annotated[
    list[str] | None,
    typer.Option(
        "--input-shape",
        metavar="[NAME=]1,3,224,224",
        help="Fix an input's shape. Repeat it for several shapes.",
    ),
]
InputFiles = Annotated[
    list[str] | None,
    typer.Option(
        "--input", metavar="[NAME=]FILE", help="An input's values (.npy), or several (.npz)."
    ),
]
Threads = Annotated[
    int | None, typer.Option("--threads", min=1, help="By default, every core that it may use.")
]
ZeroVariance = Annotated[
    str,
    typer.Option("--zero-variance", metavar="keep|repair", help="For a BatchNorm's dead channels."),
]
Precision = Annotated[
    str | None,
    typer.Option(
        metavar="float16", help="Store weights in it; ARMv8.2 and tensor cores multiply in it."
    ),
]
Ssh = Annotated[
    str | None, typer.Option("--ssh", metavar="HOST", help="Run on this board, over ssh.")
]

# For `compile`.
Destination = Annotated[
    str,
    typer.Option(
        "-o", "--output", metavar="OUT.so|DIR/", help="A library for TVM's runtime, or a C bundle."
    ),
]
Name = Annotated[
    str | None, typer.Option(help="Begins a bundle's file and C names. By default, the model's.")
]
Capacity = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="The most that a bundle gives of, say, detections."),
]
MaxRam = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Make a bundle's process fit in so much RAM, such as 64M."),
]
DumpFolder = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Write the IR after each phase, the plans and the assembly."),
]

# For `verify`.
Library = Annotated[
    Path | None,
    typer.Option(metavar="LIB.so", help="Check this library from `compile`, not a new build."),
]
Tolerance = Annotated[
    float | None,
    typer.Option(metavar="X", help="The error allowed, or for a quantized model the noise."),
]

# For `quantize`.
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

# For `run`.
ModelOrLibrary = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An ONNX or a .pt2 file, or a library.")
]
ArraysOutput = Annotated[
    Path | None, typer.Option("-o", "--output", metavar="OUT.npz", help="Save the outputs.")
]

# For `bench`.
Rounds = Annotated[int, typer.Option(min=1, help="Turns for each engine.")]
Profile = Annotated[
    bool, typer.Option("--profile", help="Time each kernel instead, with no peers.")
]

# For `cache`.
CacheAction = Annotated[
    Literal["clear"] | None,
    typer.Argument(metavar="ACTION", help="`clear` is the same as --clear."),
]
Clear = Annotated[bool, typer.Option("--clear", help="Empty the cache.")]

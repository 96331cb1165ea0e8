"""Each command's name, options and help. Its work is in the file of that name.

That file is imported only when the command runs, since TVM and ONNX take seconds to import. So
`--help` imports none of them, and a command only its own.
"""

import typer

from . import options
from .settings import Settings

app = typer.Typer(
    help="Compile CNNs with TVM: BatchNorms folded, fast kernels, no tuning.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Importing rich would double the time that --help takes.
)


@app.command()
def demo(threads: options.Threads = None) -> None:
    """Compile, check and time a ResNet-18 with seeded weights."""
    from .demo import demo

    demo(threads)


@app.command(short_help="Compile a model into a library, or a folder of C.")
def compile(
    model: options.ModelPath,
    out: options.Destination,
    target: options.TargetName = "host",
    input_shapes: options.InputShapes = None,
    inputs: options.InputFiles = None,
    threads: options.Threads = None,
    zero_variance: options.ZeroVariance = "keep",
    precision: options.Precision = None,
    name: options.Name = None,
    dump: options.DumpFolder = None,
    capacity: options.Capacity = None,
    max_ram: options.MaxRam = None,
) -> None:
    """Compile a model into a library for TVM's runtime, or a folder of C that needs no runtime."""
    from .compile import compile

    settings = Settings(input_shapes, inputs, threads, zero_variance, precision, target)
    compile(model, out, settings, dump, name, capacity, max_ram)


@app.command()
def run(
    model: options.ModelOrLibrary,
    out: options.ArraysOutput = None,
    inputs: options.InputFiles = None,
    input_shapes: options.InputShapes = None,
    threads: options.Threads = None,
    zero_variance: options.ZeroVariance = "keep",
    precision: options.Precision = None,
) -> None:
    """Run a model once and describe its outputs. An input that is not given is seeded noise."""
    from .run import run

    run(model, out, Settings(input_shapes, inputs, threads, zero_variance, precision))


@app.command()
def verify(
    model: options.ModelPath,
    target: options.TargetName = "host",
    inputs: options.InputFiles = None,
    input_shapes: options.InputShapes = None,
    threads: options.Threads = None,
    zero_variance: options.ZeroVariance = "keep",
    precision: options.Precision = None,
    ssh: options.Ssh = None,
    library: options.Library = None,
    tolerance: options.Tolerance = None,
) -> None:
    """Compare each output with ONNX Runtime's or PyTorch's. Exits 1 if one differs."""
    from .verify import verify

    settings = Settings(input_shapes, inputs, threads, zero_variance, precision, target)
    verify(model, settings, ssh, library, tolerance)


@app.command(short_help="Time the model beside other runtimes, or on a board.")
def bench(
    model: options.ModelPath,
    target: options.TargetName = "host",
    inputs: options.InputFiles = None,
    input_shapes: options.InputShapes = None,
    threads: options.Threads = None,
    zero_variance: options.ZeroVariance = "keep",
    precision: options.Precision = None,
    rounds: options.Rounds = 9,
    ssh: options.Ssh = None,
    profile: options.Profile = False,
) -> None:
    """Time the model beside ONNX Runtime and the other installed peers; or alone, on a board."""
    from .bench import bench

    settings = Settings(input_shapes, inputs, threads, zero_variance, precision, target)
    bench(model, settings, rounds, ssh, profile)


@app.command(short_help="Say what folds, what is refused and what gets the fallback.")
def explain(
    model: options.ModelPath,
    target: options.TargetName = "host",
    as_json: options.AsJson = False,
    input_shapes: options.InputShapes = None,
    inputs: options.InputFiles = None,
    threads: options.Threads = None,
    zero_variance: options.ZeroVariance = "keep",
) -> None:
    """Say where each BatchNorm goes, and which operators are refused or get the slow fallback."""
    from .explain import explain

    explain(model, Settings(input_shapes, inputs, threads, zero_variance, target=target), as_json)


@app.command(short_help="Write the model as plain ONNX with its BatchNorms folded.")
def fold(
    model: options.ModelPath,
    out: options.OnnxOutput,
    input_shapes: options.InputShapes = None,
    inputs: options.InputFiles = None,
    threads: options.Threads = None,
    zero_variance: options.ZeroVariance = "keep",
) -> None:
    """Write the model as plain ONNX with its BatchNorms folded, for any runtime."""
    from .fold import fold

    fold(model, out, Settings(input_shapes, inputs, threads, zero_variance))


@app.command(short_help="Write the model in int8, calibrated on real inputs.")
def quantize(
    model: options.ModelPath,
    source: options.DataPath,
    out: options.OnnxOutput,
    min_snr: options.MinSnr = None,
    scale: options.Scale = None,
    mean: options.Mean = None,
    std: options.Std = None,
    bgr: options.Bgr = False,
    as_json: options.AsJson = False,
    input_shapes: options.InputShapes = None,
    threads: options.Threads = None,
    zero_variance: options.ZeroVariance = "keep",
) -> None:
    """Write the model in int8, calibrated on real inputs, and report what each layer loses."""
    from .images import Preparation
    from .quantize import quantize

    settings = Settings(input_shapes, None, threads, zero_variance)
    quantize(model, source, out, settings, Preparation(scale, mean, std, bgr), min_snr, as_json)


@app.command(short_help="List the target profiles.")
def targets() -> None:
    """List the target profiles, and which of them this machine can build and run."""
    from .targets import targets

    targets()


@app.command()
def cache(action: options.CacheAction = None, clear: options.Clear = False) -> None:
    """Show the cache of finished builds, or empty it. TVM_PASSES_CACHE names its folder."""
    from .cache import cache

    cache(clear or action == "clear")

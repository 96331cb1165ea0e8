"""`tvm-passes run`"""

import zipfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from ..errors import Error
from ..files import check_writable, replacing
from ..runtime.model import Model, load
from ..signature import Signature
from . import inputs, output
from .inputs import Example
from .settings import Settings


def run(path: Path, out: Path | None, settings: Settings) -> None:
    model, examples = (_loaded if path.suffix == ".so" else _compiled)(path, out, settings)
    for example in output.by_shape(examples, lambda each: inputs.shown(each.signature)):
        results = dict(zip(example.signature.outputs, model.run(example.arrays), strict=True))
        if example.is_seeded:
            output.note("Inputs that were not given with --input are seeded noise")
        with output.beside(out) if out else nullcontext():
            _describe(results)
            if out:
                _save(results, out)
                output.say(f"Wrote {out}")


def _loaded(path: Path, out: Path | None, settings: Settings) -> tuple[Model, list[Example]]:
    if out:
        check_writable(out, [*inputs.paths(settings), path.expanduser()])
    if settings.precision is not None:
        raise Error(f"--precision is for compiling, and {path} is compiled already")
    model = load(path, settings.threads)
    return model, _examples(model._shapes or [model._signature], out, settings)


def _compiled(path: Path, out: Path | None, settings: Settings) -> tuple[Model, list[Example]]:
    # A library needs neither the compiler nor ONNX, which take seconds to import.
    from . import compiling
    from .model_file import ModelFile

    file = ModelFile(path)
    if out:
        file.check_output(out, settings)
    compiler = compiling.compiler_of(file, settings)
    examples = _examples([compiler.signature], out, settings)
    return compiling.compiled(compiler, examples), examples


def _examples(known: Sequence[Signature], out: Path | None, settings: Settings) -> list[Example]:
    examples = inputs.examples(known, settings)
    if out and len(examples) > 1:
        listed = " and ".join(inputs.shown(example.signature) for example in examples)
        raise Error(
            f"-o saves the outputs of one run, and there are several shapes, {listed}: pick one "
            "with --input or --input-shape"
        )
    return examples


def _describe(results: dict[str, np.ndarray]) -> None:
    rows = []
    for name, y in results.items():
        extremes = [f"{float(f(y)):.6g}" if y.size else "" for f in (np.min, np.max)]
        rows.append((name, y.dtype.name, str(y.shape), *extremes))
    output.table(("Output", "Type", "Shape", "Least", "Greatest"), rows)


def _save(results: dict[str, np.ndarray], out: Path) -> None:
    """`np.savez` would take an output named "file" for its own argument."""
    with replacing(out) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, y in results.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, y)

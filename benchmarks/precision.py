"""The error of trained models with `precision="float16"`: here, and on a Pi 5 under qemu."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
import public_data
import trained
from quantize import IMAGENET

import tvm_passes
from tvm_passes.cli.images import Images
from tvm_passes.compare import peers
from tvm_passes.compare.accuracy import relative_error, seeded
from tvm_passes.deploy import device, toolchain
from tvm_passes.fold.plan import Options
from tvm_passes.program import read_program
from tvm_passes.request import Request
from tvm_passes.signature import Input, Signature

PORT = Input("input", "float32", (1, 3, 224, 224))
BOARD = tvm_passes.target("raspberry-pi-5")


def row(name: str, path: Path, images: list[np.ndarray]) -> str:
    program, compiler = read_program(path), toolchain.find(BOARD)
    request = Request(program, [program.signature], BOARD, Options(), precision="float16")
    bundle, qemu = request.bundle("model", 2)[0], device.emulator(BOARD)
    bundle.write(path.parent, compiler)
    engines = (
        tvm_passes.compile(path, precision="float16").run,
        lambda inputs: device.run(bundle, compiler, qemu, [*inputs.values()])[0],
    )
    reference = peers.onnx_runtime(path, 1)
    cells = [name, f"{(path.parent / 'libmodel.so').stat().st_size / path.stat().st_size:.2f}"]
    for engine in engines:
        given = ({"input": x} for x in images)
        noise, *errors = (relative_error(engine(x)[0], reference(x)[0]) for x in given)
        cells += f"{noise:.1e}", f"{np.median(errors):.1e}, {max(errors):.1e}"
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photographs", type=int, default=8, help="qemu takes 20 s for each")
    count = parser.parse_args().photographs
    with tempfile.TemporaryDirectory() as temporary:
        folder, reader = Path(temporary), Images(Signature((PORT,), ()), IMAGENET)
        images = [seeded(PORT, np.random.default_rng(0))]
        images += [reader.read(path)[None] for path in public_data.photographs(folder)[:count]]
        print("| Model | Size | Here: noise | photographs | Pi 5: noise | photographs |")
        print("|---|--:|--:|--:|--:|--:|")
        for name, build in trained.TIMM.items():
            onnx.save(build(), path := folder / "model.onnx")
            print(row(name, path, images), flush=True)


if __name__ == "__main__":
    main()

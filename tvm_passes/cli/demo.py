"""`tvm-passes demo`"""

import onnx

from ..compare.net import resnet
from ..files import temporary_folder
from . import bench, compiling, output, verify
from .model_file import ModelFile
from .settings import Settings

_ROUNDS = 5


def demo(threads: int | None) -> None:
    output.say("ResNet-18 with seeded weights, one 224x224 image")
    with temporary_folder() as folder:
        onnx.save(resnet(), path := folder / "resnet18.onnx")
        (job,) = compiling.prepare(ModelFile(path), settings := Settings(threads=threads))
        output.fates(job.model.report)
        output.summarize(job.model.report)
        verify.check([job], settings)
        bench.show(job, bench.engines(job, others={}), _ROUNDS)

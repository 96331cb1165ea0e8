"""`tvm-passes demo`"""

import onnx

from ..compare.net import resnet
from ..files import temporary_folder
from . import bench, options, output, verify

_ROUNDS = 5


def demo(threads: options.Threads = None) -> None:
    """Build a ResNet-18 with seeded weights, compile it, check it and time it."""
    output.say("ResNet-18 with seeded weights, one 224x224 image")
    with temporary_folder() as folder:
        onnx.save(resnet(), path := folder / "resnet18.onnx")
        job = options.prepare(path, threads=threads)
        output.fates(job.model.report)
        output.summarize(job.model.report)
        verify.check(job)
        bench.show(job, bench.engines(job, others={}), _ROUNDS)

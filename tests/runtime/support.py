import multiprocessing
import os
from pathlib import Path

import numpy as np

from tests import reference
from tests.support import assert_close
from tvm_passes.compare.net import Net


def classifier(*shape, width=16, seed=0):
    """With two outputs, the first of which is large."""
    net = Net(seed)
    y = net.relu(net.batch_norm(net.conv(net.input(*shape, name="x"), width, 3)))
    y = net.conv(y, width, 1)
    return net.model(y, net.classifier(y, 24))


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_runs(model, graph, x, **options):
    outputs = model.run({"x": x}, **options)
    for got, want in zip(outputs, reference.evaluate(graph, {"x": x}), strict=True):
        assert_close(got, want)
    return outputs


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def assert_passes_in_a_fork(test):
    child = multiprocessing.get_context("fork").Process(target=test, daemon=True)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0

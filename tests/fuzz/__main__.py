"""`python -m tests.fuzz [COUNT [FIRST]]` tries that many seeds, and exits 1 if any fails."""

import resource
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

import tvm_passes
from tests.isolation import outcomes
from tests.support import onnx_report
from tvm_passes.cli.explain import explain
from tvm_passes.cli.settings import Settings
from tvm_passes.compare.accuracy import seeded

from .mutations import mutant

MEMORY = 8 << 30


def outcome(path, seed):
    path.write_bytes(mutant(seed))
    try:
        with suppress(tvm_passes.Error):
            # The whole of `explain` repeats much of the compile, so most seeds get its first half.
            if seed % 3:
                onnx_report(path)
            else:
                explain(path, Settings(), as_json=True)
        model, rng = tvm_passes.compile(path, threads=1), np.random.default_rng(seed)
        model.run({port.name: seeded(port, rng) for port in model._signature.inputs})
    except tvm_passes.Error:
        return "refused"
    return "ran"


def prepare(log):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    sys.stdout = log.open("w")


def main(count=2000, first=0):
    totals = Counter()
    with tempfile.TemporaryDirectory() as folder:
        work = partial(outcome, Path(folder, "model.onnx")), range(first, first + count)
        for seed, result in outcomes(*work, partial(prepare, Path(folder, "log"))):
            if result not in ("ran", "refused"):
                print(f"seed {seed}: {result}", flush=True)
                result = "failed"
            totals[result] += 1
    print(f"{totals['ran']} ran, {totals['refused']} refused, {totals['failed']} failed")
    return bool(totals["failed"])


sys.exit(main(*map(int, sys.argv[1:])))

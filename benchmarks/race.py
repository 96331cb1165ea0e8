"""Time a saved library beside the peers, in a process of its own, which a peer may crash.

That process keeps the name of the engine that it is using in a file. If it dies, it is started
again without that engine. It imports no compiler, so it starts quickly.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import avx2
import numpy as np

import tvm_passes
from tvm_passes.compare import converted, peers, timing
from tvm_passes.compare.accuracy import relative_error, widened

OURS = "tvm-passes"
LIBRARY, INPUTS = "model.so", "inputs.npz"
"""What the caller puts in the folder. The inputs are in the model's order."""
_ENGINE, _RESULTS = "engine.txt", "results.json"
_MOST_SECONDS = 600
_PEERS = {
    peers.ONNX_RUNTIME: lambda model, threads, _: peers.onnx_runtime(model, threads),
    peers.OPENVINO: peers.openvino,
    converted.NCNN: converted.ncnn,
    converted.MNN: converted.mnn,
}


@dataclass(frozen=True)
class Race:
    folder: str
    model: str
    inputs: Sequence[str]
    peers: Sequence[str]
    threads: int
    rounds: int
    is_avx2: bool
    mask: str | None


@dataclass(frozen=True)
class Result:
    seconds: float
    error: float | None
    """Against ONNX Runtime."""


def run(race: Race) -> dict[str, Result]:
    """For our engine, and for each peer that can run the model."""
    engine, results = Path(race.folder, _ENGINE), Path(race.folder, _RESULTS)
    engine.write_text(OURS)
    results.unlink(missing_ok=True)
    command = sys.executable, __file__, json.dumps(asdict(race))
    try:
        status = subprocess.run(command, stdout=sys.stderr, timeout=_MOST_SECONDS).returncode
        problem = f"ended its process with status {status}"
    except subprocess.TimeoutExpired:
        problem = f"had not finished after {_MOST_SECONDS} s"
    if results.exists():
        return {name: Result(*each) for name, each in json.loads(results.read_text()).items()}
    if (name := engine.read_text()) not in race.peers:
        raise SystemExit(f"{name} {problem}, on {race.model}")
    print(f"warning: {name} {problem}", file=sys.stderr)
    return run(replace(race, peers=[peer for peer in race.peers if peer != name]))


def _measure(race: Race) -> dict[str, Any]:
    folder, current = Path(race.folder), OURS

    def using(name: str) -> None:
        nonlocal current
        if name != current:
            (folder / _ENGINE).write_text(current := name)

    def watched(name: str, engine: peers.Engine) -> peers.Engine:
        return lambda inputs: using(name) or engine(inputs)

    inputs = dict(zip(race.inputs, np.load(folder / INPUTS).values(), strict=True))
    engines = {OURS: tvm_passes.load(folder / LIBRARY, race.threads).run}
    outputs = {OURS: engines[OURS](inputs)}
    if race.is_avx2:
        avx2.hold(race.mask)
    for name in race.peers:
        using(name)
        try:
            engine = _PEERS[name](Path(race.model), race.threads, inputs)
            outputs[name] = [np.array(y) for y in engine(inputs)]
            # ncnn gives an empty result, at once, where it has failed.
            if sorted(y.size for y in outputs[name]) != sorted(y.size for y in outputs[OURS]):
                raise tvm_passes.Error(f"{name} gives outputs of other sizes")
            engines[name] = engine
        except tvm_passes.Error as error:
            print(f"warning: {error}", file=sys.stderr)

    def error_of(name: str) -> float | None:
        if name == peers.ONNX_RUNTIME or peers.ONNX_RUNTIME not in engines:
            return None
        wanted = outputs[peers.ONNX_RUNTIME]
        return float(max(map(relative_error, map(widened, outputs[name]), wanted)))

    errors = {name: error_of(name) for name in engines}
    times = timing.race({k: watched(k, each) for k, each in engines.items()}, inputs, race.rounds)
    return {name: (times[name].median, errors[name]) for name in engines}


if __name__ == "__main__":
    given = Race(**json.loads(sys.argv[1]))
    Path(given.folder, _RESULTS).write_text(json.dumps(_measure(given)))

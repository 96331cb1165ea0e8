"""The phases of `quantize`, in order."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import onnx
import onnx_ir as ir

from ..errors import Error
from ..runtime.threads import check_threads
from .calibrate import calibrate
from .choice import choose_int8
from .importance import Importance
from .layers import Layer, is_layer
from .noise import Probe, check_upgrade, compared, decibels
from .prepare import Prepared
from .report import Record, Report
from .running import Progress, silent, start_workers
from .samples import stored
from .survey import survey
from .write import write

_SURVEYED, _PROBED = 32, 16
"""How many of the calibration samples weigh the channels, and measure each layer's cost."""
_MOST_SNR = 100


@dataclass(frozen=True)
class Settings:
    min_snr: float | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        check_threads(self.threads)
        snr: Any = self.min_snr
        if snr is not None and not (isinstance(snr, Real) and 0 <= float(snr) <= _MOST_SNR):
            raise Error(f"min_snr (--min-snr) must be from 0 to {_MOST_SNR} dB, not {snr!r}")


@dataclass(frozen=True)
class Result:
    model: onnx.ModelProto
    report: Report


def quantized(
    prepared: Prepared,
    given: Iterable[Mapping[str, Any]],
    settings: Settings,
    progress: Progress = silent,
) -> Result:
    min_snr = None if settings.min_snr is None else float(settings.min_snr)
    with (
        stored(given, prepared.signature) as samples,
        start_workers(settings.threads, progress) as workers,
    ):
        check_upgrade(prepared, samples.calibration[0])
        surveyed = survey(prepared, samples.calibration[:_SURVEYED], workers)
        importance = Importance(prepared, surveyed.moments)
        calibration = calibrate(prepared, importance, samples.calibration, workers)

        unseen = samples.held_out or samples.calibration
        probes = [Probe(prepared, samples.calibration[:_PROBED])]

        def noise_of(int8: Collection[Layer]) -> float:
            model = write(prepared, calibration, int8).model
            return max(probe.noise(model) for probe in probes)

        alone = workers.map("Measuring each layer's cost", lambda x: noise_of([x]), prepared.layers)
        costs = dict(zip(prepared.layers, alone, strict=True))
        # A ratio that was asked for must also hold where the report measures it.
        probes += [] if min_snr is None else [Probe(prepared, unseen)]
        multiplies = {layer: surveyed.multiplies[layer.node] for layer in costs}
        int8 = choose_int8(costs, multiplies, noise_of, min_snr)

        written = write(prepared, calibration, int8)
        ratios = compared(prepared, written, workers.track("Checking the result", unseen))

    layers = {layer.node: layer for layer in prepared.layers}

    def record(node: ir.Node) -> Record:
        name, work = node.name or "", surveyed.multiplies.get(node, 0)
        if not (layer := layers.get(node)):
            snr = ratios.get(node.outputs[0].name or "")
            return Record(name, node.op_type, False, prepared.declined[node], snr, None, work)
        cost = decibels(costs[layer])
        reason = "" if layer in int8 else f"in int8 it alone would limit the model to {cost:.1f} dB"
        return Record(name, node.op_type, layer in int8, reason, ratios[layer.output], cost, work)

    nodes = filter(is_layer, ir.traversal.RecursiveGraphIterator(prepared.model.graph))
    counts = samples.given, len(samples.calibration), len(samples.held_out)
    outputs = {name: ratios[name] for name in prepared.judged}
    report = Report(tuple(map(record, nodes)), outputs, *counts, min_snr)
    return Result(ir.to_proto(written.model), report)

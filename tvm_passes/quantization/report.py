"""What `quantize` did to each layer, and how accurate the result is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

POOR_DB = 20
"""Under this the error is over a tenth of the output."""
_FEW_SAMPLES = 16


@dataclass(frozen=True)
class Record:
    name: str
    operator: str
    int8: bool
    reason: str
    """Why it is not in int8."""
    snr_db: float | None
    """Of its own output in the result, so with the errors of the layers before it."""
    alone_db: float | None
    """Of the model's outputs if this layer alone is in int8. None if it cannot be."""
    multiplies: int


@dataclass(frozen=True)
class Report(Sequence[Record]):
    """A sequence of records, one for each convolution and dense layer."""

    layers: tuple[Record, ...]
    outputs: dict[str, float]
    """The signal-to-noise ratio in dB of each tensor that the model is judged by."""
    samples: int
    calibrated_on: int
    held_out: int
    min_snr: float | None

    def __getitem__(self, index: Any) -> Any:
        return self.layers[index]

    def __len__(self) -> int:
        return len(self.layers)

    @property
    def snr_db(self) -> float:
        """Of the whole model: the lowest of `outputs`."""
        return min(self.outputs.values())

    @property
    def int8_share(self) -> float:
        """Of the layers' multiplies."""
        return sum(x.multiplies for x in self if x.int8) / max(sum(x.multiplies for x in self), 1)

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(self._warnings())

    def _warnings(self) -> Iterator[str]:
        int8 = [(x.alone_db, x.name) for x in self if x.int8]
        if int8 and self.snr_db < POOR_DB:
            worst = min(self.outputs, key=self.outputs.__getitem__)
            yield (
                f"the result is poor: the error in {worst!r} is {10 ** (-self.snr_db / 20):.0%} of "
                f"its size ({self.snr_db:.1f} dB). Check that the samples are prepared as for "
                f"training, or leave more layers in float32 with --min-snr {POOR_DB + 5} "
                f"(min_snr); the costliest in int8 is {min(int8)[1]!r}"
            )
        if not int8:
            yield f"no layer is in int8, since none leaves the model with {self.min_snr:g} dB"
        if not self.held_out:
            yield "with one sample none could be held out, so these figures are too good"
        elif self.samples < _FEW_SAMPLES:
            yield f"{self.samples} samples are too few for sure ranges or figures; give 40 or more"

    def to_dict(self) -> dict[str, Any]:
        """The report as lists, dicts, strings and numbers, ready for JSON."""
        lists = {"layers": [*map(asdict, self)], "warnings": list(self.warnings)}
        return {"snr_db": self.snr_db, "int8_share": self.int8_share} | asdict(self) | lists

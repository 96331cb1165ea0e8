"""What happened to each BatchNorm."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

Action = Literal["folded", "lowered", "kept"]


@dataclass(frozen=True)
class Record:
    name: str
    """The BatchNorm's name in the user's model."""
    action: Action
    into: tuple[str, ...] = ()
    """The layers that absorbed it, if it was folded."""
    reason: str = ""
    """Why it was not folded."""
    dead_channels: tuple[int, ...] = ()
    """Channels whose variance is 1e-12 or less."""


@dataclass(frozen=True)
class Report:
    batch_norms: tuple[Record, ...] = ()
    warnings: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The report as lists, dicts, strings and numbers, ready for JSON."""
        return {
            "batch_norms": [
                {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(record).items()}
                for record in self.batch_norms
            ],
            "warnings": list(self.warnings),
        }


def report_from_dict(data: Mapping[str, Any]) -> Report:
    records = (
        Record(r["name"], r["action"], tuple(r["into"]), r["reason"], tuple(r["dead_channels"]))
        for r in data["batch_norms"]
    )
    return Report(tuple(records), tuple(data["warnings"]))


def joined(*reports: Report) -> Report:
    return Report(
        tuple(record for report in reports for record in report.batch_norms),
        tuple(warning for report in reports for warning in report.warnings),
    )

"""What happened to each BatchNorm."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

Action = Literal["folded", "lowered", "kept"]


@dataclass(frozen=True)
class Record:
    name: str
    """The BatchNorm's name in the user's model."""
    action: Action
    into: tuple[str, ...] = ()
    """The layers that absorbed the BatchNorm, if it was folded."""
    reason: str = ""
    """Why the BatchNorm was not folded."""
    dead_channels: tuple[int, ...] = ()
    """Channels whose variance is 1e-12 or less."""


@dataclass(frozen=True)
class Report:
    batch_norms: tuple[Record, ...] = ()
    scale_shifts: tuple[Record, ...] = ()
    """Layer, RMS and group norms, and runs of constant multiplies and adds. A run has the name of
    its first operator."""
    warnings: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The report as lists, dicts, strings and numbers, ready for JSON."""
        return asdict(self, dict_factory=_with_lists)


def _with_lists(fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {k: list(v) if isinstance(v, tuple) else v for k, v in fields}


def _records(rows: Iterable[Mapping[str, Any]]) -> tuple[Record, ...]:
    return tuple(
        Record(r["name"], r["action"], tuple(r["into"]), r["reason"], tuple(r["dead_channels"]))
        for r in rows
    )


def report_from_dict(data: Mapping[str, Any]) -> Report:
    """The inverse of `Report.to_dict`. A saved library's report may lack `scale_shifts`."""
    batch_norms, scale_shifts = data["batch_norms"], data.get("scale_shifts", ())
    return Report(_records(batch_norms), _records(scale_shifts), tuple(data["warnings"]))


def joined(*reports: Report) -> Report:
    return Report(
        tuple(record for report in reports for record in report.batch_norms),
        tuple(record for report in reports for record in report.scale_shifts),
        tuple(warning for report in reports for warning in report.warnings),
    )

"""What the options that most commands share have said."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    shapes: Sequence[str] | None = None
    """The text of each `--input-shape`."""
    files: Sequence[str] | None = None
    """The text of each `--input`."""
    threads: int | None = None
    zero_variance: str = "keep"
    precision: str | None = None
    target: str = "host"

"""A multiply-add instruction, as a row of the table that a `Machine` or a `Gpu` has."""

from collections.abc import Sequence
from dataclasses import dataclass

from .specs import NumberTypes


@dataclass(frozen=True)
class Instruction:
    """For each of `lanes` lanes: `sums[lane] += dot(input[:terms], weights[lane][:terms])`."""

    name: str
    feature: str
    """What a target must have for it, in LLVM's words."""
    multiplied: tuple[str, str]
    """The dtypes of the input and of the weights."""
    summed: str
    lanes: int
    terms: int = 1
    intrinsic: str = ""
    """LLVM's name for it. Empty if the compiler finds it in a plain `sums + input * weights`."""
    form: str = "accumulating"
    """How the intrinsic is used: a key of the back end's `FORMS`."""
    cycles: float = 0.5
    """From the start of one to the start of the next, if they do not depend on each other."""
    latency: float = 4
    rows: int = 1
    """Rows of a tile that one use of it serves."""
    temporaries: int = 0
    """Vector registers that it needs beside the sums, the weights and the input."""
    weight_registers: int = 1
    """For each vector of sums in a row."""

    @property
    def flips(self) -> bool:
        """Whether it takes each weight as a magnitude and a mask."""
        return self.form == "flipped" and bool(self.intrinsic)


def fastest(table: Sequence[Instruction], types: NumberTypes, run: int, lanes: int) -> Instruction:
    """The best row for `types`, where the terms of a sum lie in memory in runs of `run`.

    If there is none, plain vector code of `lanes` lanes widens, multiplies and adds.
    """
    arithmetic = types.multiplied, types.summed
    rows = (r for r in table if (r.multiplied, r.summed) == arithmetic and run % r.terms == 0)
    plain = Instruction("plain multiply-add", "", *arithmetic, lanes)
    return min(rows, key=lambda row: row.cycles / (row.lanes * row.terms), default=plain)

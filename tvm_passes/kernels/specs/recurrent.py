"""The spec of the loop over the steps of an LSTM, a GRU or a plain RNN."""

from dataclasses import dataclass

from ...sizes import ceil_div

LANES = 16
"""Units to a block. The sums for a block's gates stay in registers."""
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
"""In ONNX's order: input, output, forget and candidate; or update, reset and candidate."""

Activation = tuple[str, tuple[float, ...]]
"""A key of `tir.recurrent.ACTIVATIONS`, and its parameters."""


@dataclass(frozen=True)
class Direction:
    backwards: bool
    activations: tuple[Activation, ...]
    """ONNX's f, g and h, as far as the layer has them."""


@dataclass(frozen=True)
class Recurrent:
    """Arguments: the inputs' products, the recurrent weights, three more numbers for each unit,
    the initial hidden state and cell state, the sequences' lengths, and the output.

    Those numbers are an LSTM's peepholes. For a GRU the last is the candidate's recurrent bias.
    """

    kind: str
    """A key of `GATES`."""
    steps: int
    batch: int
    units: int
    dtype: str
    directions: tuple[Direction, ...]
    clip: float | None = None
    has_peepholes: bool = False
    couples_gates: bool = False
    """Whether an LSTM's forget gate is one minus its input gate."""
    resets_product: bool = False
    """Whether a GRU's reset gate scales the product of the hidden state, and not that state."""

    @property
    def blocks(self) -> int:
        return ceil_div(self.units, LANES)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The hidden state after each step, then the last hidden state and the last cell state."""
        return self.steps + 2, len(self.directions), self.batch, self.blocks * LANES

"""The specs of products of two computed tensors: a batch of matrix products, and attention.

The result of each is a batch of matrices, and has the shape `[heads, columns, rest * rows]`, where
`heads` is the last axis of the batch. Stored in blocks, it has a token's heads side by side, as the
dense layer after it reads them.
"""

from dataclasses import dataclass

from .array import Array, Shape
from .formula import Formula
from .source import Source


@dataclass(frozen=True)
class MatMul:
    """`[batch, rows, depth] @ [batch, depth, columns]`.

    Arguments: the operands of each source, then the epilogue's.
    """

    source: Source
    second: Source
    epilogue: Formula
    heads: int = 1

    name = "matmul"

    @property
    def shape(self) -> Shape:
        batch, rows, _ = self.source.shape
        return (self.heads, self.second.shape[2], batch // self.heads * rows)

    @property
    def operations(self) -> int:
        (batch, rows, depth), columns = self.source.shape, self.second.shape[2]
        return 2 * batch * rows * depth * columns


@dataclass(frozen=True)
class Attention:
    """`softmax(scores(source @ keys.T)) @ values`. Each is `[batch, tokens, features]`.

    Arguments: the operands of each source, those of the scores, any flags, then the epilogue's.
    """

    source: Source
    """The queries."""
    keys: Source
    values: Source
    scores: Formula
    """Over `[batch, queries, keys]`: the scale, the bias and the mask."""
    epilogue: Formula
    heads: int = 1
    zeroes: str = ""
    """Which rows of weights are made 0, as one that is all masked would be NaN: none, those that
    are "nan", those whose scores are all "masked" with -inf, or those that are "flagged"."""
    flags: Array | None = None
    """Bools over `[batch, queries, keys]`, the same for all keys."""

    name = "attention"

    @property
    def shape(self) -> Shape:
        batch, queries, _ = self.source.shape
        return (self.heads, self.values.shape[2], batch // self.heads * queries)

    @property
    def operations(self) -> int:
        (batch, queries, depth), (_, keys, columns) = self.source.shape, self.values.shape
        return 2 * batch * queries * keys * (depth + columns)

"""The loop over the steps of an LSTM, a GRU or a plain RNN.

The products of the inputs of all steps are made beforehand, by a dense kernel. Units are in blocks
of `LANES`. On a CPU a thread takes a sequence, and a vector takes a block. On a GPU a block of
threads takes a sequence, and a thread takes a unit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ..._tvm import Expr, PrimFunc, allocating, barrier, buffer, index, sealed, tir
from ..cuda.builder import Gpu, bound, finished
from ..specs.array import ceil_div
from . import functions as fn
from .lets import without_lets
from .statements import loop, store, tensor, when

LANES = 16
"""Units to a block. The sums for a block's gates stay in registers."""
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
"""In ONNX's order: input, output, forget and candidate; or update, reset and candidate."""

ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "affine": (lambda a, b, x: x * a + b, (1, 0)),
    "elu": (lambda a, x: tir.Select(x < 0, (fn.exp(x) - 1.0) * a, x), (1,)),
    "hardsigmoid": (lambda a, b, x: fn.at_most(fn.at_least(x * a + b, 0), 1), (0.2, 0.5)),
    "leakyrelu": (lambda a, x: tir.Select(x < 0, x * a, x), (0.01,)),
    "relu": (lambda x: fn.at_least(x, 0), ()),
    "scaledtanh": (lambda a, b, x: fn.tanh(x * b) * a, (1, 1)),
    "sigmoid": (fn.sigmoid, ()),
    "softplus": (lambda x: fn.at_least(x, 0) + tir.log(fn.exp(-tir.abs(x)) + 1.0), ()),
    "softsign": (lambda x: x / (tir.abs(x) + 1.0), ()),
    "tanh": (fn.tanh, ()),
    "thresholdedrelu": (lambda a, x: tir.Select(x > a, x, fn.like(0, x)), (1,)),
}
"""Each with its defaults for as many of alpha and beta as it takes."""

Activation = tuple[str, tuple[float, ...]]
"""A key of `ACTIVATIONS`, and its parameters."""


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


def recurrence(spec: Recurrent, gpu: Gpu | None = None) -> PrimFunc:
    return _Loops(spec, gpu).function()


Lanes = Callable[[Callable[[Expr], tir.Stmt]], tir.Stmt]
"""Makes a statement of a lane into that of all the lanes that a thread has."""


class _Loops:
    def __init__(self, spec: Recurrent, gpu: Gpu | None) -> None:
        self.spec, self.gpu, self.gates = spec, gpu, GATES[spec.kind]
        ways, blocks, dtype = len(spec.directions), spec.blocks, spec.dtype
        self.width, self.hidden, self.cell = blocks * LANES, spec.steps, spec.steps + 1
        steps = spec.steps, spec.batch, ways
        self.projected = tensor("projected", dtype, *steps, blocks, self.gates, LANES)
        self.weights = tensor("weights", dtype, ways, blocks, spec.units, self.gates, LANES)
        self.extras = tensor("extras", dtype, ways, blocks, 3, LANES)
        self.initial = tensor("initial", dtype, 2, ways, spec.batch, self.width)
        self.lengths = tensor("lengths", "int32", spec.batch)
        self.out = tensor("states", dtype, *spec.output_shape)
        if gpu:
            self.threads = min(gpu.block, self.width)
            self.thread, self.in_block = bound("threadIdx.x", self.threads)

    def function(self) -> PrimFunc:
        batch, ways = self.spec.batch, len(self.spec.directions)

        def task(n: Expr) -> tir.Stmt:
            if ways == 1:
                return self._sequence(0, n)
            return tir.IfThenElse(n < batch, self._sequence(0, n), self._sequence(1, n - batch))

        arguments = [
            self.projected,
            self.weights,
            self.extras,
            self.initial,
            self.lengths,
            self.out,
        ]
        if self.gpu:
            number, in_grid = bound("blockIdx.x", ways * batch)
            return sealed(finished(tir.PrimFunc(arguments, in_grid(self.in_block(task(number))))))
        body = loop(ways * batch, task, "PARALLEL" if ways * batch > 1 else "SERIAL")
        return sealed(without_lets(tir.PrimFunc(arguments, body)))

    def _each_block(self, body: Callable[[Expr, Lanes], tir.Stmt]) -> tir.Stmt:
        """What comes next sees all that this has written."""
        if not self.gpu:
            return loop(
                self.spec.blocks, lambda j: body(j, partial(loop, LANES, kind="VECTORIZED"))
            )

        def turn(number: Expr) -> tir.Stmt:
            unit = number * self.threads + self.thread
            return when(unit < self.width, body(unit // LANES, lambda lane: lane(unit % LANES)))

        return tir.stmt_seq(loop(ceil_div(self.width, self.threads), turn), barrier())

    def _sequence(self, d: int, b: Expr) -> tir.Stmt:
        spec, out = self.spec, self.out

        def fill(row: Expr, value: Callable[[Expr], Expr]) -> tir.Stmt:
            return self._each_block(
                lambda j, lanes: lanes(
                    lambda i: store(out, (row, d, b, j * LANES + i), value(j * LANES + i))
                )
            )

        def step(number: Expr) -> tir.Stmt:
            t = spec.steps - 1 - number if spec.directions[d].backwards else number
            phases = getattr(_Step(self, d, b, t), spec.kind.lower())()
            advance = *map(self._each_block, phases), fill(self.hidden, lambda k: out[t, d, b, k])
            past_the_end = fill(t, lambda _: tir.const(0, spec.dtype))
            is_within = t < self.lengths[b].astype("int64")
            return tir.IfThenElse(is_within, tir.stmt_seq(*advance), past_the_end)

        return tir.stmt_seq(
            fill(self.hidden, lambda k: self.initial[0, d, b, k]),
            fill(self.cell, lambda k: self.initial[1, d, b, k]),
            loop(spec.steps, step),
        )


Phase = Callable[[Expr, Lanes], tir.Stmt]
"""The work on one block. All blocks finish a phase before any starts the next."""


class _Step:
    """One step of one sequence in one direction. Each kind of layer has a method for its phases."""

    def __init__(self, loops: _Loops, d: int, b: Expr, t: Expr) -> None:
        self.loops, self.spec, self.d, self.b, self.t = loops, loops.spec, d, b, t

    def _state(self, row: Expr, unit: Expr) -> Expr:
        return self.loops.out[row, self.d, self.b, unit]

    def _set(self, row: Expr, unit: Expr, value: Expr) -> tir.Stmt:
        return store(self.loops.out, (row, self.d, self.b, unit), value)

    def _input(self, j: Expr, gate: int, i: Expr) -> Expr:
        return self.loops.projected[self.t, self.b, self.d, j, gate, i]

    def _activated(self, number: int, x: Expr, is_clipped: bool = True) -> Expr:
        name, parameters = self.spec.directions[self.d].activations[number]
        if is_clipped and (limit := self.spec.clip) is not None:
            x = fn.at_most(fn.at_least(x, -limit), limit)
        return fn.let(x, partial(ACTIVATIONS[name][0], *(fn.like(p, x) for p in parameters)))

    def _phase(
        self,
        gates: Sequence[int],
        row: int,
        start: Callable[[Expr, int, Expr], Expr],
        finish: Callable[[Expr, Expr, dict[int, Expr]], Sequence[tir.Stmt]],
    ) -> Phase:
        """The sums of some gates: `start(block, gate, lane)` plus the product of a row of states.
        Then `finish(block, lane, sums)`."""
        loops, spec = self.loops, self.spec

        def block(j: Expr, lanes: Lanes) -> tir.Stmt:
            size, scope = (1, "local") if loops.gpu else (LANES, "")
            sums = {g: buffer([index(size)], spec.dtype, "sums", scope) for g in gates}

            def own(i: Expr) -> Expr:
                return 0 if loops.gpu else i

            def each_sum(value: Callable[[int, Expr], Expr]) -> tir.Stmt:
                def one(g: int, i: Expr) -> tir.Stmt:
                    return store(sums[g], [own(i)], value(g, i))

                return tir.stmt_seq(*(lanes(partial(one, g)) for g in gates))

            def add_term(k: Expr) -> tir.Stmt:
                state = self._state(row, k)
                return each_sum(
                    lambda g, i: sums[g][own(i)] + state * loops.weights[self.d, j, k, g, i]
                )

            def end(i: Expr) -> tir.Stmt:
                return tir.stmt_seq(*finish(j, i, {g: sums[g][own(i)] for g in gates}))

            steps = each_sum(partial(start, j)), loop(spec.units, add_term), lanes(end)
            return allocating(list(sums.values()), tir.stmt_seq(*steps))

        return block

    def rnn(self) -> list[Phase]:
        def finish(j: Expr, i: Expr, sums: dict[int, Expr]) -> list[tir.Stmt]:
            return [self._set(self.t, j * LANES + i, self._activated(0, sums[0]))]

        return [self._phase([0], self.loops.hidden, self._input, finish)]

    def lstm(self) -> list[Phase]:
        def finish(j: Expr, i: Expr, sums: dict[int, Expr]) -> list[tir.Stmt]:
            cell = self._state(self.loops.cell, unit := j * LANES + i)

            def gate(g: int) -> Expr:
                peephole = self.loops.extras[self.d, j, g, i] * cell
                return self._activated(
                    0, sums[g] + peephole if self.spec.has_peepholes else sums[g]
                )

            def updated(admitted: Expr) -> Expr:
                kept = 1.0 - admitted if self.spec.couples_gates else gate(2)
                return kept * cell + admitted * self._activated(1, sums[3])

            return [
                self._set(self.loops.cell, unit, fn.let(gate(0), updated)),
                self._set(self.t, unit, gate(1) * self._activated(2, cell, is_clipped=False)),
            ]

        return [self._phase(range(4), self.loops.hidden, self._input, finish)]

    def gru(self) -> list[Phase]:
        hidden, spare = self.loops.hidden, self.loops.cell

        def start(j: Expr, gate: int, i: Expr) -> Expr:
            return self.loops.extras[self.d, j, 2, i] if gate == 2 else self._input(j, gate, i)

        def blended(j: Expr, i: Expr, update: Expr, product: Expr) -> list[tir.Stmt]:
            new = self._activated(1, self._input(j, 2, i) + product)
            old = self._state(hidden, unit := j * LANES + i)
            return [self._set(self.t, unit, fn.let(update, lambda z: (1.0 - z) * new + z * old))]

        def at_once(j: Expr, i: Expr, sums: dict[int, Expr]) -> list[tir.Stmt]:
            update, reset = (self._activated(0, sums[g]) for g in range(2))
            return blended(j, i, update, reset * sums[2])

        def gates(j: Expr, i: Expr, sums: dict[int, Expr]) -> list[tir.Stmt]:
            """For now the step's row holds the update gate, and the spare row the reset state."""
            update, reset = (self._activated(0, sums[g]) for g in range(2))
            old = self._state(hidden, unit := j * LANES + i)
            return [self._set(self.t, unit, update), self._set(spare, unit, reset * old)]

        def candidate(j: Expr, i: Expr, sums: dict[int, Expr]) -> list[tir.Stmt]:
            return blended(j, i, self._state(self.t, j * LANES + i), sums[2])

        if self.spec.resets_product:
            return [self._phase(range(3), hidden, start, at_once)]
        return [
            self._phase(range(2), hidden, start, gates),
            self._phase([2], spare, start, candidate),
        ]

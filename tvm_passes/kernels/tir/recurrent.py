"""The loop over the steps of an LSTM, a GRU or a plain RNN.

The products of the inputs of all steps are made beforehand, by a dense kernel. Units are in blocks
of `LANES`. A back end says which thread takes which sequence and which units.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from ..._tvm import Expr, tir
from ..specs import Array, Recurrent
from ..specs.recurrent import GATES, LANES
from . import functions as fn
from .builder import Builder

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

Units = Callable[[], AbstractContextManager[Sequence[Expr]]]
"""A loop over a thread's units, which gives a block and the first lane. After the loop, each thread
sees what all have written."""


class Recurrence:
    """Making one declares the kernel's arguments. A thread takes `width` units at a time."""

    def __init__(self, code: Builder, spec: Recurrent, width: int) -> None:
        self.code, self.spec, self.width = code, spec, width
        ways, blocks, gates = len(spec.directions), spec.blocks, GATES[spec.kind]
        shapes = (
            (spec.steps, spec.batch, ways, blocks, gates, LANES),
            (ways, blocks, spec.units, gates, LANES),
            (ways, blocks, 3, LANES),
            (2, ways, spec.batch, blocks * LANES),
        )
        given = code.arguments([Array(shape, spec.dtype) for shape in shapes], "x")
        self.projected, self.weights, self.extras, self.initial = given
        self.lengths = code.argument(Array((spec.batch,), "int32"), "lengths")
        self.out = code.argument(Array(spec.output_shape, spec.dtype), "states")
        self.tasks = ways * spec.batch

    def task(self, number: Expr, units: Units) -> None:
        """One sequence, in one direction."""
        batch = self.spec.batch
        with self.code.when(self.tasks == batch or number < batch):
            _Sequence(self, units, 0, number).run()
        if self.tasks > batch:
            with self.code.otherwise():
                _Sequence(self, units, 1, number - batch).run()


class _Sequence:
    """Each kind of layer has a method for step `t`. A row is an index along the output's steps."""

    def __init__(self, kernel: Recurrence, units: Units, direction: int, number: Expr) -> None:
        self.kernel, self.code, self.spec, self.units = kernel, kernel.code, kernel.spec, units
        self.d, self.b = direction, number
        self.hidden, self.cell = self.spec.steps, self.spec.steps + 1

    def run(self) -> None:
        code, spec, initial = self.code, self.spec, self.kernel.initial
        self._fill(self.hidden, partial(initial, 0, self.d, self.b))
        self._fill(self.cell, partial(initial, 1, self.d, self.b))
        with code.loop(spec.steps) as number:
            t = spec.steps - 1 - number if spec.directions[self.d].backwards else number
            with code.when(t < self.kernel.lengths(self.b).astype("int64")):
                getattr(self, spec.kind.lower())(t)
                self._fill(self.hidden, partial(self._state, t))
            with code.otherwise():
                self._fill(t, lambda _: tir.const(0, spec.dtype))

    def _state(self, row: Expr, unit: Expr) -> Expr:
        return self.kernel.out(row, self.d, self.b, unit)

    def _set(self, row: Expr, unit: Expr, value: Expr) -> None:
        self.code.store(self.kernel.out, (row, self.d, self.b, unit), value)

    def _fill(self, row: Expr, value: Callable[[Expr], Expr]) -> None:
        with self.units() as (j, first), self.code.lanes(self.kernel.width) as v:
            self._set(row, unit := j * LANES + first + v, value(unit))

    def _input(self, t: Expr, j: Expr, gate: int, i: Expr) -> Expr:
        return self.kernel.projected(t, self.b, self.d, j, gate, i)

    def _activated(self, number: int, x: Expr, is_clipped: bool = True) -> Expr:
        name, parameters = self.spec.directions[self.d].activations[number]
        if is_clipped and (limit := self.spec.clip) is not None:
            x = fn.at_most(fn.at_least(x, -limit), limit)
        return fn.let(x, partial(ACTIVATIONS[name][0], *(fn.like(p, x) for p in parameters)))

    @contextmanager
    def _sums(
        self, gates: Sequence[int], row: int, start: Callable[[Expr, int, Expr], Expr]
    ) -> Iterator[tuple[Expr, Expr, list[Expr]]]:
        """A loop over the units, which gives a block, a lane and each gate's sum there:
        `start(block, gate, lane)` plus the product of the weights and a row of states."""
        code, width, weights = self.code, self.kernel.width, self.kernel.weights
        with self.units() as (j, first):
            sums = code.vectors(width, lambda v: [start(j, g, first + v) for g in gates])
            with code.loop(self.spec.units) as k, code.lanes(width) as v:
                for g, total in zip(gates, sums, strict=True):
                    term = self._state(row, k) * weights(self.d, j, k, g, first + v)
                    code.set(total, v, total[v] + term)
            with code.lanes(width) as v:
                yield j, first + v, [total[v] for total in sums]

    def rnn(self, t: Expr) -> None:
        with self._sums([0], self.hidden, partial(self._input, t)) as (j, i, sums):
            self._set(t, j * LANES + i, self._activated(0, sums[0]))

    def lstm(self, t: Expr) -> None:
        with self._sums(range(4), self.hidden, partial(self._input, t)) as (j, i, sums):
            cell = self._state(self.cell, unit := j * LANES + i)

            def gate(g: int) -> Expr:
                peeping = sums[g] + self.kernel.extras(self.d, j, g, i) * cell
                return self._activated(0, peeping if self.spec.has_peepholes else sums[g])

            def updated(admitted: Expr) -> Expr:
                kept = 1.0 - admitted if self.spec.couples_gates else gate(2)
                return kept * cell + admitted * self._activated(1, sums[3])

            self._set(self.cell, unit, fn.let(gate(0), updated))
            self._set(t, unit, gate(1) * self._activated(2, cell, is_clipped=False))

    def gru(self, t: Expr) -> None:
        hidden, spare = self.hidden, self.cell

        def start(j: Expr, gate: int, i: Expr) -> Expr:
            return self.kernel.extras(self.d, j, 2, i) if gate == 2 else self._input(t, j, gate, i)

        def blend(j: Expr, i: Expr, update: Expr, product: Expr) -> None:
            new = self._activated(1, self._input(t, j, 2, i) + product)
            old = self._state(hidden, unit := j * LANES + i)
            self._set(t, unit, fn.let(update, lambda z: (1.0 - z) * new + z * old))

        if self.spec.resets_product:
            with self._sums(range(3), hidden, start) as (j, i, (update, reset, product)):
                blend(j, i, self._activated(0, update), self._activated(0, reset) * product)
            return
        # Between the two loops, the step's row holds the update gate and the spare the reset state.
        with self._sums(range(2), hidden, start) as (j, i, (update, reset)):
            self._set(t, unit := j * LANES + i, self._activated(0, update))
            self._set(spare, unit, self._activated(0, reset) * self._state(hidden, unit))
        with self._sums([2], spare, start) as (j, i, (product,)):
            blend(j, i, self._state(t, j * LANES + i), product)

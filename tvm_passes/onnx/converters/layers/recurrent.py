"""LSTM, GRU and RNN: one dense layer for the inputs of all steps, then one kernel that loops."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import numpy as np
from tvm import relax

from ....kernels import registry
from ....kernels.backends import Backend
from ....kernels.cpu.machine import Machine
from ....kernels.specs import Recurrent
from ....kernels.specs.recurrent import GATES, LANES, Activation, Direction
from ....kernels.tir.recurrent import ACTIVATIONS
from ....relax.constants import to_relax
from ....relax.lower.fallback import KERNEL
from ....relax.values import cast
from ...node import Node, Value, take
from ..guards import within

op = relax.op
_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_DEFAULTS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}


def _activations(node: Node, ways: int) -> Iterator[Activation]:
    defaults = _DEFAULTS[node.source.op_type] * ways
    names = list(node.attribute("activations") or defaults)
    # The spec's own default for an RNN has two, whatever the direction.
    names = names[:ways] if node.source.op_type == "RNN" and len(names) == 2 else names
    if len(names) != len(defaults) or any(name.lower() not in ACTIVATIONS for name in names):
        raise node.error(f"needs {len(defaults)} of ONNX's activations, not {names}")
    given = [iter(node.attribute(f"activation_{name}", ())) for name in ("alpha", "beta")]
    for name in map(str.lower, names):
        yield name, tuple(map(next, given, ACTIVATIONS[name][1]))


def _spec(node: Node) -> Recurrent:
    kind, backwards = node.source.op_type, _BACKWARDS[node.choice("direction", *_BACKWARDS)]
    if any(len(node.shape(i)) != 3 or 0 in node.shape(i) for i in range(3)):
        raise node.error("needs an input and weights that have rank 3 and are not empty")
    (steps, batch, features), ways = node.shape(0), len(backwards)
    units = node.attribute("hidden_size", node.shape(2)[2])
    state, rows = (ways, batch, units), GATES[kind] * units
    if node.attribute("layout"):
        steps, batch, state = batch, steps, (steps, ways, units)
    shapes = {
        "W": (ways, rows, features),
        "R": (ways, rows, units),
        "B": (ways, 2 * rows),
        "sequence_lens": (batch,),
        "initial_h": state,
        "initial_c": state,
        "P": (ways, 3 * units),
    }
    for i, (name, shape) in enumerate(shapes.items(), 1):
        if node.has(i) and node.shape(i) != shape:
            raise node.error(f"needs {name} of shape {shape}, not {node.shape(i)}")
    given, each = _activations(node, ways), len(_DEFAULTS[kind])
    return Recurrent(
        *(kind, steps, batch, units, node.wide),
        directions=tuple(Direction(back, tuple(islice(given, each))) for back in backwards),
        clip=node.attribute("clip"),
        has_peepholes=node.has(7),
        couples_gates=bool(node.attribute("input_forget")),
        resets_product=bool(node.attribute("linear_before_reset")),
    )


def convert(node: Node) -> list[Value]:
    spec, own = _spec(node), node.dtype(0)
    steps, batch, units, ways = spec.steps, spec.batch, spec.units, len(spec.directions)
    gates, features, batch_first = GATES[spec.kind], node.shape(0)[2], node.attribute("layout")

    def operand(i: int, *shape: int) -> relax.Expr:
        if not node.has(i):
            return to_relax(np.zeros(shape, spec.dtype))
        x = node.widened(i)
        if batch_first and i in (0, 5, 6):
            x = op.permute_dims(x, [1, 0, 2])
        return op.reshape(x, shape)

    def padded(x: relax.Expr, rank: int, axis: int) -> relax.Expr:
        widths = [0] * 2 * rank
        widths[2 * axis + 1] = -units % LANES
        return op.nn.pad(x, widths) if units % LANES else x

    def packed(i: int, count: int, depth: int, *order: int) -> relax.Expr:
        """Weights as `[way, gate, block, lane, depth]`, with those axes put in `order`."""
        x = padded(operand(i, ways, count, units, depth), 4, 2)
        return op.permute_dims(op.reshape(x, [ways, count, spec.blocks, LANES, depth]), order)

    columns = ways * spec.blocks * gates * LANES
    w = op.reshape(packed(1, gates, features, 4, 0, 2, 1, 3), [features, columns])
    both = op.reshape(packed(3, 2 * gates, 1, 4, 0, 2, 1, 3), [ways, spec.blocks, 2, gates, LANES])
    of_input, of_state = (take(both, i, 2) for i in range(2))
    if spec.kind == "GRU":
        # The reset gate may scale the candidate's second bias, so the kernel adds that one.
        is_added = to_relax(np.array([[True], [True], [False]]))
        extras, of_state = of_state, op.where(is_added, of_state, node.number(0))
    else:
        extras = op.squeeze(packed(7, 3, 1, 0, 2, 1, 3, 4), [4])
    x = op.reshape(operand(0, steps, batch, features), [steps * batch, features])
    projected = op.matmul(x, w) + op.reshape(of_input + of_state, [columns])
    every_step = to_relax(np.full(batch, steps, np.int32))
    arguments = [
        op.reshape(projected, [steps, batch, ways, spec.blocks, gates, LANES]),
        packed(2, gates, units, 0, 2, 4, 1, 3),
        extras,
        padded(op.concat([operand(i, 1, ways, batch, units) for i in (5, 6)]), 4, 3),
        within(node, 4, 0, steps, "sequence_lens") if node.has(4) else every_step,
    ]
    # Any pipeline can build this one for a CPU. Ours finds the target's own by the attribute.
    func = Backend(Machine(16, 16)).kernel(spec).func.with_attr(KERNEL, registry.key_of(spec))
    kernel = node.builder.add_func(func, f"tvm_passes_{spec.kind.lower()}")
    ty = relax.TensorType(spec.output_shape, spec.dtype)
    states = node.emit(relax.call_tir(kernel, [*map(node.let, arguments)], ty))

    def rows(start: int, end: int) -> relax.Expr:
        return cast(op.strided_slice(states, [0, 3], [start, 0], [end, units]), spec.dtype, own)

    y, last = rows(0, steps), [op.squeeze(rows(t, t + 1), [0]) for t in (steps, steps + 1)]
    if batch_first:
        y, last = op.permute_dims(y, [2, 0, 1, 3]), [op.permute_dims(x, [1, 0, 2]) for x in last]
    return [y, *last]

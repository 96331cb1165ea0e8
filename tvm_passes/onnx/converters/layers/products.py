"""Products of matrices and of tensors."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import mul
from typing import cast

import numpy as np
from tvm import relax, te

from ...._tvm import Expr, index
from ....kernels.te.elements import reduce_axes
from ....relax.values import dtype, is_static, shape
from ...node import Dim, Node, broadcast, const, dims_of, fixed, is_same
from ...spec import GEMM_OF_ANY_RANK

op = relax.op
_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


def gemm(node: Node) -> relax.Expr:
    """Alpha and beta go into the operands, so that what is left is a matmul and a bias."""

    def operand(i: int, transposed: bool, factor: float) -> relax.Expr:
        x = node.input(i)
        if "int" in dtype(x) and factor != int(factor):
            raise node.error(f"multiplies whole numbers by {factor:g}")
        factor_value = const(factor, dtype(x))
        if transposed and (rank := x.ty.ndim) > 1:
            x = op.permute_dims(x, [*range(rank - 2), rank - 1, rank - 2])
        return x if factor == 1 else op.multiply(x, factor_value)

    if len(node.shape(1)) != 2 or (node.rank(0) != 2 and node.opset < GEMM_OF_ANY_RANK):
        raise node.error(f"needs two matrices, not {node.dims(0)} and {node.shape(1)}")
    a = operand(0, node.attribute("transA"), 1)
    b = operand(1, node.attribute("transB"), node.attribute("alpha", 1))
    y = node.emit(op.matmul(a, b) if node.is_static(0) else _product(node, a, b))
    if not node.has(2) or not (beta := node.attribute("beta", 1)):
        return y
    # If the number of rows depends on the data, they all get the same bias.
    sizes = tuple(1 if n is None else n for n in fixed(dims_of(y)))
    if np.broadcast_shapes(node.shape(2), sizes) != sizes:
        raise node.error(f"has a result of shape {dims_of(y)}, but a bias of shape {node.shape(2)}")
    return node.emit(op.add(y, operand(2, False, beta)))


def _product(node: Node, a: relax.Expr, b: relax.Expr) -> relax.Expr:
    """A matmul. Shared sizes that depend on the data are checked to be equal."""
    left, right = list(dims_of(a := node.let(a))), list(dims_of(b := node.let(b)))
    shared = [(-1, max(-2, -len(right)))]
    batch = range(-min(len(left), len(right)), -2)
    shared += [(i, i) for i in batch if not is_same(left[i], 1) and not is_same(right[i], 1)]
    for i, j in shared:
        if not isinstance(left[i], int):
            left[i] = right[j]
        elif not isinstance(right[j], int):
            right[j] = left[i]
    return op.matmul(node.matched(a, left), node.matched(b, right))


def matmul(node: Node) -> relax.Expr:
    return _product(node, node.input(0), node.input(1))


def _subscripts(node: Node) -> tuple[list[list[str]], list[str]]:
    """The labels of each input's axes, and of the output's. Those under `...` are numbers."""
    equation = node.attribute("equation").replace(" ", "")
    given, arrow, wanted = equation.partition("->")
    problem = node.error(f"has an equation, {equation!r}, that does not fit its inputs")

    def labels(term: str, rank: int) -> list[str]:
        before, dots, after = term.partition("...")
        count = rank - len(before) - len(after)
        if not _TERM.fullmatch(term) or count < 0 or (count and not dots):
            raise problem
        return [*before, *map(str, range(-count, 0)), *after]

    if len(terms := given.split(",")) != len(node.values):
        raise problem
    inputs = [labels(term, node.rank(i)) for i, term in enumerate(terms)]
    counts = Counter(label for term in inputs for label in term)
    if not arrow:
        wanted = "..." + "".join(sorted(k for k, n in counts.items() if k.isalpha() and n == 1))
    dots = sum(not label.isalpha() for label in counts) if "..." in wanted else 0
    output = labels(wanted, len(wanted.replace("...", "")) + dots)
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise problem
    return inputs, output


def _as_matmul(
    operands: Sequence[relax.Expr],
    inputs: list[list[str]],
    output: list[str],
    sizes: Mapping[str, Dim],
) -> relax.Expr | None:
    """Two tensors of floats, of fixed shapes, that share all the labels that are summed."""
    if len(inputs) != 2 or not all(map(is_static, operands)):
        return None
    (left, right), known = inputs, cast(Mapping[str, int], sizes)
    are_whole = all(
        shape(x) == tuple(known[k] for k in t) for x, t in zip(operands, inputs, strict=True)
    )
    summed = [label for label in left if label not in output]
    if not are_whole or not summed or {*summed} != {*right} - {*output}:
        return None
    if any(len({*term}) < len(term) for term in inputs):
        return None
    batch = [label for label in output if label in left and label in right]
    rows, columns = ([k for k in output if k in term and k not in batch] for term in inputs)

    def matrices(x: relax.Expr, term: list[str], first: list[str], second: list[str]) -> relax.Expr:
        x = op.permute_dims(x, [term.index(label) for label in (*batch, *first, *second)])
        groups = (*([label] for label in batch), first, second)
        return op.reshape(x, [math.prod(known[label] for label in group) for group in groups])

    a, b = matrices(operands[0], left, rows, summed), matrices(operands[1], right, summed, columns)
    labels = [*batch, *rows, *columns]
    y = op.reshape(op.matmul(a, b), [known[label] for label in labels])
    return op.permute_dims(y, [*map(labels.index, output)]) if output else y


def einsum(node: Node) -> relax.Expr:
    """One sum over every label that the output lacks. A size of 1 broadcasts."""
    inputs, output = _subscripts(node)
    seen: dict[str, list[list[Dim]]] = {}
    for i, term in enumerate(inputs):
        for label, n in zip(term, node.dims(i), strict=True):
            seen.setdefault(label, []).append([n])
    sizes = {label: broadcast(each)[0] for label, each in seen.items()}
    operands = []
    for i, term in enumerate(inputs):
        pairs = [(n, sizes[label]) for label, n in zip(term, node.dims(i), strict=True)]
        if any(isinstance(n, int) and n != 1 and n != size for n, size in pairs):
            raise node.error("has a label that stands for two sizes")
        dims = [1 if is_same(n, 1) else size for n, size in pairs]
        operands.append(node.matched(node.widened(i), dims))
    summed = [label for label in sizes if label not in output]
    if (product := _as_matmul(operands, inputs, output, sizes)) is not None:
        return node.narrowed(product)

    def element(at: Sequence[Expr], *tensors: te.Tensor) -> Expr:
        extents: dict[str, Expr] = {}
        steps = [[not is_same(n, 1) for n in dims_of(x)] for x in operands]
        for x, term, moves in zip(tensors, inputs, steps, strict=True):
            extents |= {k: n for k, n, is_long in zip(term, x.shape, moves, strict=True) if is_long}
        axes = reduce_axes(*(extents.get(label, 1) for label in summed))
        place = dict(zip((*output, *summed), (*at, *axes), strict=True))
        factors = (
            x(*(place[k] if is_long else index(0) for k, is_long in zip(term, moves, strict=True)))
            for x, term, moves in zip(tensors, inputs, steps, strict=True)
        )
        product = reduce(mul, factors)
        return te.sum(product, axes) if axes else product

    return node.narrowed(node.compute("einsum", [sizes[k] for k in output], element, *operands))

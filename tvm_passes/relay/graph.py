"""Reading a Relay function as a graph, and rewriting some of its calls."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import tvm
from tvm import relay

from ..errors import Error, reported_as

Expr: TypeAlias = relay.Expr


def operator(expr: Expr) -> str:
    """The name of the operator that `expr` calls, less "nn." or "image.". Empty if none."""
    if isinstance(expr, relay.Call) and isinstance(expr.op, tvm.ir.Op):
        return str(expr.op.name).removeprefix("nn.").removeprefix("image.")
    return ""


def dtype(expr: Expr) -> str:
    return str(expr.checked_type.dtype)


def sizes(ty: Any) -> tuple[int | None, ...] | None:
    """None for a size that is `Any`, or for all of them if `ty` is no tensor."""
    if not isinstance(ty, relay.TensorType):
        return None
    return tuple(n.value if isinstance(n, tvm.tir.IntImm) else None for n in ty.shape)


def ints(values: Iterable[Any]) -> tuple[int, ...]:
    return tuple(int(value) for value in values)


def padding(call: relay.Call, rank: int) -> tuple[int, ...]:
    """Before each spatial axis, and then after each. Relay may give one number for several."""
    given = ints(call.attrs.padding)
    return given * (2 * rank // len(given))


def to_numpy(array: tvm.nd.NDArray) -> np.ndarray:
    """TVM hands bfloat16 over as its bits."""
    if array.dtype != "bfloat16":
        return array.numpy()
    import ml_dtypes

    return array.numpy().view(ml_dtypes.bfloat16)


def to_relay(array: np.ndarray) -> relay.Constant:
    """Unlike `relay.const`, this never narrows float64."""
    bits = array.view(np.uint16) if array.dtype.name == "bfloat16" else array
    return relay.Constant(tvm.nd.empty(array.shape, array.dtype.name).copyfrom(bits.copy()))


_IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    **dict.fromkeys(("reshape", "expand_dims", "squeeze"), lambda _, shape, x: x.reshape(shape)),
    "transpose": lambda attrs, _, x: x.transpose(attrs.axes and ints(attrs.axes)),
    "multiply": lambda _, shape, a, b: a * b,
}
"""What importers do to weights. TVM builds a kernel for each constant that it folds."""


def _parts(expr: Expr) -> list[Expr]:
    match expr:
        case relay.Call():
            return list(expr.args) if operator(expr) else [expr.op, *expr.args]
        case relay.Tuple():
            return list(expr.fields)
        case relay.TupleGetItem():
            return [expr.tuple_value]
        case relay.Let():
            return [expr.body]
    return []


def _is_foreign(function: relay.Function) -> bool:
    """Whether it is already fused, or belongs to another code generator."""
    return bool(function.attrs) and any(
        key in function.attrs for key in ("Primitive", "Compiler", "Composite")
    )


def _results(expr: Expr) -> list[Expr]:
    """What `expr` reads in ways that no rule follows."""
    match expr:
        case relay.If():
            return [expr.cond, expr.true_branch, expr.false_branch]
        case relay.Function():
            return [] if _is_foreign(expr) else [expr.body]
        case relay.RefCreate():
            return [expr.value]
        case relay.RefRead():
            return [expr.ref]
        case relay.RefWrite():
            return [expr.ref, expr.value]
        case relay.Match():
            return [expr.data, *(clause.rhs for clause in expr.clauses)]
    return []


class Graph:
    """The expressions of a function whose types are inferred, its branches included."""

    def __init__(self, function: relay.Function, module: tvm.IRModule) -> None:
        self.function, self.module = function, module
        self.inputs: dict[Expr, list[Expr]] = {}
        """Producers come first. A variable of a `let` reads its value."""
        self.users: dict[Expr, list[Expr | None]] = defaultdict(list)
        """None stands for one of the `outputs`."""
        self.outputs: list[Expr] = []
        self.position: dict[Expr, int] = {}
        self._fixed: set[Expr] = set()
        self._arrays: dict[Expr, np.ndarray | None] = {}
        self._counts: Counter[str] = Counter()
        self._names: dict[Expr, str] = {}
        self._read()

    def _read(self) -> None:
        """Without recursion, since a deep network would exhaust Python's stack."""
        bound: dict[Expr, Expr] = {}
        work: list[tuple[Expr, list[Expr] | None]] = [(self.function, None)]
        seen = set()
        while work:
            expr, inputs = work.pop()
            if inputs is not None:
                self._add(expr, inputs)
            elif expr not in seen:
                seen.add(expr)
                inputs, earlier = [bound[expr]] if expr in bound else _parts(expr), _results(expr)
                if isinstance(expr, relay.Let):
                    earlier = [expr.value]
                    if not isinstance(expr.value, relay.Function):
                        bound[expr.var] = expr.value
                work += [(expr, inputs), *((x, None) for x in reversed([*earlier, *inputs]))]

    def _add(self, expr: Expr, inputs: list[Expr]) -> None:
        self.inputs[expr], self.position[expr] = inputs, len(self.inputs)
        for source in inputs:
            self.users[source].append(expr)
        for result in _results(expr):
            self.users[result].append(None)
            self.outputs.append(result)
        kind = operator(expr)
        computed = inputs or kind in ("ones", "zeros")
        if isinstance(expr, relay.Constant) or (computed and self._fixed.issuperset(inputs)):
            self._fixed.add(expr)
        elif kind:
            self._names[expr] = f"{kind}_{self._counts[kind]}"
            self._counts[kind] += 1

    def name(self, expr: Expr) -> str:
        """Importers put the layer's name in the span. With none, calls are numbered in order."""
        if isinstance(expr, relay.Var):
            return str(expr.name_hint)
        source = getattr(expr.span, "source_name", None)
        name = "" if source is None else str(source.name)
        return self._names.get(expr, "") if name in ("", "from_string", "GeneratedSource") else name

    def origin(self, expr: Expr) -> Expr:
        """`expr`, seen through `let`s."""
        while isinstance(expr, relay.Var | relay.Let) and self.inputs.get(expr):
            (expr,) = self.inputs[expr]
        return expr

    def is_fixed(self, expr: Expr) -> bool:
        """Whether `expr` is made of constants alone."""
        return expr in self._fixed

    def constant(self, expr: Expr) -> np.ndarray | None:
        if expr in self._fixed and expr not in self._arrays:
            self._arrays[expr] = self._evaluate(self.origin(expr))
        return self._arrays.get(expr)

    def _evaluate(self, expr: Expr) -> np.ndarray | None:
        if (kind := operator(expr)) in _IN_NUMPY:
            args = [self.constant(arg) for arg in expr.args]
            if all(arg is not None for arg in args):
                return np.asarray(_IN_NUMPY[kind](expr.attrs, sizes(expr.checked_type), *args))
        if not isinstance(expr, relay.Constant):
            bound = {var: self.constant(var) for var in relay.analysis.free_vars(expr)}
            arrays = {var: to_relay(array) for var, array in bound.items() if array is not None}
            expr = relay.transform.FoldConstantExpr(relay.bind(expr, arrays), self.module)
        return to_numpy(expr.data) if isinstance(expr, relay.Constant) else None

    def only_user(self, expr: Expr) -> Expr | None:
        users = self.users[expr]
        return users[0] if len(users) == 1 else None


def typed(module: tvm.IRModule) -> tvm.IRModule:
    with reported_as("Relay cannot infer the module's types"):
        return relay.transform.InferType()(module)


def is_well_typed(module: tvm.IRModule) -> bool:
    try:
        typed(module)
    except Error:
        return False
    return True


def functions(module: tvm.IRModule) -> Iterator[tuple[tvm.ir.GlobalVar, Graph]]:
    for name, function in sorted(module.functions.items(), key=lambda item: item[0].name_hint):
        if isinstance(function, relay.Function) and not _is_foreign(function):
            yield name, Graph(function, module)


def with_functions(module: tvm.IRModule, changed: dict[Any, relay.Function]) -> tvm.IRModule:
    if not changed:
        return module
    functions = {**module.functions, **changed}
    return typed(tvm.IRModule(functions, dict(module.type_definitions), module.attrs))


Current = Callable[[Expr], Expr]
"""Gives an expression of the original function as the rewrite has left it."""
Edits = Mapping[Expr, Callable[[Current], Expr | None]]
"""For an expression, what makes its replacement. If that gives None, it stays."""


def rewritten(graph: Graph, edits: Edits) -> relay.Function:
    return edited(graph, edits)(graph.function)


def edited(graph: Graph, edits: Edits) -> Current:
    """Producers are visited first, so the mutator never recurses far."""
    mutator = relay.ExprMutator()
    for expr in graph.inputs:
        new = edits[expr](mutator.visit) if expr in edits else None
        if new is None and isinstance(expr, relay.Function) and _is_foreign(expr):
            new = expr
        mutator.memo_map[expr] = mutator.visit(expr) if new is None else new
    return mutator.visit


def counterparts(
    old: relay.Function, new: relay.Function, replaced: Mapping[Expr, tuple[Expr, Expr]]
) -> dict[Expr, Expr]:
    """What each expression became in a rewrite. `replaced` has each that took a new form, with
    its one input before and after."""
    found: dict[Expr, Expr] = {}
    work = [(old, new)]
    while work:
        before, after = work.pop()
        if before not in found:
            found[before] = after
            parts = zip(_children(before), _children(after), strict=True)
            work += [replaced[before]] if before in replaced else parts
    return found


def _children(expr: Expr) -> list[Expr]:
    return [*_parts(expr), *_results(expr), *([expr.value] if isinstance(expr, relay.Let) else [])]

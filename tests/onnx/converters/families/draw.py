"""Drawing one node of an operator, and checking it in each way that it can reach the importer."""

import zlib
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

import tvm_passes
from tests.support import TARGET

TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5, "float64": 1e-12}
_NAMES = {"float32": "float", "float64": "double"}
DTYPES = {
    f"tensor({_NAMES.get(dtype.name, dtype.name)})": dtype
    for dtype in map(np.dtype, [*"?bBhHiIlLefd", ml_dtypes.bfloat16])
}
OLDEST_OPSET = 7
OPENS_AXES = 10
"""The first opset whose Slice can make a size depend on the data."""
FAMILIES = {}
"""For each operator, what draws its cases."""
TVMS = set()
"""The operators whose cases stand for TVM's own converter."""


def family(*kinds, tvms=False, draws=6, typed_by=0):
    """Registers `function(draw) -> Case`. `typed_by` is the input whose dtypes it is tried with."""

    def register(function):
        FAMILIES.update(dict.fromkeys(kinds, (function, draws, typed_by)))
        TVMS.update(kinds if tvms else ())
        return function

    return register


@dataclass
class Case:
    inputs: list
    want: object
    """An array or a list of them. Floats are float64, and stand for the first input's dtype."""
    attributes: dict = field(default_factory=dict)
    fixed: tuple = ()
    """The inputs that must be constants."""
    dtype: object = None
    """Of the float results, if it is not the first input's."""


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def wide(x):
    return x.astype(np.float64) if is_float(x.dtype) else x


def whole(values, dtype=np.int64):
    return np.array(values, dtype)


class Draw:
    def __init__(self, kind, opset, dtype, number):
        self.kind, self.opset, self.dtype, self.number = kind, opset, dtype, number
        self.rng = np.random.default_rng([zlib.crc32(kind.encode()), number])
        self.is_empty = number % 6 == 1
        """Whether `shape` has a size of 0."""

    def __str__(self):
        return f"{self.kind}-{self.opset}-{self.dtype.name}-{self.number}"

    def choice(self, *options):
        return options[self.rng.integers(len(options))]

    def integer(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def shape(self, least_rank=0, most_rank=4, may_be_empty=True):
        is_empty = self.is_empty and may_be_empty
        rank = self.integer(max(least_rank, is_empty), most_rank)
        shape = [self.choice(1, 2, 3, 4, 5) for _ in range(rank)]
        if rank and self.choice(False, False, True):
            shape[-1] = self.choice(16, 19)
        if is_empty:
            shape[self.integer(0, rank - 1)] = 0
        return shape

    def broadcasting(self, shape):
        """A shape that broadcasts to `shape`."""
        return [self.choice(n, n, 1) for n in shape[self.integer(0, len(shape)) :]]

    def axis(self, rank, negative_from=0):
        return self.integer(-rank * (self.opset >= negative_from), rank - 1)

    def axes(self, rank, least=0, negative_from=0):
        chosen = self.rng.permutation(rank)[: self.integer(min(least, rank), rank)].tolist()
        return [axis - rank * self.choice(0, self.opset >= negative_from) for axis in chosen]

    def tensor(self, shape, dtype=None, edges=False):
        """With `edges`, half of the elements are values at which arithmetic tends to go wrong."""
        dtype = np.dtype(dtype or self.dtype)
        if dtype.kind == "b":
            return np.asarray(self.rng.random(shape) < 0.5)
        if is_float(dtype):
            usual = self.rng.normal(0, 2, shape)
            special = [0, -0.0, 1, -1, 0.5, -1.5, 2.5, 1e-4, 30, -100, np.inf, -np.inf, np.nan]
        else:
            limits = np.iinfo(dtype)
            usual = self.rng.integers(max(limits.min, -9), 10, shape)
            special = [0, 1, limits.min, limits.max, limits.max - 1, limits.max // 2 + 1]
        rare = self.rng.choice(np.array(special, dtype), shape)
        return np.where(self.rng.random(shape) < 0.5 * edges, rare, np.asarray(usual).astype(dtype))

    def attributes(self, **options):
        """Some of those that this opset has, each with one of its options."""
        known = onnx.defs.get_schema(self.kind, self.opset).attributes
        return {
            name: self.choice(*values)
            for name, values in options.items()
            if name in known and (known[name].required or self.choice(True, True, False))
        }


def dtypes_of(kind, opset):
    schema = onnx.defs.get_schema(kind, opset)
    formal = (schema.inputs or schema.outputs)[FAMILIES[kind][2]]
    return [dtype for name, dtype in DTYPES.items() if name in formal.types]


def opsets_of(kind):
    """One for each version of the operator that is read."""
    schemas = [
        s for s in onnx.defs.get_all_schemas_with_history() if (s.name, s.domain) == (kind, "")
    ]
    usable = (s for s in schemas if not s.deprecated or kind == "GroupNormalization")
    opsets = {max(schema.since_version, OLDEST_OPSET) for schema in usable}
    is_old = max(opsets) < OPENS_AXES and not any(schema.deprecated for schema in schemas)
    return sorted(opsets | {OPENS_AXES} if is_old else opsets)


def draws(kind, rounds=1):
    """Each older opset, each dtype in the newest, and some more of any."""
    *older, newest = opsets = opsets_of(kind)
    rng = np.random.default_rng(zlib.crc32(kind.encode()))
    plan = [(newest, dtype) for dtype in dtypes_of(kind, newest)] * rounds
    for opset in older * rounds + rng.choice(opsets, FAMILIES[kind][1] * rounds).tolist():
        allowed = dtypes_of(kind, opset)
        plan.append((opset, allowed[rng.integers(len(allowed))]))
    return [Draw(kind, *each, number) for number, each in enumerate(plan)]


def case_of(draw):
    with np.errstate(all="ignore"):
        return FAMILIES[draw.kind][0](draw)


WAYS = ("variables", "constants", "weights", "open")
"""The inputs arrive at run time; are constants; are constants but for the first; or arrive, and
one axis of the first has a size that depends on the data."""


def model_of(draw, case, way):
    """The model, and what to run it on."""
    given = {f"x{i}": x for i, x in enumerate(case.inputs) if x is not None}
    count = {"constants": 0, "weights": 1}.get(way, len(case.inputs))
    feed = {k: x for k, x in given.items() if int(k[1:]) < count and int(k[1:]) not in case.fixed}
    constants = [
        numpy_helper.from_array(np.asarray(x), k) for k, x in given.items() if k not in feed
    ]
    names = ["" if x is None else f"x{i}" for i, x in enumerate(case.inputs)]
    nodes = []
    if way == "open" and "x0" in feed and (x := feed["x0"]).ndim:
        axis = draw.number % x.ndim
        feed["x0"] = np.concatenate(
            [x, np.zeros_like(x, shape=(*x.shape[:axis], 1, *x.shape[axis + 1 :]))], axis
        )
        feed["count"], names[0] = whole([x.shape[axis]]), "cut"
        constants += map(numpy_helper.from_array, (whole([0]), whole([axis])), ("zero", "axis"))
        nodes.append(helper.make_node("Slice", ["x0", "zero", "count", "axis"], ["cut"]))
    outputs = [f"y{i}" for i in range(len(case.want) if isinstance(case.want, list) else 1)]
    nodes.append(helper.make_node(draw.kind, names, outputs))
    for name, value in case.attributes.items():
        kind = onnx.AttributeProto.INTS if isinstance(value, list) and not value else None
        nodes[-1].attribute.append(helper.make_attribute(name, value, attr_type=kind))
    inputs = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for k, x in feed.items()
    ]
    infos = [*map(helper.make_empty_tensor_value_info, outputs)]
    graph = helper.make_graph(nodes, "case", inputs, infos, constants)
    opsets = [helper.make_opsetid("", draw.opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def assert_right(case, outputs):
    wants = case.want if isinstance(case.want, list) else [case.want]
    for got, want in zip(outputs, map(np.asarray, wants), strict=True):
        assert got.shape == want.shape
        if not is_float(want.dtype):
            np.testing.assert_array_equal(got, want, strict=True)
            continue
        assert got.dtype == (case.dtype or case.inputs[0].dtype)
        with np.errstate(over="ignore"):
            rounded = wide(want.astype(got.dtype))
        want, tolerance = np.where(np.isfinite(rounded), want, rounded), TOLERANCES[got.dtype.name]
        np.testing.assert_allclose(wide(got), want, rtol=tolerance, atol=tolerance)


def check(draw, case, way):
    model, feed = model_of(draw, case, way)
    assert_right(case, tvm_passes.compile(model, TARGET, threads=1).run(feed))

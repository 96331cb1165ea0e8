import math
from functools import reduce

import numpy as np
from onnx import helper

from .draw import DTYPES, Case, family, is_float, wide

erf = np.vectorize(math.erf, otypes=[float])


def single(value):
    """An attribute, which ONNX stores as a float32."""
    return float(np.float32(value))


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


TVMS_UNARY = {
    "Abs": np.abs,
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Erf": erf,
    "Exp": np.exp,
    "Floor": np.floor,
    "Log": np.log,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.rint,
    "Sigmoid": sigmoid,
    "Sin": np.sin,
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}
UNARY = {
    **{f"A{f}{h}": getattr(np, f"arc{f}{h}") for f in ("cos", "sin", "tan") for h in ("", "h")},
    **{f: getattr(np, f.lower()) for f in ("Cosh", "Expm1", "Log1p", "Sign", "Sinh", "Tan")},
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Identity": lambda x: x,
    "IsNaN": np.isnan,
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Softplus": lambda x: np.logaddexp(x, 0),
}


@family(*TVMS_UNARY, tvms=True, draws=2)
@family(*UNARY, draws=2)
def unary(d):
    # Opset 9 allowed the Erf of whole numbers, which has no meaning and is refused.
    x = d.tensor(d.shape(), np.float32 if (d.kind, d.opset) == ("Erf", 9) else None, edges=True)
    return Case([x], (TVMS_UNARY | UNARY)[d.kind](wide(x)))


@family("LeakyRelu", tvms=True)
@family("Celu", "Elu", "HardSigmoid", "Selu", "Shrink", "Swish", "ThresholdedRelu", draws=3)
def with_numbers(d):
    x = wide(given := d.tensor(d.shape(), edges=True))
    attributes = d.attributes(
        alpha=[0.1, 2.5], beta=[0.3], gamma=[1.5], lambd=[1.0, 2.5], bias=[0.75]
    )

    def a(name, default):
        return single(attributes.get(name, default))

    want = {
        "Celu": lambda: np.where(x < 0, a("alpha", 1) * np.expm1(x / a("alpha", 1)), x),
        "Elu": lambda: np.where(x < 0, a("alpha", 1) * np.expm1(x), x),
        "HardSigmoid": lambda: np.clip(a("alpha", 0.2) * x + a("beta", 0.5), 0, 1),
        "LeakyRelu": lambda: np.where(x < 0, a("alpha", 0.01) * x, x),
        "Selu": lambda: (
            a("gamma", 1.05070102) * np.where(x < 0, a("alpha", 1.67326319) * np.expm1(x), x)
        ),
        "Shrink": lambda: np.where(
            np.abs(x * 1.0) > a("lambd", 0.5), x - np.sign(x) * a("bias", 0), 0
        ),
        "Swish": lambda: x * sigmoid(a("alpha", 1) * x),
        "ThresholdedRelu": lambda: np.where(x > a("alpha", 1), x, 0),
    }[d.kind]
    if not is_float(d.dtype):
        x = given = d.tensor(x.shape)
    return Case([given], want().astype(x.dtype), attributes)


@family("Gelu")
def gelu(d):
    x, attributes = d.tensor(d.shape()), d.attributes(approximate=["none", "tanh", "tanh"])
    z = wide(x)
    smooth = np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))
    step = smooth if attributes.get("approximate") == "tanh" else erf(z / math.sqrt(2))
    return Case([x], z * (1 + step) / 2, attributes)


@family("IsInf")
def is_inf(d):
    x, a = (
        d.tensor(d.shape(), edges=True),
        d.attributes(detect_negative=[0, 1], detect_positive=[0, 1]),
    )
    signs = np.where(wide(x) < 0, a.get("detect_negative", 1), a.get("detect_positive", 1))
    return Case([x], np.isinf(wide(x)) & (signs == 1), a)


def operands(d, count=2, edges=True):
    shape = d.shape()
    shapes = [shape, *(d.broadcasting(shape) for _ in range(count - 1))]
    return [d.tensor(each, edges=edges) for each in shapes[:: d.choice(1, -1)]]


TVMS_BINARY = {
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}


@family(*TVMS_BINARY, tvms=True, draws=4)
@family("Equal")
def binary(d):
    given = operands(d)
    return Case(given, TVMS_BINARY.get(d.kind, np.equal)(*map(wide, given)))


@family("Where", tvms=True, typed_by=1)
def where(d):
    condition, *given = operands(d, 3)
    condition = d.tensor(condition.shape, bool)
    return Case([condition, *given], np.where(condition, *map(wide, given)), dtype=d.dtype)


@family("Max", "Mean", "Min", "Sum", draws=3)
def variadic(d):
    given = operands(d, d.integer(1, 3))
    given = given if d.opset >= 8 else [d.tensor(given[0].shape) for _ in given]
    total = reduce({"Max": np.maximum, "Min": np.minimum}.get(d.kind, np.add), map(wide, given))
    return Case(given, total / len(given) if d.kind == "Mean" else total)


@family("Div", "Mod", draws=10)
def division(d):
    a, b = operands(d)
    attributes = d.attributes(fmod=[0, 1])
    if is_float(d.dtype):
        attributes = {"fmod": 1} if d.kind == "Mod" and d.opset < 28 else attributes
        function = np.divide if d.kind == "Div" else np.fmod if attributes.get("fmod") else np.mod
        return Case([a, b], function(wide(a), wide(b)), attributes)
    b = np.where((b == 0) | ((b == -1) & (d.kind == "Div")), 7, b).astype(d.dtype)

    def exact(m, n):
        quotient = abs(m) // abs(n) * (1 if (m < 0) == (n < 0) else -1)
        return (
            quotient if d.kind == "Div" else m - n * quotient if attributes.get("fmod") else m % n
        )

    return Case([a, b], in_python(exact, d.dtype, a, b), attributes)


def in_python(function, dtype, *arrays):
    """In integers that cannot overflow."""
    arrays = np.broadcast_arrays(*arrays)
    results = [*map(function, *(x.ravel().tolist() for x in arrays))]
    return np.array(results, dtype).reshape(arrays[0].shape)


@family("Pow", draws=10)
def power(d):
    base, exponent = operands(d)
    if is_float(d.dtype):
        other = d.choice(d.dtype, np.float32, np.int64) if d.opset >= 12 else d.dtype
        exponent = d.tensor(exponent.shape, other)
        return Case([base, exponent], wide(base) ** exponent.astype(np.float64))
    base = d.tensor(base.shape)
    exponent = np.asarray(d.rng.integers(0, 20 if d.dtype == np.int64 else 9, exponent.shape))
    return Case([base, exponent], in_python(pow, d.dtype, base, exponent))


@family("BitShift")
def bit_shift(d):
    (x, count), attributes, bits = (
        operands(d),
        d.attributes(direction=["LEFT", "RIGHT"]),
        8 * d.dtype.itemsize,
    )

    def shifted(value, by):
        by = by if 0 <= by < bits else bits
        return (value << by if attributes["direction"] == "LEFT" else value >> by) % (1 << bits)

    return Case([x, count], in_python(shifted, f"uint{bits}", x, count).view(d.dtype), attributes)


@family("PRelu")
def prelu(d):
    x = d.tensor(d.shape(), edges=is_float(d.dtype))
    slope = d.tensor(d.broadcasting(x.shape))
    return Case([x, slope], np.where(wide(x) < 0, wide(x) * wide(slope), wide(x)))


@family("Clip")
def clip(d):
    x, bounds = (
        d.tensor(d.shape(), edges=True),
        [d.choice(None, d.tensor(()), d.tensor(())) for _ in "ab"],
    )
    attributes = d.attributes(min=[-1.0, 0.0], max=[0.5, 6.0])
    if d.opset < 11:
        bounds = [np.float64(attributes[k]) if k in attributes else None for k in ("min", "max")]
        x = d.tensor(x.shape)
    want = wide(x)
    for bound, limit in zip(bounds, (np.maximum, np.minimum), strict=True):
        want = want if bound is None else limit(want, wide(bound))
    return Case([x, *bounds] if d.opset >= 11 else [x], want, attributes)


@family("Cast", "CastLike", draws=30)
def cast(d):
    allowed = [dtype for dtype in DTYPES.values() if d.opset >= 13 or dtype.name != "bfloat16"]
    to = d.choice(*allowed)
    x = d.tensor(d.shape(), edges=True)
    if is_float(d.dtype) and to.kind in "iu":  # A value that does not fit is undefined.
        x = np.abs(d.tensor(x.shape)) if to.kind == "u" else d.tensor(x.shape)
    want = x.astype(np.float64) if is_float(to) else wide(x).astype(to)
    if is_float(to) and is_float(d.dtype):
        want = wide(x.astype(to))
    if d.kind == "CastLike":
        return Case([x, np.zeros(2, to)], want, dtype=to)
    return Case([x], want, {"to": helper.np_dtype_to_tensor_dtype(to)}, dtype=to)


@family("Dropout", draws=2)
def dropout(d):
    x = d.tensor(d.shape())
    # Before opset 10, the spec's text and its types disagree about the mask.
    return Case([x], [wide(x), np.ones(x.shape, bool)][: 1 + (d.opset >= 10)])


def parameters(d, x, quantized, scale_dtype):
    """A scale and a zero point, their attributes, and the two as they apply to each element."""
    axis = d.axis(x.ndim)
    kind = d.choice(
        "tensor", *["axis"] * (d.opset >= 13), *["block"] * (d.opset >= 21 and x.ndim > 1)
    )
    shape, attributes = (), {}
    if kind != "tensor":
        shape, attributes = (x.shape[axis],), {"axis": axis}
    if kind == "block":
        shape, attributes["block_size"] = list(x.shape), 2
        shape[axis] = -(-shape[axis] // 2)
    scale = np.asarray(d.rng.choice([0.25, 0.1, 1.0, 0.003], shape), scale_dtype)
    zero = d.tensor(shape, quantized) * quantized.type(quantized != np.int32)

    def spread(values):
        values = values.astype(np.float64)
        if kind == "block":
            return values.take(np.arange(x.shape[axis]) // 2, axis)
        return values.reshape(values.shape + (1,) * (x.ndim - 1 - axis % x.ndim) * values.ndim)

    return [scale, np.asarray(zero)], attributes, spread(scale), spread(zero)


@family("QuantizeLinear", draws=8)
def quantize(d):
    x = d.tensor(d.shape(1), edges=True)
    x = np.where(np.isnan(wide(x)), d.dtype.type(3), x) if is_float(d.dtype) else d.tensor(x.shape)
    to = np.dtype(d.choice("int8", "uint8", *["int16", "uint16"] * (d.opset >= 21)))
    precision = d.dtype if is_float(d.dtype) or 19 <= d.opset < 23 else np.dtype(np.float32)
    if not is_float(precision):
        x, precision = x.astype(np.float32), np.dtype(np.float32)
    given, attributes, scale, zero = parameters(d, x, to, precision)
    steps = np.rint(wide((x.astype(np.float64) / scale).astype(precision)))
    return Case(
        [x, *given], (steps + zero).clip(np.iinfo(to).min, np.iinfo(to).max).astype(to), attributes
    )


@family("DequantizeLinear", draws=8)
def dequantize(d):
    x, to = d.tensor(d.shape(1), edges=True), d.choice("float32", *["float16"] * (d.opset >= 19))
    given, attributes, scale, zero = parameters(d, x, d.dtype, to)
    return Case([x, *given], (x - zero) * scale, attributes, dtype=np.dtype(to))


@family("DynamicQuantizeLinear")
def dynamic_quantize(d):
    x = d.tensor(d.shape(1, may_be_empty=False))
    x = d.choice(x, np.abs(x), -np.abs(x), 0 * x)
    least = min(x.min(), 0)
    scale = np.float32((max(x.max(), 0) - least) / np.float32(255) or 1)
    zero = np.rint(-least / scale).astype(np.uint8)
    return Case([x], [(np.rint(x / scale) + zero).clip(0, 255).astype(np.uint8), wide(scale), zero])

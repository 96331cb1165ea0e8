"""A spec for each launch plan of each CUDA kernel."""

from tvm_passes.kernels.specs import (
    Array,
    Axis,
    Conv,
    Copy,
    Dense,
    Formula,
    GlobalPool,
    InstanceNorm,
    InstanceNormGrad,
    NumberTypes,
    Pool,
    Quantized,
    Source,
    Window,
)
from tvm_passes.kernels.specs.formula import Step

SPECS = {}
_FLOAT32 = NumberTypes.exact("float32", 1)


def residual(array):
    """`relu(result + operand)`."""
    d = array.dtype
    steps = Step("result", d), Step("operand", d), Step("add", d, (0, 1)), Step("relu", d, (2,))
    return Formula((array,), steps)


def _norms(name, x):
    vector, stats = Array(x.shape[1:2], x.dtype), Array(x.shape[:2], "float32")
    SPECS[f"norm-{name}"] = InstanceNorm(
        Source.of(x), vector, vector, 1e-5, residual(x), 1, "float32"
    )
    SPECS[f"gradient-{name}"] = InstanceNormGrad(x, vector, x, stats, stats)
    SPECS[f"global-{name}"] = GlobalPool(Source.of(x), "average", True, Formula.keeping(x.dtype))


for _dtype in "float32", "float16":
    for _last in False, True:
        _name, _keep = f"{_dtype}-{'last' if _last else 'plain'}", Formula.keeping(_dtype)
        for _side in 8, 16 if _last else 176, 512:
            _norms(f"{_name}-{_side}", Array((16, 64, _side, _side), _dtype, last=_last))
        _x = Array((32, 64, 112, 112), _dtype, last=_last)
        for _kind in "max", "average":
            _axes = (Axis(112, 56, 3, 2, 1, 1, 1),) * 2
            SPECS[f"{_kind}-{_name}"] = Pool(Source.of(_x), _kind, _axes, _keep)
        _vector = Array((64, 1, 1), "float32")
        _steps = (
            *(Step("operand", d, value=i) for i, d in enumerate([_dtype, "float32", "float32"])),
            Step("multiply", _dtype, (0, 1)),
            Step("add", _dtype, (3, 2)),
        )
        _source = Source(Formula((_x, _vector, _vector), _steps), _x.shape)
        SPECS[f"scale-shift-{_name}"] = Copy(_source, 1, _last)

for _name, _images, _groups in ("large", 32, 1), ("small", 1, 1), ("depthwise", 32, 128):
    _x = Array((_images, 128, 28, 28), "float32", last=True)
    _window = Window((3, 3), *[(1, 1)] * 4, (28, 28))
    SPECS[f"conv-{_name}"] = Conv(Source.of(_x), 128, _groups, _window, residual(_x), _FLOAT32)
SPECS["dense"] = Dense(
    Source.of(Array((1, 512), "float32")), 1000, Formula.keeping("float32"), _FLOAT32
)


def large_convolution(row):
    """For a row of the instruction table: 3x3, padded, and with a shortcut of the input's type."""
    (given, weights), summed = row.multiplied, row.summed
    x = Array((32, 256, 30, 30), given, last=True)
    steps = Step("result", summed), Step("operand", given), Step("cast", summed, (1,))
    epilogue = Formula((x,), (*steps, Step("add", summed, (0, 2)))).cast(given)
    window, types = (
        Window((3, 3), *[(1, 1)] * 4, (30, 30)),
        NumberTypes(row.multiplied, summed, weights),
    )
    quantized = Quantized(3, 31, 31, 0) if summed == "int32" else None
    return Conv(Source.of(x), 256, 1, window, epilogue, types, quantized=quantized)

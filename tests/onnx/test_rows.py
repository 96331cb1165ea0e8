"""Which ONNX models are proved to treat each row of a batch by itself.

A model is written in ONNX's text form, in which a literal such as `[0, -1]` or `1.5` may stand
for a constant. Whatever is proved is also run, whole and row by row, in ONNX Runtime.
"""

import ast
import io
import random
import re
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import numpy_helper, parser
from onnx_ir.passes.common import RemoveUnusedNodesPass

from tvm_passes.compare.net import resnet
from tvm_passes.onnx.program import OnnxProgram
from tvm_passes.onnx.read import read, signature_of
from tvm_passes.onnx.rows import why_rows_mix

LITERAL = re.compile(r"(?<![\w.])(\w+\[[\d,]*\]|\[[-\d., ]*\]|-?\d[\d.]*)")
ARGUMENTS = re.compile(r"\([^()]*\)")
BATCH = "s = Shape(x) n = Gather(s, [0]) "


def model_of(text, inputs="float[N,4,6] x", opset=18):
    """Its output is `y`. A literal such as `float32[4,6]` stands for random weights."""
    rng, weights = np.random.default_rng(0), []

    def named(literal):
        dtype, _, shape = literal[0].partition("[")
        if dtype[:1].isalpha():
            array = rng.uniform(1, 3, ast.literal_eval(f"[{shape}")).astype(dtype)
        else:
            array = np.array(ast.literal_eval(literal[0]))
            array = array.astype(np.float32) if array.dtype.kind == "f" else array
        weights.append(numpy_helper.from_array(array, f"w{len(weights)}"))
        return weights[-1].name

    body = ARGUMENTS.sub(lambda arguments: LITERAL.sub(named, arguments[0]), text)
    model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]> g ({inputs}) => (y) {{ {body} }}'
    )
    model.graph.initializer.extend(weights)
    return model


def reason(proto):
    """The inputs whose first size is open are the batched ones."""
    signature = signature_of(model := read(proto))
    batched = [port.name for port in signature.inputs if port.shape[:1] == (None,)]
    return why_rows_mix(model, signature, batched)


def session_of(proto):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def assert_rows_are_apart(proto):
    # ONNX Runtime would run a node that no output needs, which the importer does not.
    model = RemoveUnusedNodesPass()(read(proto)).model
    session, ports = session_of(ir.to_proto(model)), signature_of(model).inputs
    rng, batched = np.random.default_rng(0), {p.name for p in ports if p.shape[:1] == (None,)}
    feeds = {p.name: rng.uniform(0, 3, [n or 6 for n in p.shape]).astype(p.dtype) for p in ports}

    def run(rows):
        return session.run(None, {k: x[rows] if k in batched else x for k, x in feeds.items()})

    alone = [*zip(*(run(slice(i, i + 1)) for i in range(6)), strict=True)]
    for n in 2, 3, 4, 6:
        for whole, rows in zip(run(slice(n)), alone, strict=True):
            assert len(whole) == n
            want = np.concatenate(rows[:n])
            np.testing.assert_allclose(whole, want, rtol=1e-3, atol=1e-4, strict=True)


def joined(name, *parts):
    return f"{name} = Concat<axis=0>({', '.join(parts)}) "


def branch(condition):
    return (
        f"y = If({condition}) <then_branch = a () => (p) {{ p = Relu(x) }}, "
        "else_branch = b () => (q) { q = Softmax<axis=0>(x) }>"
    )


IMAGE, MATRIX = "float[N,4,6,6] x", "float[N,4] x"
LSTM = "LSTM<hidden_size=2>(t, float32[1,8,6], float32[1,8,2]"
PROVED = {
    "flatten": ("f = Flatten(x) y = Gemm<transB=1>(f, float32[3,24], float32[1,3])",),
    "reshape-infers-the-batch": ("y = Reshape(x, [-1, 24])",),
    "reshape-copies-the-batch": ("y = Reshape(x, [0, 2, -1])",),
    "reshape-by-shape": (BATCH + joined("to", "n", "[-1]") + "y = Reshape(x, to)",),
    "heads-in-the-batch": (
        BATCH
        + "m = Mul(n, [2]) "
        + joined("to", "m", "[2, 6]")
        + "h = Reshape(x, to) t = Transpose<perm=[0,2,1]>(h) a = MatMul(h, t) p = Softmax(a) "
        + "k = Div(m, [2]) "
        + joined("back", "k", "[-1]")
        + "y = Reshape(p, back)",
    ),
    "time-outside-the-batch": (
        "t = Transpose<perm=[1,0,2]>(x) f = Reshape(t, [-1, 6]) d = MatMul(f, float32[6,3]) "
        "u = Reshape(d, [4, -1, 3]) y = Transpose<perm=[1,0,2]>(u)",
    ),
    "class-token": (
        BATCH
        + joined("to", "n", "[-1, -1]")
        + "open = Equal(to, -1) all = Where(open, 1, to) c = Expand(float32[1,1,6], all) "
        + "y = Concat<axis=1>(c, x)",
    ),
    "tiled-token": (
        BATCH + joined("by", "n", "[1, 1]") + "c = Tile(float32[1,1,6], by) y = Add(c, x)",
    ),
    "lstm": (
        BATCH
        + joined("state", "[1]", "n", "[2]")
        + "h = ConstantOfShape(state) t = Transpose<perm=[1,0,2]>(x) "
        + f'o = {LSTM}, "", "", h, h) q = Squeeze(o, [1]) y = Transpose<perm=[1,0,2]>(q)',
    ),
    "last-state": (f"t = Transpose<perm=[1,0,2]>(x) o, h = {LSTM}) y = Squeeze(h, [0])",),
    "resize-by-sizes": (BATCH + joined("to", "n", "[4, 9]") + 'y = Resize(x, "", "", to)',),
    "resize-by-scales": ('y = Resize(x, "", [1.0, 1.0, 2.0])',),
    "whole-slice": ("y = Slice(x, [0, 1], [2147483647, 3])",),
    "slice-to-the-batch-size": (BATCH + "y = Slice(x, [0], n)",),
    "other-size-as-a-number": (
        "s = Shape(x) f = Cast<to=1>(s) w = Gather(f, 2) r = Sqrt(w) y = Div(x, r)",
    ),
    "branch-on-another-size": ("s = Shape(x) c = Gather(s, 1) k = Equal(c, 4) " + branch("k"),),
    "sequence": ("q = SplitToSequence<axis=2>(x, 4) y = SequenceAt(q, -1)",),
    "einsum": ('y = Einsum<equation="...ik,...jk->...ij">(x, x)',),
    "attention": ("y = Attention(x, x, x, float32[6,6])", IMAGE, 23),
    "old-softmax": ("y = Softmax(x)", IMAGE, 11),
    "group-norm": ("y = GroupNormalization<num_groups=2>(x, float32[4], float32[4])", IMAGE, 21),
    "unused-indices": ("y, i = MaxPool<kernel_shape=[2]>(x)",),
    "embedding": ("y = Gather(float32[5,3], x)", "int64[N,2] x"),
    "two-batched-inputs": ("y = Add(x, z)", "float[N,4] x, float[M,1] z"),
    "whole-input": ("m = Softmax<axis=0>(z) y = MatMul(x, m)", "float[N,4] x, float[4,2] z"),
    "tensorflow": (
        "t = Transpose<perm=[0,3,1,2]>(x) c = Conv(t, float32[5,6,3,3]) "
        "u = Transpose<perm=[0,2,3,1]>(c) s = Shape(u) i = Cast<to=6>(s) h = Slice(i, [0], [1]) "
        "n = Cast<to=7>(h) m = ReduceMean(u, [1, 2]) f = Reshape(m, [-1, 5]) "
        + joined("to", "n", "[1, 1, 5]")
        + "g = Reshape(f, to) y = Mul(u, g)",
        IMAGE,
    ),
    "qdq": (
        "q = QuantizeLinear(x, float32[4], int8[4]) d = DequantizeLinear(q, 0.5) "
        "w = DequantizeLinear<axis=0>(int8[2,4,3], float32[2]) y = Conv(d, w)",
    ),
    # In these three, ONNX's inference gives the middle tensor another size than runtimes do.
    "ceil-mode": (
        "p = MaxPool<kernel_shape=[1], strides=[2], ceil_mode=1>(x) y = Reshape(p, [-1, 12])",
    ),
    "inexact-scale": ('r = Resize(x, "", [1.0, 0.7]) y = Reshape(r, [-1, 7])', "float[N,10] x"),
    "same-padding": (
        'c = ConvTranspose<strides=[2], output_padding=[1], auto_pad="SAME_UPPER">'
        "(x, float32[4,1,3]) y = Reshape(c, [-1, 12])",
    ),
}

ALONG, SIZE = "works along the batch", "computes with the batch size"
REDUCES, NORMALIZES = "reduces over the batch", "normalizes over the batch"
FIXED, PAIRS = "combines the batch with a fixed number of rows", "combines each row with other rows"
UNKNOWN, PART = "is not known to keep rows apart", "takes a part of the batch"
OUTPUT = "output 'y' does not have the batch as its first axis"
STATISTICS = ", ".join(["float32[4]"] * 4)
DECLINED = {
    "mean": (f"ReduceMean 'm' {REDUCES}", "m = ReduceMean(x, [-3]) y = Sub(x, m)"),
    "sum-of-all": (f"ReduceSum 'm' {REDUCES}", "m = ReduceSum(x) y = Div(x, m)"),
    "argmax": (f"ArgMax 'y' {REDUCES}", "y = ArgMax(x)"),
    "divide-by-n": (f"Div 'y' {SIZE}", BATCH + "f = Cast<to=1>(n) y = Div(x, f)"),
    "divide-by-size": (f"Div 'y' {SIZE}", "n = Size(x) f = Cast<to=1>(n) y = Div(x, f)"),
    "first-eight": (f"Slice 'y' {PART}", "y = Slice(x, [0], [8])"),
    "flip": (f"Slice 'y' {PART}", "y = Slice(x, [-1], [-9223372036854775807], [0], [-1])"),
    "old-slice": (f"Slice 'y' {PART}", "y = Slice<starts=[0], ends=[8]>(x)", IMAGE, 9),
    "n-columns": (f"Slice 'y' {SIZE}", BATCH + "y = Slice(x, [0], n, [1])"),
    "gather": ("Gather 'y' picks rows of the batch", "y = Gather(x, [0])"),
    "softmax": (f"Softmax 'y' {NORMALIZES}", "y = Softmax<axis=-3>(x)"),
    "old-softmax": (
        f"Softmax 'p' {NORMALIZES}",
        "t = Transpose(x) p = Softmax<axis=0>(t) y = Transpose(p)",
        MATRIX,
        11,
    ),
    "layer-norm": (
        f"LayerNormalization 'y' {NORMALIZES}",
        "y = LayerNormalization<axis=0>(x, 1.0)",
    ),
    "variance-norm": (
        f"MeanVarianceNormalization 'y' {NORMALIZES}",
        "y = MeanVarianceNormalization(x)",
        IMAGE,
    ),
    "top-k": (f"TopK 'y' {ALONG}", "y, i = TopK<axis=0>(x, [1])"),
    "cumsum": (f"CumSum 'y' {ALONG}", "y = CumSum(x, 0)"),
    "triangle": (f"Trilu 'y' {ALONG}", "y = Trilu(x)", MATRIX),
    "shift": ("Pad 'y' pads the batch", "y = Pad(x, [1, 0, 0, -1, 0, 0])"),
    "pad-by-axes": ("Pad 'y' pads the batch", 'y = Pad(x, [0, 0, 0, 1], "", [1, -3])'),
    "resize": ("Resize 'y' resizes the batch", 'y = Resize(x, "", [1.5, 1.0, 1.0])'),
    "resize-to-one-row": ("Resize 'y' resizes the batch", 'y = Resize(x, "", "", [1, 4, 9])'),
    "tile": ("Tile 'y' repeats the batch", "y = Tile(x, [2, 1, 1])"),
    "concat": (f"Concat 'y' {ALONG}", "y = Concat<axis=0>(x, x)"),
    "concat-one-row": (f"Concat 'y' {FIXED}", "y = Concat<axis=1>(x, float32[1,1,6])"),
    "split": (f"Split 'y' {ALONG}", "y, z = Split<num_outputs=2>(x)"),
    "training": (
        "BatchNormalization 'y' is in training mode, and takes its statistics from the batch",
        f"y, m, v = BatchNormalization<training_mode=1>(x, {STATISTICS})",
    ),
    "dropout": (
        "Dropout 'd' is in training mode, and draws random numbers",
        "d = Dropout(float32[6], 0.5, bool[]) y = Add(x, d)",
    ),
    "pool-indices": (
        "MaxPool 'p' has a second output that depends on a row's place in the batch",
        "p, y = MaxPool<kernel_shape=[2]>(x)",
    ),
    "batch-as-channels": (
        f"GlobalMaxPool 'y' {ALONG}",
        "t = Transpose(x) y = GlobalMaxPool(t)",
    ),
    "batch-as-weights": (
        "Conv 'y' takes its weights or its options from the batch",
        "y = Conv(x, x)",
    ),
    "batch-as-time": ("LSTM 'y' runs along the batch", f"t = Identity(x) y = {LSTM})"),
    "one-first-state": (
        f"LSTM 'y' {FIXED}",
        f't = Transpose<perm=[1,0,2]>(x) y = {LSTM}, "", "", float32[1,1,2])',
    ),
    "dynamic-range": (f"DynamicQuantizeLinear 'y' {UNKNOWN}", "y, s, z = DynamicQuantizeLinear(x)"),
    "scale-by-row": (
        "QuantizeLinear 'y' has a scale for each row of the batch",
        "y = QuantizeLinear<axis=0>(x, float32[2])",
    ),
    "two-constant-rows": (f"Add 'y' {FIXED}", "y = Add(x, float32[2,1,1])"),
    "outer-sum": (f"Add 'y' {PAIRS}", "c = Unsqueeze(x, [1]) y = Add(x, c)", "float[N] x"),
    "gram": (f"MatMul 'y' {PAIRS}", "t = Transpose(x) y = MatMul(x, t)", MATRIX),
    "gram-by-gemm": (f"Gemm 'y' {PAIRS}", "y = Gemm<transB=1>(x, x)", MATRIX),
    "covariance": (f"Gemm 'y' {REDUCES}", "y = Gemm<transA=1>(x, x)", MATRIX),
    "rows-in-two-orders": (
        f"Add 'y' {PAIRS}",
        "t = Transpose(x) a = Reshape(x, [-1]) b = Reshape(t, [-1]) y = Add(a, b)",
    ),
    "squeeze": ("Squeeze 'y' names no axes, and so drops a batch of one", "y = Squeeze(x)"),
    "squeeze-the-batch": ("Squeeze 'y' fixes the batch size", "y = Squeeze(x, [0])"),
    "literal-batch": ("Reshape 'y' fixes the batch size", "y = Reshape(x, [1, 24])"),
    "batch-in-the-rest": (OUTPUT, "y = Reshape(x, [1, -1])"),
    "pairs-of-rows": ("Reshape 'y' cuts across rows", "y = Reshape(x, [-1, 48])"),
    "reshape-as-transpose": ("Reshape 'y' cuts across rows", "y = Reshape(x, [24, -1])"),
    "untransposed": ("Reshape 'y' cuts across rows", "t = Transpose(x) y = Reshape(t, [-1, 24])"),
    "several-rows-each": (OUTPUT, "y = Reshape(x, [-1, 6])"),
    "transposed": (OUTPUT, "y = Transpose(x)"),
    "constant-output": (OUTPUT, "y = Relu(float32[1,4])"),
    "shape-output": (OUTPUT, "y = Shape<end=1>(x)"),
    "n-by-n": (
        "ConstantOfShape 'y' puts the batch on two axes",
        BATCH + joined("to", "n", "n") + "y = ConstantOfShape(to)",
    ),
    "n-plus-one": (f"ConstantOfShape 'y' {SIZE}", BATCH + "m = Add(n, [1]) y = ConstantOfShape(m)"),
    "at-most-eight": (f"Min 'm' {SIZE}", BATCH + "m = Min(n, [8]) y = ConstantOfShape(m)"),
    "if-one": ("If 'y' branches on the batch size", BATCH + "k = Equal(n, 1) " + branch("k")),
    "if-few": ("If 'y' branches on the batch size", BATCH + "k = Less(n, 1000) " + branch("k")),
    "if-data": ("If 'y' branches on the data", branch("k"), "float[N,4] x, bool k"),
    "in-a-branch": (f"Softmax 'q' {NORMALIZES}", "k = Equal(1, 2) " + branch("k")),
    "range": (f"Range 'y' {SIZE}", "s = Shape(x) n = Gather(s, 0) y = Range(0, n, 1)"),
    "noise": (f"RandomNormal 'r' {UNKNOWN}", "r = RandomNormal<shape=[6]>() y = Add(x, r)"),
    "non-zero": (f"NonZero 'y' {UNKNOWN}", "y = NonZero(x)"),
    "suppression": (f"NonMaxSuppression 'y' {UNKNOWN}", "y = NonMaxSuppression(x, x)"),
    "shape-from-data": (
        "Reshape 'y' has a shape or an option that depends on the data",
        "y = Reshape(x, to)",
        "float[N,4] x, int64[2] to",
    ),
    "other-domain": (f"Relu 'y' {UNKNOWN}", "y = custom.Relu(x)"),
    "invalid": ("Softmax 'y' is not understood for these inputs", "y = Softmax<axis=7>(x)"),
}


@pytest.mark.parametrize("case", PROVED)
def test_proved(case):
    model = model_of(*PROVED[case])
    assert reason(model) is None
    assert_rows_are_apart(model)


@pytest.mark.parametrize("case", DECLINED)
def test_declined(case):
    why, *source = DECLINED[case]
    assert reason(model_of(*source)) == why


def test_declared_shapes_are_not_believed():
    model = model_of("y = Reshape(x, [-1, 6])")
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, ["N", 6]))
    assert reason(model) == OUTPUT


def test_a_program_in_operator_form():
    s = "0.5, uint8[]"
    text = f"q = QuantizeLinear(x, {s}) y = QLinearConv(q, {s}, uint8[2,4,3], {s}, {s})"
    program = OnnxProgram(model_of(text))
    assert program.why_rows_mix(program.signature, ["x"]) is None


def test_a_program_is_left_as_it_was():
    program = OnnxProgram(resnet((1, 1)))
    before, (image,) = ir.to_proto(program._model), program.signature.inputs
    signature = replace(program.signature, inputs=(replace(image, shape=(None, 3, 224, 224)),))
    assert program.why_rows_mix(signature, ["image"]) is None
    assert ir.to_proto(program._model) == before


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", ["torchscript", "program"])
def test_an_export_from_pytorch(exporter):
    import torch

    from tvm_passes.torch import to_onnx

    nn = torch.nn

    class Hybrid(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4))
            self.token = nn.Parameter(torch.randn(1, 1, 4))
            self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

        def forward(self, x):
            x = self.stem(x)
            n, c, h, w = x.shape
            x = x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, -1, h, w)
            x = nn.functional.interpolate(torch.cat(x.chunk(2, 1)[::-1], 1), size=(3, 3))
            x = torch.cat([self.token.expand(n, -1, -1), x.flatten(2).transpose(1, 2)], 1)
            return self.attention(x, x, x)[0][:, 0]

    torch.manual_seed(0)
    module, x = Hybrid().eval(), torch.randn(2, 3, 4, 4)
    if exporter == "program":
        axes = [{0: torch.export.Dim("n")}]
        model = to_onnx(torch.export.export(module, (x,), dynamic_shapes=axes))
        for node in model.graph.node:
            node.name = ""  # One module's nodes share a name, which ONNX Runtime refuses.
    else:
        file, axes = io.BytesIO(), {"x": [0]}
        torch.onnx.export(module, (x,), file, input_names=["x"], dynamic_axes=axes, dynamo=False)
        model = onnx.load_from_string(file.getvalue())
    assert reason(model) is None
    assert_rows_are_apart(model)


def random_step(draw, x, other, rank, y):
    """Nodes that make `y` from `x` and perhaps `other`, with no regard for the batch."""
    axis, size = draw.randrange(-rank, rank), lambda: draw.choice([1, 1, 2, 3, 4, 6])
    order = draw.sample(range(rank), rank)

    def vector(usual, odd):
        return [odd if i == axis % rank else usual for i in range(rank)]

    def shape(count, choices):
        """Literal sizes, and one that is computed from a size of `other`."""
        parts = [f"[{draw.choice(choices)}]" for _ in range(count)]
        parts[draw.randrange(count)] = f"{y}m"
        op = draw.choice(["Mul", "Mul", "Mul", "Div", "Add", "Sub"])
        return (
            f"{y}s = Shape({other}) {y}n = Gather({y}s, [{draw.choice([0, 0, 1, -1])}]) "
            f"{y}m = {op}({y}n, [{draw.choice([1, 1, 2])}]) " + joined(f"{y}to", *parts)
        )

    weights = f"float32[{','.join(str(size()) for _ in range(draw.randint(1, rank)))}]"
    operand, keeps = draw.choice([other, weights]), f"keepdims={draw.randrange(2)}"
    target = draw.sample([-1, draw.choice([0, size()]), size()], draw.randint(1, 3))
    end = draw.choice([1, 2, -1, 2**62])
    return draw.choice(
        [
            *[f"{y} = Transpose<perm={order}>({x})", f"{y} = Reshape({x}, {target})"] * 3,
            *[shape(draw.randint(1, 3), [-1, -1, 0, 2]) + f"{y} = Reshape({x}, {y}to)"] * 3,
            shape(rank, [1, 1, 2]) + f"{y} = Expand({draw.choice([x, weights])}, {y}to)",
            shape(rank, [1, 1, 2]) + f"{y} = Tile({draw.choice([x, weights])}, {y}to)",
            shape(1, [1]) + f"{y} = Slice({x}, [0], {y}to, [{axis}])",
            shape(rank, [2, 4]) + f'{y} = Resize({x}, "", "", {y}to)',
            f"{y} = Flatten<axis={axis}>({x})",
            f"{y} = Unsqueeze({x}, [{axis}])",
            f"{y} = Squeeze({x}{draw.choice(['', f', [{axis}]'])})",
            f"{y} = Add({x}, {operand})",
            f"{y} = MatMul({x}, {operand})",
            f"{y} = MatMul({operand}, {x})",
            f"{y} = Gemm<transA={draw.randrange(2)}, transB={draw.randrange(2)}>({x}, {operand})",
            f"{y} = Concat<axis={axis}>({x}, {operand})",
            f"{y} = Softmax<axis={axis}>({x})",
            f"{y} = LayerNormalization<axis={axis}>({x}, float32[1])",
            f"{y} = ReduceMax<{keeps}>({x}, [{axis}])",
            f"{y} = CumSum({x}, {axis})",
            f"{y} = Trilu({x})",
            f"{y}, {y}i = TopK<axis={axis}>({x}, [1])",
            f"{y} = Gather<axis={axis}>({x}, {draw.choice([0, [0], [0, -1]])})",
            f"{y} = Slice({x}, [{draw.randrange(2)}], [{end}], [{axis}], [{draw.choice([1, 2])}])",
            f"{y} = Pad({x}, {vector(0, 1) + vector(0, draw.choice([0, -1]))})",
            f"{y} = Tile({x}, {vector(1, 2)})",
            f'{y} = Resize({x}, "", {vector(1.0, 1.5)})',
            f"{y} = GlobalAveragePool({x})",
        ]
    )


def random_models(seed):
    """Ever longer ones, each of which runs on a batch of one, and ends with each axis first."""
    draw, text, names, rank = random.Random(seed), "", ["x"], 3
    inputs, opset = "float[N,2,6] x", draw.choice([12, 18, 18, 18])
    for i in range(12):
        longer = f"{text} {random_step(draw, names[-1], draw.choice(names), rank, f'v{i}')} "
        try:
            session = session_of(model_of(longer + f"y = Identity(v{i})", inputs, opset))
            (y,) = session.run(None, {"x": np.ones((1, 2, 6), np.float32)})
        except Exception:
            continue
        if not (y.ndim and 0 < y.size < 1000):
            continue
        text, rank = longer, y.ndim
        names.append(f"v{i}")
        for axis in (axis for axis in range(rank) if y.shape[axis] == 1):
            order = [axis, *(other for other in range(rank) if other != axis)]
            yield model_of(text + f"y = Transpose<perm={order}>(v{i})", inputs, opset)


def test_what_is_proved_of_random_models_is_true():
    models = [model for seed in range(100) for model in random_models(seed)]
    proved = [model for model in models if reason(model) is None]
    for model in proved:
        assert_rows_are_apart(model)
    assert 50 < len(proved) < len(models) - 50

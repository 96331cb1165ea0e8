"""Which Relax functions are proved to treat each row of a batch by itself."""

import numpy as np
import pytest
import tvm
from tvm import relax

from tests.support import const, function_of
from tvm_passes.relax.program import RelaxProgram
from tvm_passes.signature import Input, Signature

op, nn = relax.op, relax.op.nn
N, M, H = (tvm.tirx.Var(name, "int64") for name in "nmh")


def ones(*shape, dtype=np.float32):
    return const(np.ones(shape, dtype))


def tensor(*shape):
    return relax.TensorType(shape, "float32")


def reason(build, given=None, **params):
    """`given` has shapes for the signature. The inputs whose first size is open are batched."""
    program = RelaxProgram(function_of(build, **(params or {"x": tensor(N, 4, 6, 6)})))
    shapes = {port.name: port.shape for port in program.signature.inputs} | (given or {})
    ports = tuple(Input(name, "float32", shape) for name, shape in shapes.items())
    batched = [name for name, shape in shapes.items() if shape[0] is None]
    return program.why_rows_mix(Signature(ports, program.signature.outputs), batched)


def batch_norm(x, training=False):
    return nn.batch_norm(x, *[ones(4)] * 4, axis=1, training=training)[0]


def classifier(x):
    y = nn.relu(batch_norm(nn.conv2d(x, ones(4, 4, 3, 3), padding=1)))
    y = nn.max_pool2d(op.concat([x, op.add(x, y)], 1), 2, 2)
    y = relax.BlockBuilder.current().emit(nn.adaptive_avg_pool2d(y, 1))
    y = op.reshape(y, (-1, 8))
    return nn.softmax(op.linear(y, ones(5, 8), ones(5)))


def channels_last(x):
    y = op.permute_dims(x, [0, 2, 3, 1])
    y = nn.conv2d(y, ones(1, 1, 4, 4), data_layout="NHWC", kernel_layout="HWIO")
    return nn.layer_norm(y, ones(4), ones(4), [-1])


def attention(x):
    y = op.reshape(x, (N, 4, 36))
    return op.matmul(nn.softmax(op.matmul(y, op.permute_dims(y, [0, 2, 1]))), y)


def flat(x):
    return op.reshape(x, (N, 144))


def quantized(x):
    q = op.quantize(x, relax.const(0.5), relax.const(0, "int8"), 0)
    return op.dequantize(q, ones(4), ones(4, dtype=np.int8), 1)


PROVED = {
    "classifier": classifier,
    "channels-last": channels_last,
    "attention": attention,
    "gate": lambda x: op.multiply(x, op.sigmoid(op.mean(x, [2, 3], keepdims=True))),
    "one-row": lambda x: op.clip(op.add(x, ones(1, 4, 1, 1)), 0, 6),
    "pad": lambda x: nn.pad(x, [0, 0, 0, 0, 1, 1, 1, 1], "reflect"),
    "instance-norm": lambda x: nn.instance_norm(x, ones(4), ones(4), 1, [2, 3]),
    "group-norm": lambda x: nn.group_norm(x, ones(4), ones(4), 2, 1, [2, 3]),
    "upsample": lambda x: op.image.resize2d(nn.conv2d_transpose(x, ones(4, 2, 2, 2)), (9, 9)),
    "split": lambda x: op.split(x, 2, 1),
    "slice": lambda x: op.strided_slice(op.take(x, ones(2, dtype=np.int64), 1), [2], [1], [3]),
    "class-token": lambda x: op.concat([op.broadcast_to(ones(1, 3), (N, 3)), flat(x)], 1),
    "int8": quantized,
    "like": lambda x: op.add(op.zeros_like(x), op.ones_like(x)),
}
ALONG, REDUCES = "works along the batch", "reduces over the batch"
MOVED = "does not keep the batch as the first axis"
DECLINED = {
    "mean": (lambda x: op.mean(x, [-4], keepdims=True), "mean", REDUCES),
    "sum-of-all": (lambda x: op.add(x, op.sum(x)), "sum", REDUCES),
    "training": (lambda x: batch_norm(x, training=True), "batch_norm", REDUCES),
    "softmax": (lambda x: nn.softmax(x, 0), "softmax", ALONG),
    "slice": (lambda x: op.strided_slice(x, [0], [0], [8]), "strided_slice", ALONG),
    "concat": (lambda x: op.concat([x, x]), "concat", ALONG),
    "shift": (lambda x: nn.pad(x, [1, -1, 0, 0, 0, 0, 0, 0]), "pad", ALONG),
    "window": (lambda x: nn.max_pool2d(x, 3, padding=1, layout="HWNC"), "max_pool2d", ALONG),
    "flip": (lambda x: op.flip(x, 0), "flip", "is not known to keep rows apart"),
    "transpose": (lambda x: op.permute_dims(x), "permute_dims", MOVED),
    "reshape": (lambda x: op.reshape(x, (144, N)), "reshape", MOVED),
    "squeeze": (lambda x: op.squeeze(x), "squeeze", MOVED),
    "fixed-rows": (lambda x: op.add(x, ones(2, 4, 6, 6)), "add", "a fixed number of rows"),
    "outer": (lambda x: op.add(op.sum(x, [1, 2, 3]), op.sum(flat(x), [1], True)), "add", "other"),
    "sum-by-matmul": (lambda x: op.matmul(ones(1, 2), flat(x)), "matmul", REDUCES),
    "size-as-option": (lambda x: op.clip(x, 0, N), "clip", "takes an option from it"),
    "constant": (lambda x: relax.Tuple([x, ones(1, 4)]), "output 'output_1'", "its first axis"),
}


@pytest.mark.parametrize("case", PROVED)
def test_proved(case):
    assert reason(PROVED[case]) is None


@pytest.mark.parametrize("case", DECLINED)
def test_declined(case):
    build, culprit, why = DECLINED[case]
    found = reason(build)
    assert found.startswith(f"{culprit} ")
    assert why in found


def test_the_signature_fixes_the_other_variables():
    assert reason(classifier, {"x": (None, 4, 6, 6)}, x=tensor(N, 4, H, H)) is None


def test_batched_inputs_have_one_size_whatever_their_variables():
    def joined(x, y):
        return relax.Tuple([nn.relu(x), nn.relu(y)])

    assert reason(joined, x=tensor(N, 4), y=tensor(M, 4)) is None


def test_an_input_that_is_not_batched_goes_whole():
    assert reason(lambda x, w: op.matmul(x, w), x=tensor(N, 4), w=tensor(4, 3)) is None


def test_a_variable_cannot_be_both_the_batch_and_fixed():
    found = reason(lambda x: nn.relu(x), {"x": (None, 3)}, x=tensor(N, N))
    assert found == "dimension 'n' of input 'x' is tied to another"

import pytest
import tvm

from tvm_passes.sizes import size_in_bytes


@pytest.mark.parametrize(
    "dtype",
    [
        "bool",
        "int4",
        "uint8",
        "int64",
        "bfloat16",
        "float32",
        "float32x8",
        "float8_e4m3fn",
        "float8_e5m2x4",
        "float4_e2m1fn",
        "boolx4",
    ],
)
def test_a_size_is_that_of_tvms_own_type(dtype):
    kind = tvm.DataType(dtype)
    assert size_in_bytes((3, 5), kind) == 15 * -(-kind.bits * kind.lanes // 8)

"""Resize against the evaluator that is part of the ONNX specification, in float64."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tvm_passes
from tests.support import assert_close, inputs_for
from tvm_passes.compare.net import Net


@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
        {"mode": "nearest", "nearest_mode": "ceil", "coordinate_transformation_mode": "asymmetric"},
        {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
        {"mode": "linear", "coordinate_transformation_mode": "half_pixel_symmetric"},
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
        {"mode": "cubic", "antialias": 1},
        {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"},
    ],
    ids=lambda attributes: "-".join(map(str, attributes.values())),
)
@pytest.mark.parametrize("given", ["scales", "sizes", "aspect"])
def test_resize(attributes, given):
    def model(dtype):
        net = Net(dtype=dtype)
        inputs = [net.input(1, 2, 7, 9), net.constant([0.1, 0.3, 0.8, 1.2], np.float32)]
        if given == "scales":
            inputs += [net.constant([1.625, 0.625], np.float32)]
        else:
            inputs += [None, net.constant([14, 4], np.int64)]
        policy = "not_smaller" if given == "aspect" else "stretch"
        return net.model(
            net.op("Resize", *inputs, axes=[2, 3], keep_aspect_ratio_policy=policy, **attributes)
        )

    (x,) = inputs_for(model(np.float32)).values()
    (want,) = ReferenceEvaluator(model(np.float64)).run(None, {"input1": x.astype(np.float64)})
    assert_close(tvm_passes.compile(model(np.float32)).run({"input1": x})[0], want)


def test_upsample_of_opset_9():
    net = Net(opset=9)
    model = net.model(
        net.op("Upsample", net.input(1, 1, 1, 2), net.constant([1, 1, 1, 2]), mode="linear")
    )
    (y,) = tvm_passes.compile(model).run({"input1": np.float32([[[[0, 4]]]])})
    assert y.ravel().tolist() == [0, 2, 4, 4]

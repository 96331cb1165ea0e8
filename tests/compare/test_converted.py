from copy import deepcopy
from importlib.util import find_spec
from unittest import mock

import onnx
import pytest

from tests import reference
from tests.support import assert_close, inputs_for
from tvm_passes import Error
from tvm_passes.compare import converted
from tvm_passes.compare.net import Net


def saved(folder, batch=1, external=False):
    net = Net(opset=17)
    x = net.relu(net.batch_norm(net.conv(net.input(batch, 3, 9, 11), 8, 3)))
    model = onnx.shape_inference.infer_shapes(net.model(x, net.classifier(x, 5)))
    path = folder / "a model.onnx"
    onnx.save(deepcopy(model), path, save_as_external_data=external, size_threshold=64)
    return path, model, inputs_for(model)


@pytest.mark.parametrize(("package", "peer"), [("ncnn", converted.ncnn), ("MNN", converted.mnn)])
@pytest.mark.parametrize("external", [False, True])
def test_a_peer_computes_in_float32_and_prints_nothing(package, peer, external, tmp_path, capfd):
    if not find_spec(package):
        pytest.skip(f"{package} is not installed")
    path, model, inputs = saved(tmp_path, external=external)
    outputs = peer(path, 1, inputs)(inputs)
    for got, want in zip(outputs, reference.evaluate(model, inputs), strict=True):
        assert_close(got, want)
    assert not capfd.readouterr().out


def test_ncnn_declines_a_batch(tmp_path):
    path, _, inputs = saved(tmp_path, batch=2)
    with pytest.raises(Error, match="batch of one"):
        converted.ncnn(path, 1, inputs)


def test_a_model_that_mnn_returns_nothing_for_is_an_error(tmp_path):
    if not find_spec("MNN"):
        pytest.skip("MNN is not installed")
    path, _, inputs = saved(tmp_path)
    with mock.patch("MNN.nn.load_module_from_file", return_value=mock.Mock(forward=lambda _: [])):
        run = converted.mnn(path, 1, inputs)
    with pytest.raises(Error, match="MNN cannot run"):
        run(inputs)

"""`torch.export` programs, against torch itself in float64. A missing torch is a failure."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import tvm_passes
from tests.reference import interpreter, windows
from tests.support import assert_close, kernels

MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def trained(*layers):
    torch.manual_seed(0)
    model = nn.Sequential(*layers).eval()
    for layer in model.modules():
        if "Norm" in type(layer).__name__:
            for name, value in layer.state_dict().items():
                if value.is_floating_point():
                    value.uniform_(0.5 if name in ("running_var", "weight") else -1, 1.5)
    return model


def check(model, *shape, dtype=torch.float32, decomposed=False):
    x, model = torch.randn(shape, generator=torch.Generator().manual_seed(1)), model.to(dtype)
    program = torch.export.export(model, (x := x.to(dtype),))
    compiled = tvm_passes.compile(program.run_decompositions() if decomposed else program)
    (y,) = compiled.run({"input": x.numpy()})
    assert y.dtype == x.numpy().dtype
    assert_close(y, copy.deepcopy(model).double()(x.double()).detach().numpy())
    return compiled


def fates(compiled):
    return [(r.name, r.action, r.into) for r in compiled.report.batch_norms]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("affine", [False, True])
def test_conv1d_and_batch_norm(mode, bias, affine):
    conv = nn.Conv1d(4, 6, 3, padding=2, dilation=2, bias=bias, padding_mode=mode)
    model = trained(conv, nn.BatchNorm1d(6, affine=affine))
    x = np.random.default_rng(0).normal(size=(2, 4, 9)).astype(np.float32)
    compiled = tvm_passes.compile(torch.export.export(model, (torch.from_numpy(x),)))
    assert fates(compiled) == [("1", "folded", ("0",))]
    assert kernels(compiled) == ["conv", "relayout"]

    p = {name: value.double().numpy() for name, value in model.state_dict().items()}
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (2, 2)], MODES[mode])
    y = windows.conv(padded, p["0.weight"], p.get("0.bias", np.zeros(6)), dilations=[2])
    gamma, beta = p.get("1.weight", np.ones(6)), p.get("1.bias", np.zeros(6))
    want = interpreter.batch_norm(y, gamma, beta, p["1.running_mean"], p["1.running_var"])
    assert_close(compiled.run({"input": x})[0], want)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rank", [2, 3])
def test_a_batch_norm_goes_forward_unless_the_padding_is_zeros(mode, rank):
    conv = getattr(nn, f"Conv{rank}d")(4, 6, 3, padding=1, groups=2, padding_mode=mode)
    compiled = check(trained(getattr(nn, f"BatchNorm{rank}d")(4), conv), 2, 4, *[5] * rank)
    assert fates(compiled) == [("0", "lowered", ()) if mode == "zeros" else ("0", "folded", ("1",))]


@pytest.mark.parametrize(
    ("layer", "shape", "kernel"),
    [
        (nn.Conv2d(4, 4, (2, 3), padding="same", dilation=(1, 2)), (1, 4, 6, 7), "conv"),
        (nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2), (2, 4, 5), None),
        (nn.ConvTranspose3d(4, 3, 2, 2), (1, 4, 2, 3, 2), "conv"),
        (nn.Conv1d(4, 3, 2), (4, 7), "conv"),
        (nn.Linear(5, 3), (2, 4, 5), "dense"),
        (nn.InstanceNorm1d(4), (2, 4, 9), "instance_norm"),
        (nn.InstanceNorm2d(4, 0.1, affine=True), (2, 4, 5, 3), "instance_norm"),
        (nn.InstanceNorm3d(4, affine=True, track_running_stats=True), (2, 4, 2, 3, 2), None),
        (nn.GroupNorm(2, 4, affine=False), (2, 4, 5, 3), "instance_norm"),
        (nn.BatchNorm2d(4, track_running_stats=False), (2, 4, 5, 3), None),
        (nn.MaxPool1d(3, 2, 1, dilation=2, ceil_mode=True), (2, 4, 12), "max_pool"),
        (nn.MaxPool2d(2, 2, 1, ceil_mode=True), (4, 5, 7), "max_pool"),
        (nn.MaxPool3d((1, 2, 3)), (1, 2, 4, 4, 7), "max_pool"),
        (nn.AvgPool1d(3, 2, 1, ceil_mode=True), (2, 4, 10), "average_pool"),
        (nn.AvgPool2d(3, 2, 1, count_include_pad=False), (2, 4, 6, 7), "average_pool"),
        (nn.AvgPool3d(2, padding=1, divisor_override=3), (1, 2, 4, 4, 5), "average_pool"),
        (nn.AdaptiveAvgPool1d(1), (2, 4, 9), "global_average_pool"),
        (nn.AdaptiveAvgPool2d((2, None)), (2, 4, 6, 5), "average_pool"),
        (nn.AdaptiveAvgPool2d((4, 3)), (2, 4, 6, 5), None),
        (nn.AvgPool2d(2, ceil_mode=True, divisor_override=3), (1, 2, 5, 5), "average_pool"),
        (nn.Upsample(scale_factor=1.5), (1, 2, 5, 5), None),
        (nn.AdaptiveMaxPool2d(1), (2, 4, 6, 5), "global_max_pool"),
        (nn.AdaptiveMaxPool1d(3), (2, 4, 9), "max_pool"),
        (nn.AdaptiveMaxPool2d((4, 3)), (2, 4, 6, 5), None),
        (nn.ConstantPad2d((1, -1, -2, 2), 0.5), (2, 4, 6, 5), None),
        (nn.Upsample(scale_factor=2), (1, 4, 3, 5), None),
        (nn.Upsample(scale_factor=1.5), (1, 4, 2, 6), None),
        (nn.Upsample(size=(7, 4), mode="bilinear"), (1, 4, 3, 5), None),
        (nn.Upsample(scale_factor=1.5, mode="linear"), (1, 4, 6), None),
        (nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True), (1, 4, 3, 5), None),
        (nn.Upsample(scale_factor=2, mode="bicubic"), (1, 4, 3, 5), None),
        (nn.Upsample(scale_factor=2, mode="trilinear"), (1, 4, 3, 2, 2), None),
        (nn.Upsample(scale_factor=2), (1, 4, 3), None),
        *((f, (2, 4, 5), None) for f in (nn.SiLU(), nn.GELU("tanh"), nn.Hardswish(), nn.PReLU(4))),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_layers(layer, shape, kernel):
    compiled = check(trained(layer), *shape)
    assert kernel is None or kernel in kernels(compiled)


def classifier():
    return trained(
        *(nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8), nn.MaxPool2d(2), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout()),
        *(nn.Linear(32, 5), nn.BatchNorm1d(5)),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_the_rules_apply_as_to_onnx(dtype):
    assert fates(check(classifier(), 2, 3, 10, 10, dtype=dtype)) == [
        ("3", "folded", ("1",)),
        ("5", "folded", ("9",)),
        ("10", "folded", ("9",)),
    ]


def test_a_program_that_is_already_decomposed():
    assert "instance_norm" in kernels(check(classifier(), 2, 3, 10, 10, decomposed=True))


def test_an_open_batch():
    model, x = classifier(), torch.randn(3, 3, 10, 10)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}])
    compiled = tvm_passes.compile(program)
    assert [action for _, action, _ in fates(compiled)] == ["folded"] * 3
    want = model.double()(x[:2].double()).detach().numpy()
    assert_close(compiled.run({"input": x[:2]})[0], want)


def test_training_mode_is_kept():
    model = trained(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3)).train()
    assert fates(check(model, 4, 2, 5)) == [("1", "kept", ())]


def test_a_refusal_names_the_layer():
    program = torch.export.export(nn.Sequential(nn.Dropout()), (torch.zeros(1, 2, 5, 5),))
    with pytest.raises(tvm_passes.Error, match="Dropout '0' cannot be imported in training mode"):
        tvm_passes.compile(program)


class Masked(nn.Module):
    def forward(self, input):
        is_seen = input[0, 0, :, :1] > input[0, 0, :, 0]
        return nn.functional.scaled_dot_product_attention(*input.chunk(3), is_seen)


def test_attention_with_a_row_that_is_all_masked():
    names = kernels(check(Masked(), 3, 2, 9, 8))
    assert "attention" in names
    assert "softmax" not in names

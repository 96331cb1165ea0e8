"""`tvm-passes quantize`, and the files that it takes samples from."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.support import examples
from tvm_passes.cli import data
from tvm_passes.cli.images import Preparation
from tvm_passes.compare.net import Net
from tvm_passes.signature import Input, Signature

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 8, 6, 3), np.uint8)
VALUES = np.random.default_rng(0).standard_normal((20, 3, 8, 8), np.float32)


def save_images(folder):
    for i, pixels in enumerate(PIXELS):
        (path := Path(folder, f"class{i % 2}", f"{i}.jpg")).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(pixels).resize((40 + i, 50)).save(path)


def read(path, *shapes, dtype="float32", scale=None, mean=None, std=None, is_bgr=False):
    """The values of the first input, from each sample."""
    ports = tuple(Input(name, dtype, shape) for name, shape in zip("xy", shapes, strict=False))
    with data.opened(path, Signature(ports, ()), Preparation(scale, mean, std, is_bgr)) as given:
        samples = np.array([sample["x"] for sample in given.samples])
    assert len(samples) == given.count
    return samples


def test_the_readme_goes_from_a_float_model_to_a_checked_bundle(cli):
    net = Net()
    x = net.relu(net.batch_norm(net.conv(net.input(1, 3, 16, 16), 8, 3)))
    onnx.save(net.model(net.classifier(x, 100)), "model.onnx")
    save_images("photos")
    (text,) = (each for each in examples("sh", "README.md") if "tvm-passes quantize" in each)
    lines = text.replace("\\\n", "").splitlines()
    results = [cli(line.partition("#")[0].removeprefix("tvm-passes")) for line in lines]
    assert [status for status, _, _ in results] == [0, 0, 0]
    assert "In int8: 2 of 2 layers" in results[0][1]
    assert re.search(r"under qemu.*Noise.*The results match", results[2][1], re.S)


def test_the_table_and_the_json_say_the_same_and_each_form_of_data_gives_the_same_bytes(cli):
    np.save("a.npy", VALUES)
    np.savez_compressed("b.npz", **{"a=b": VALUES[:, None], "labels": np.arange(20)})
    status, out, err = cli("quantize model.onnx --data a.npy -o a.onnx")
    assert (status, "Measuring ranges" in err) == (0, True)
    report = json.loads(cli("quantize model.onnx --data b.npz -o b.onnx --json")[1])
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()
    (layer,) = report["layers"]
    assert re.search(rf"conv1 +int8 +{layer['snr_db']:.1f} +{layer['alone_db']:.1f}", out)
    assert f"at [red]\\x1b[2Jy:0: {report['snr_db']:.1f} dB" in out
    assert (report["held_out"], report["int8_share"], report["warnings"]) == (4, 1, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data none.npy", "no samples"),
        ("--data empty", "no samples"),
        ("--data missing", "no such file or folder"),
        ("--data last.npy", r"shape \(20, 8, 8, 3\), .* 'a=b' has the shape \(\?, 3, 8, 8\)"),
        ("--data double.npy", "holds float64, and input 'a=b' is float32"),
        ("--data objects.npy", "holds object"),
        ("--data nan.npy", "sample 7: input 'a=b' holds NaN"),
        ("--data cut.npy", "cut.npy .* truncated"),
        ("--data text.npz", "cannot read text.npz as a .npz file"),
        ("--data two.npz", r"holds \['p', 'q'\]"),
        ("--data model.onnx", "takes a .npy, a .npz or a folder"),
        ("--data x.npy --mean 0.5", "are for images"),
        ("--data mixed", "labels.txt as an image: it is not one"),
        ("--data damaged", "0.jpg as an image: .*runcated"),
        ("--data mixed --mean 1,2", "--mean takes a number"),
        ("--data mixed --std 0", "--std must be above 0"),
        ("--data x.npy --min-snr -3", "from 0 to 100 dB"),
        ("--data x.npy -o x.npy", "would overwrite the input"),
        ("--data x.npy -o model.onnx", "would overwrite the input"),
        ("--data mixed -o mixed/class0/0.jpg", "would overwrite the input"),
    ],
)
def test_bad_input_gets_one_line_and_the_earlier_output_stays(cli, arguments, message):
    with_nan = np.where(np.arange(20).reshape(-1, 1, 1, 1) == 7, np.nan, VALUES)
    arrays = {"none": VALUES[:0], "last": VALUES.transpose(0, 2, 3, 1), "nan": with_nan}
    for name, x in (arrays | {"double": VALUES.astype(float), "objects": [{}]}).items():
        np.save(name, x)
    np.savez("two", p=VALUES, q=VALUES)
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-9])
    for folder in "empty", "damaged":
        Path(folder).mkdir()
    save_images("mixed")
    Path("damaged/0.jpg").write_bytes(Path("mixed/class0/0.jpg").read_bytes()[:-200])
    for name in "mixed/labels.txt", "text.npz", "out.onnx":
        Path(name).write_text("earlier")
    status, out, err = cli(f"quantize model.onnx -o out.onnx {arguments}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert re.search(message, err)
    assert Path("out.onnx").read_text() == "earlier"


def test_images_of_every_kind_give_the_values_of_a_plain_one(tmp_path):
    colour, grey = Image.fromarray(PIXELS[0]), Image.fromarray(PIXELS[0, ..., 0])
    deep = Image.fromarray(PIXELS[0, ..., 0] * np.uint16(257))
    (exif := Image.Exif())[0x0112] = 6  # To be shown, it is to be turned clockwise.
    palette = colour.quantize(48, Image.Quantize.MAXCOVERAGE)
    from_palette = np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]
    from_grey = PIXELS[0, ..., :1].repeat(3, 2)
    kinds = {
        "rgb.bmp": (colour, {}, PIXELS[0]),
        "rgba.png": (Image.fromarray(np.dstack([PIXELS[0], PIXELS[1, ..., 0]])), {}, PIXELS[0]),
        "cmyk.tif": (colour.convert("CMYK"), {}, PIXELS[0]),
        "turned.png": (Image.fromarray(np.rot90(PIXELS[0])), {"exif": exif}, PIXELS[0]),
        "palette.PNG": (palette, {"transparency": bytes(range(48))}, from_palette),
        "grey.png": (grey, {}, from_grey),
        "grey and alpha.png": (grey.convert("LA"), {}, from_grey),
        **dict.fromkeys(("deep.png", "deep.tif", "deep.pgm"), (deep, {}, from_grey)),
    }
    for name, (image, options, _) in kinds.items():
        image.save(tmp_path / name, **options)
    for name in ".DS_Store", "._rgb.bmp", "Thumbs.db":
        (tmp_path / name).write_text("not an image")
    got = read(tmp_path, (1, 8, 6, 3), dtype="uint8")
    np.testing.assert_array_equal(got[:, 0], [kinds[name][2] for name in sorted(kinds)])


def test_an_image_is_cropped_and_normalised_as_the_options_say(tmp_path):
    Image.fromarray(PIXELS[0]).save(tmp_path / "a.png")
    got = read(tmp_path, (None, 3, 6, 6), mean="[0.1, 0.2, 0.3]", std="1/2", is_bgr=True)
    want = (PIXELS[0, 1:7, :, ::-1] / 255 - [0.1, 0.2, 0.3]) * 2
    np.testing.assert_allclose(got[0, 0], want.transpose(2, 0, 1), atol=1e-6)
    (got,) = read(tmp_path, (2, 1, 8, 6), scale="2")
    np.testing.assert_allclose(got[1, 0], 2 * (PIXELS[0] @ [0.299, 0.587, 0.114]), atol=1.1)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(1, 3, None, None)], {}, "--input-shape x=1,3,256,256"),
        ([(1, 8, 8, 8)], {}, "no axis of 1, 3 or 4 channels"),
        ([(1, 80)], {}, "takes no image"),
        ([(1, 3, 8, 8)] * 2, {}, "is for one input"),
        ([(1, 3, 8, 8)], {"dtype": "uint8", "mean": "128"}, "uint8 with no --scale"),
        ([(1, 3, 8, 8)], {}, "pixels are floats"),
    ],
)
def test_images_that_do_not_suit_the_model(tmp_path, shapes, options, message):
    Image.fromarray(VALUES[0, 0]).save(tmp_path / "a.tif")
    with pytest.raises(data.Error, match=message):
        read(tmp_path, *shapes, **options)


@pytest.mark.parametrize("stored", [VALUES, np.asfortranarray(VALUES), VALUES.astype(">f4")])
def test_arrays_in_any_order_fill_a_fixed_batch(tmp_path, stored):
    np.save(tmp_path / "a.npy", stored)
    np.savez(tmp_path / "a.npz", stored, stored + 1)
    want = VALUES[[*range(20), *range(16, 20)]].reshape(3, 8, 3, 8, 8)
    np.testing.assert_array_equal(read(tmp_path / "a.npy", (8, 3, 8, 8)), want)
    np.testing.assert_array_equal(read(tmp_path / "a.npz", *[(8, 3, 8, 8)] * 2), want)

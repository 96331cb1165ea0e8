"""A folder of images as the values of a model's input."""

from __future__ import annotations

import glob
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import Error, reported_as
from ..signature import Signature

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
"""By the number of channels."""
_LEFT_BY_WINDOWS = ("desktop.ini", "thumbs.db")
_MOST_16_BIT = (1 << 16) - 1


def files_in(folder: Path) -> list[Path]:
    """With those in its subfolders, in the order of their paths. Hidden files are left out."""
    paths = sorted(folder / name for name in glob.glob("**", root_dir=folder, recursive=True))
    return [p for p in paths if not p.is_dir() and p.name.lower() not in _LEFT_BY_WINDOWS]


@dataclass(frozen=True)
class Preparation:
    """The command's options. A value is `(pixel * scale - mean) / std`."""

    scale: str | None
    mean: str | None
    std: str | None
    is_bgr: bool

    @property
    def has_numbers(self) -> bool:
        return (self.scale, self.mean, self.std) != (None, None, None)


class Images:
    def __init__(self, signature: Signature, preparation: Preparation) -> None:
        if len(signature.inputs) != 1:
            names = [port.name for port in signature.inputs]
            raise Error(
                f"a folder of images is for one input, and the model has {names}; use a .npz"
            )
        (self.port,), self._is_bgr = signature.inputs, preparation.is_bgr
        sizes = _image_shape(signature)
        self._is_planar = sizes[0] in _MODES
        self._channels, *self._size = sizes if self._is_planar else (sizes[2], *sizes[:2])
        if self._channels not in _MODES:
            raise Error(f"input {self.port.name!r} has no axis of 1, 3 or 4 channels, for an image")
        if self._is_bgr and self._channels == 1:
            raise Error(f"--bgr is for colour, and input {self.port.name!r} has one channel")
        is_float = "float" in self.port.dtype
        if not is_float and (self.port.dtype != "uint8" or preparation.has_numbers):
            raise Error(
                f"input {self.port.name!r} is {self.port.dtype}; images are given as floats, or as "
                "uint8 with no --scale, --mean or --std"
            )
        self._texts = (
            preparation.scale or ("1/255" if is_float else "1"),
            preparation.mean or "0",
            preparation.std or "1",
        )
        self._scale, self._mean, self._std = map(
            self._numbers, ("--scale", "--mean", "--std"), self._texts
        )

    def __str__(self) -> str:
        mode = (
            _MODES[self._channels]
            .replace("L", "grey")
            .replace("RGB", "BGR" if self._is_bgr else "RGB")
        )
        return "{}x{} {}, as (pixel * {} - {}) / {}".format(*self._size[::-1], mode, *self._texts)

    def _numbers(self, flag: str, text: str) -> np.ndarray:
        try:
            parts = (part.partition("/") for part in text.strip("()[] ").replace(",", " ").split())
            values = [float(top) / float(bottom if slash else 1) for top, slash, bottom in parts]
        except (ValueError, ZeroDivisionError):
            values = []
        if len(values) not in (1, self._channels) or not all(map(math.isfinite, values)):
            each = f", or {self._channels} with commas between" * (self._channels > 1)
            raise Error(f"{flag} takes a number such as 0.5 or 1/255{each}, not {text!r}")
        if flag != "--mean" and min(values) <= 0:
            raise Error(f"{flag} must be above 0, not {text!r}")
        return np.array(values)

    def read(self, path: Path) -> np.ndarray:
        """With no batch axis. The image is scaled to cover the input, and its middle taken."""
        with reported_as(f"cannot read {path} as an image"):
            image = _opened(path).convert("RGBA").convert(_MODES[self._channels])
        height, width = self._size
        fitted = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
        pixels = np.atleast_3d(np.asarray(fitted))
        if self._is_bgr:
            pixels = pixels[..., [2, 1, 0, 3][: self._channels]]
        values = ((pixels * self._scale - self._mean) / self._std).astype(self.port.dtype)
        return values.transpose(2, 0, 1) if self._is_planar else values


def _image_shape(signature: Signature) -> Sequence[int]:
    (port,) = signature.inputs
    if port.shape is not None and len(port.shape) not in (3, 4):
        raise Error(f"input {port.name!r} has {len(port.shape)} dimensions, so it takes no image")
    if port.shape is None or None in port.shape[-3:]:
        signature.require_fixed()
    return port.guess()[-3:]


def _opened(path: Path) -> Image.Image:
    """The right way up, with 8 bits to a channel."""
    if not path.is_file():
        raise ValueError("it is not a file")
    try:
        # Pillow warns of a large image or damaged EXIF data, and reads it all the same.
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except UnidentifiedImageError:
        raise ValueError("it is not one; the folder must hold only images") from None
    if not image.mode.startswith(("I", "F")):
        return image
    # Pillow's own conversion would clip such pixels at 255.
    pixels = np.asarray(image)
    if image.mode == "F" or pixels.min() < 0 or pixels.max() > _MOST_16_BIT:
        raise ValueError("its pixels are floats or have over 16 bits, so their range is not known")
    return Image.fromarray(np.rint(pixels * (255 / _MOST_16_BIT)).astype(np.uint8))

"""`quantize`: from a float model and some samples to an int8 model in QDQ form."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ..interrupts import interruptible
from ..program import as_onnx

if TYPE_CHECKING:
    from .pipeline import Result


@interruptible()
def quantize(
    model: Any,
    samples: Iterable[Mapping[str, Any]],
    *,
    min_snr: float | None = None,
    threads: int | None = None,
    zero_variance: str = "keep",
) -> Result:
    """Quantize an ONNX or a .pt2 file, an `onnx.ModelProto` or a `torch.export` program.

    Each of `samples` holds real inputs, as for `Model.run`. They are read once. The layers that
    cost the most accuracy stay in float32: by default a few, and with `min_snr` as many as it
    takes for the outputs to have that signal-to-noise ratio, in dB. The result has the new
    `model`, an `onnx.ModelProto`, and a `report` with a record for each layer.
    """
    from .pipeline import Settings, quantized
    from .prepare import prepared

    settings = Settings(min_snr, threads)
    return quantized(prepared(as_onnx(model), zero_variance), samples, settings)

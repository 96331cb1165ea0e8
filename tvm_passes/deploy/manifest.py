"""What a compiled model says of itself. In a saved library it is JSON: see docs/deploy.md."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from .. import installed
from ..errors import Error
from ..fold.report import Report, report_from_dict
from ..signature import Input, Signature

ONE_SHAPE, SEVERAL_SHAPES = 1, 2
"""The formats. The first is written whenever it will do."""
FUNCTION = "tvm_passes_manifest"
_TEXT = re.compile(rb'\{"tvm_passes_format": [ -~]*')
_DIRECT_VERSION = 1
"""Of the key `direct`. A release that does not know the version runs the library through `main`."""

Type = tuple[str, tuple[int, ...]]
"""A dtype and a shape."""


@dataclass(frozen=True)
class Direct:
    """The function that does the work of a `main`, in memory that it is given.

    It takes the inputs, the `given` outputs and the `storages`, each of the last two as a vector
    of bytes, and then the `weights`. It returns all the outputs.
    """

    function: str
    outputs: tuple[Type | None, ...]
    """None for one whose shape depends on the data."""
    given: tuple[int, ...]
    storages: tuple[int, ...]
    """Their sizes."""
    weights: tuple[str, ...]
    """Their digests."""
    is_pooled: bool
    """Whether what it still allocates, as in a branch, is of a few sizes and so worth keeping."""


@dataclass(frozen=True)
class Entry:
    """The code for one set of input shapes."""

    signature: Signature
    function: str
    fresh_outputs: tuple[int, ...] = ()
    """Those that each call allocates for themselves alone, so that they need no copy."""
    direct: Direct | None = None
    gathers: tuple[str, ...] = ()
    """On a GPU: for each input, the kernel that makes it contiguous. A library from before these
    has none, and has the number of the first GPU in its code."""


@dataclass(frozen=True)
class Contents:
    """Where a library's file holds the weights and the pool: at these offsets past its `marker`."""

    marker: str = ""
    size: int = 0
    """Up to the end of the weights."""
    weights: Mapping[str, tuple[int, Type]] = field(default_factory=dict)
    pool: tuple[str, int, int] | None = None
    """Its version, offset and size."""


@dataclass(frozen=True)
class Manifest:
    entries: tuple[Entry, ...]
    report: Report
    architecture: str
    cpu_features: tuple[str, ...]
    gpu: str = ""
    precision: str | None = None
    open_batch: tuple[str, ...] = ()
    """The inputs whose rows are independent, if the entries differ only in how many they take."""
    batch_costs: Sequence[float] = ()
    """The estimated time of a build for 1, 2, 3... times the first entry's rows."""
    layouts: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """How each layer's weights are packed, for builds of other shapes to follow."""
    contents: Contents = field(default_factory=Contents)
    cuda_graph: bool = False
    """Whether a `direct` function is recorded once, and then launched as a whole."""

    def to_json(self) -> str:
        shapes = [
            {
                "function": entry.function,
                "inputs": asdict(entry.signature)["inputs"],
                "fresh_outputs": entry.fresh_outputs,
            }
            for entry in self.entries
        ]
        is_one = len(shapes) == 1 and not self.open_batch
        return json.dumps(
            {
                "tvm_passes_format": ONE_SHAPE if is_one else SEVERAL_SHAPES,
                "tvm_version": installed.tvm_version(),
                "architecture": self.architecture,
                "cpu_features": self.cpu_features,
                "gpu": self.gpu,
                **(shapes[0] if is_one else {"shapes": shapes, "open_batch": self.open_batch}),
                "outputs": self.entries[0].signature.outputs,
                "precision": self.precision,
                "report": self.report.to_dict(),
                "batch_costs": self.batch_costs,
                "direct": {
                    "version": _DIRECT_VERSION,
                    "functions": [each.direct and asdict(each.direct) for each in self.entries],
                    "gathers": [each.gathers for each in self.entries],
                    "cuda_graph": self.cuda_graph,
                    "layouts": self.layouts,
                    "contents": asdict(self.contents),
                },
            }
        )


def find(content: Any, path: object) -> Manifest:
    """In the bytes of a library, so that it is checked before any of the library's code has run."""
    if not (found := _TEXT.search(content)):
        raise Error(f"{path} was not saved by tvm-passes")
    data, _ = json.JSONDecoder().raw_decode(found[0].decode())
    if (number := data["tvm_passes_format"]) not in (ONE_SHAPE, SEVERAL_SHAPES):
        raise Error(
            f"{path} has format {number}, and this release reads formats up to {SEVERAL_SHAPES}: "
            "upgrade tvm-passes"
        )
    if data["tvm_version"].split(".")[:2] != (here := installed.tvm_version()).split(".")[:2]:
        raise Error(f"{path} needs TVM {data['tvm_version']}, and {here} is installed")
    shapes = [data] if number == ONE_SHAPE else data["shapes"]
    direct = data["direct"] if data.get("direct", {}).get("version") == _DIRECT_VERSION else {}
    functions = direct.get("functions", [None] * len(shapes))
    entries = zip(shapes, functions, direct.get("gathers", [()] * len(shapes)), strict=True)
    return Manifest(
        tuple(_entry(*each, data["outputs"]) for each in entries),
        report_from_dict(data["report"]),
        data["architecture"],
        tuple(data["cpu_features"]),
        data.get("gpu", ""),
        data.get("precision"),
        tuple(data.get("open_batch", ())),
        data.get("batch_costs", ()),
        direct.get("layouts", {}),
        Contents(**_frozen(direct.get("contents", {}))),
        direct.get("cuda_graph", False),
    )


def _entry(
    data: Mapping[str, Any], direct: Any, gathers: Sequence[str], outputs: Sequence[str]
) -> Entry:
    return Entry(
        signature_from_dict({"inputs": data["inputs"], "outputs": outputs}),
        data.get("function", "main"),
        tuple(data.get("fresh_outputs", ())),
        direct and Direct(**_frozen(direct)),
        tuple(gathers),
    )


def signature_from_dict(data: Mapping[str, Any]) -> Signature:
    return Signature(tuple(Input(**_frozen(i)) for i in data["inputs"]), tuple(data["outputs"]))


def _frozen(value: Any) -> Any:
    """From JSON, with tuples for its lists."""
    if isinstance(value, dict):
        return {key: _frozen(each) for key, each in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, list) else value

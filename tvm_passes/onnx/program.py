"""An ONNX model as the input of `compile`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import onnx_ir as ir
import tvm

from ..errors import Error
from ..fold.plan import Options
from ..fold.report import Report
from ..relax.values import static_shape
from ..signature import Signature
from .batch_norm import explain, rewrite_batch_norms
from .checks import check_operators
from .importer import to_relax
from .operator_form import to_qdq
from .read import Source, read, signature_of
from .rows import why_rows_mix
from .value_info import ValueInfo


class OnnxProgram:
    """The model is folded before the import, so that `compile` does just what `explain` says."""

    def __init__(
        self, source: Source, has_exact_outputs: bool = False, content: bytes | None = None
    ) -> None:
        """Declared output types are ignored, or with `has_exact_outputs` checked."""
        self._model, self._has_exact_outputs = read(source, content=content), has_exact_outputs
        to_qdq(self._model)
        check_operators(self._model)
        self.signature = signature_of(self._model)
        self.signature.require_numbers()

    def report(self, signature: Signature, options: Options) -> Report:
        return explain(self._model, ValueInfo(self._model, signature), options)

    def folded(self, signature: Signature, options: Options) -> tuple[tvm.IRModule, Report]:
        model = self._model.clone()
        report = rewrite_batch_norms(model, ValueInfo(model, signature), options)
        module = to_relax(model, signature)
        if self._has_exact_outputs:
            check_outputs(self._model.graph, module["main"].ret_ty)
        return module, report

    def why_rows_mix(self, signature: Signature, batched: Collection[str]) -> str | None:
        return why_rows_mix(self._model, signature, batched)


def check_outputs(graph: ir.Graph, result: Any) -> None:
    types = result.fields if isinstance(result, tvm.ir.TupleType) else [result]
    for output, ty in zip(graph.outputs, types, strict=True):
        if output.dtype is None or output.shape is None or (sizes := static_shape(ty)) is None:
            continue
        axes = zip(output.shape, sizes, strict=False)
        differs = any(n != m for n, m in axes if isinstance(n, int))
        if differs or len(output.shape) != len(sizes) or output.dtype.numpy().name != str(ty.dtype):
            raise Error(
                f"PyTorch's exporter makes {output.name!r} {ty.dtype}{list(sizes)}, where the "
                f"program makes it {output.dtype.numpy().name}{output.shape}"
            )

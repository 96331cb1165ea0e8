"""`python -m tests.onnx.node_cases` runs the node tests that come with the `onnx` package.

It prints a line for each case, and exits 1 if one is neither right nor refused.
"""

import argparse
import re
import sys
import warnings
from collections import Counter
from functools import partial

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import tvm_passes
from tests.isolation import outcomes
from tvm_passes.compare.peers import onnx_session

STRING = onnx.TensorProto.STRING
MISTAKEN = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
"""Its expected values count what `ceil_mode` adds as if it were pads. The spec, ONNX Runtime and
PyTorch do not, so it is compared with ONNX Runtime."""


def on_plain_tensors(case):
    """Tensors of numpy's own number types: no sequences, strings, or 8-bit and 4-bit floats."""
    ports = (port.type.tensor_type for port in (*case.model.graph.input, *case.model.graph.output))
    types = [onnx.helper.tensor_dtype_to_np_dtype(port.elem_type or STRING) for port in ports]
    return all(dtype.kind in "biuf" and dtype.isbuiltin == 1 for dtype in types)


def arrays(values):
    return [
        numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
        for x in values
    ]


def is_close(got, want, case):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    if "float" not in want.dtype.name:
        return np.array_equal(got, want)
    # The expected values were themselves rounded at each step in this dtype.
    largest = float(np.abs(want[np.isfinite(want)]).max(initial=0))
    slack = case.atol + largest * {"float16": 2e-3, "bfloat16": 2e-2}.get(want.dtype.name, 1e-6)
    return np.allclose(got.astype(float), want.astype(float), case.rtol, slack, equal_nan=True)


def verdict(variables, case):
    """The inputs after the first `variables` become constants of the model."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    given, expected = map(arrays, case.data_sets[0])
    if case.name == MISTAKEN:
        expected = onnx_session(model.SerializeToString(), 1).run(None, {"x": given[0]})
    inputs = dict(zip((port.name for port in model.graph.input), given, strict=True))
    for name in list(inputs)[variables:]:
        model.graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
    try:
        outputs = tvm_passes.compile(model, threads=1).run(inputs)
    except tvm_passes.Error as error:
        return f"refused {error}"
    for got, want in zip(outputs, expected, strict=True):
        if not is_close(got, want, case):
            return f"wrong {got!r:.150} for {want!r:.150}"
    return "right"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only the cases whose names match")
    parser.add_argument("--variables", type=int, default=99, help="inputs that are not constants")
    args = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in load_model_tests(kind="node") if re.search(args.k, case.name)]
    totals = Counter()
    for case, result in outcomes(
        partial(verdict, args.variables), [*filter(on_plain_tensors, cases)]
    ):
        print(f"{case.name}: {' '.join(result.split())[:300]}", flush=True)
        totals[result.split()[0]] += 1
    right, refused = totals.pop("right", 0), totals.pop("refused", 0)
    print(f"{right} right, {refused} refused, {totals.total()} failed")
    return bool(totals)


if __name__ == "__main__":
    sys.exit(main())

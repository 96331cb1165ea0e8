"""Each converter against its operator's spec. `OPERATOR_ROUNDS=5` draws five times as many cases,
and imports each in every way."""

import os
from contextlib import nullcontext, suppress

import numpy as np
import onnx
import pytest

import tvm_passes
from tvm_passes.onnx.converters import CONVERTERS, tvm_converters

from .families.draw import (
    FAMILIES,
    OPENS_AXES,
    TVMS,
    WAYS,
    case_of,
    check,
    draws,
    dtypes_of,
    opsets_of,
)

ROUNDS = int(os.environ.get("OPERATOR_ROUNDS", "0"))
KNOWN = {schema.name for schema in onnx.defs.get_all_schemas()}


def ways_of(draw):
    """Constants cost little. The other two ways take turns."""
    ways = WAYS if ROUNDS else (*WAYS[:2], *{0: ["open"], 2: ["weights"]}.get(draw.number % 5, ()))
    return [way for way in ways if way != "open" or draw.opset >= OPENS_AXES]


@pytest.mark.parametrize("kind", sorted(FAMILIES.keys() & KNOWN))
def test_against_the_spec(kind):
    for draw in draws(kind, ROUNDS or 1):
        case = case_of(draw)
        for way in ways_of(draw):
            # Many of our converters refuse a size that depends on the data.
            may_refuse = way == "open" and kind not in TVMS
            try:
                with suppress(tvm_passes.Error) if may_refuse else nullcontext():
                    check(draw, case, way)
            except Exception as error:
                error.add_note(f"{draw} as {way}, with {case.attributes}")
                raise


def test_tvms_converters_are_just_those_that_are_tested():
    assert set(tvm_converters.ALLOWED) == TVMS
    assert not TVMS & CONVERTERS.keys()


@pytest.mark.parametrize("kind", sorted(TVMS))
def test_the_cases_for_tvms_converter_cover_the_operator(kind):
    drawn, opsets = draws(kind), opsets_of(kind)
    cases = [*map(case_of, drawn)]
    assert {draw.opset for draw in drawn} == set(opsets)
    assert {draw.dtype for draw in drawn} >= set(dtypes_of(kind, opsets[-1]))
    for name in {name for n in opsets for name in onnx.defs.get_schema(kind, n).attributes}:
        assert {name in case.attributes for case in cases} == {True, False}
    assert any(not np.size(x) for case in cases for x in case.inputs)
    assert any("open" in ways_of(draw) for draw in drawn)

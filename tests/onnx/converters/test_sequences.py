"""Sequences and optionals, between inputs and outputs that are tensors."""

import numpy as np
import pytest

import tvm_passes
from tvm_passes.compare.net import Net

X = np.arange(10, dtype="f").reshape(2, 5)


def run(net, *outputs):
    return [y.tolist() for y in tvm_passes.compile(net.model(*outputs)).run({"x": X})]


def test_a_sequence_is_split_edited_and_joined():
    net = Net()
    x = net.input(2, 5, name="x")
    parts = net.op("SplitToSequence", x, net.constant(2, np.int64), axis=-1)
    last = net.op("SequenceAt", parts, net.constant(-1, np.int64))
    edited = net.op("SequenceInsert", net.op("SequenceErase", parts), last, net.constant(0, "i4"))
    joined = net.op("ConcatFromSequence", edited, axis=1)
    assert run(net, joined, net.op("SequenceLength", parts)) == [np.roll(X, 1, 1).tolist(), 3]


def test_stacking():
    net = Net()
    x = net.input(2, 5, name="x")
    rows = net.op("SplitToSequence", x, keepdims=0)
    one = net.op("SequenceInsert", net.op("SequenceEmpty"), x)
    given = rows, one, net.op("SequenceConstruct", x, net.op("Neg", x))
    stacked = (net.op("ConcatFromSequence", each, axis=-1, new_axis=1) for each in given)
    assert run(net, *stacked) == [y.tolist() for y in (X.T, X[..., None], np.stack([X, -X], -1))]


def test_optionals():
    net = Net()
    full = net.op("Optional", net.input(2, 5, name="x"))
    outputs = net.op("OptionalGetElement", full), net.op("OptionalHasElement", full)
    assert run(net, *outputs, net.op("OptionalHasElement")) == [X.tolist(), True, False]


def test_a_position_past_the_end():
    net = Net()
    parts = net.op("SplitToSequence", net.input(2, 5, name="x"))
    with pytest.raises(tvm_passes.Error, match=r"position \[2\], in a sequence of 2"):
        run(net, net.op("SequenceAt", parts, net.constant(2, np.int64)))

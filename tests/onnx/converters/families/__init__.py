"""Seeded cases for each ONNX operator, with the results that its spec asks for, in numpy."""

from . import elementwise, indexing, layers, reductions, shapes  # noqa: F401

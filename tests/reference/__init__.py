"""ONNX operators in float64 numpy, from the specification. Nothing here imports the package."""

from .interpreter import evaluate

__all__ = ["evaluate"]

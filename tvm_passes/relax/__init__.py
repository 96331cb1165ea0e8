"""The Relax passes. Only `pipeline` is public."""

from .pipeline import pipeline

__all__ = ["pipeline"]

"""Targets, and the files that a model is shipped in."""

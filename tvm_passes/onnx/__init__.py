"""ONNX as input: read it, check it and import it into Relax."""

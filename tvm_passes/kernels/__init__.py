"""Kernels: a spec for each operator, and each back end's rules that turn one into TensorIR."""

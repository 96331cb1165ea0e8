"""Passes after our kernels are in place: the other operators, then memory."""

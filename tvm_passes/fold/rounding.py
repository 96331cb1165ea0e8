"""Rounding folded weights to their own dtype, and the checks that the dtype can hold them."""

import numpy as np

from .affine import Declined


def epsilon(dtype: np.dtype) -> float:
    """The machine epsilon, of bfloat16 too, which `np.finfo` does not know."""
    return float(np.nextafter(dtype.type(1), dtype.type(2))) - 1


def rounded(exact: np.ndarray, dtype: np.dtype, layer: str) -> np.ndarray:
    result = exact.astype(dtype)
    if not np.isfinite(result).all():
        raise Declined(f"the new weights of {layer} would overflow {dtype}")
    return result


def per_channel(reduce: np.ufunc, values: np.ndarray, channel: np.ndarray) -> np.ndarray:
    """`values` reduced by channel, starting from zero. `channel` broadcasts to `values`."""
    shared = tuple(axis for axis, size in enumerate(channel.shape) if size == 1)
    result = np.zeros(channel.max() + 1)
    reduce.at(result, channel.ravel(), reduce.reduce(values, shared).ravel())
    return result


def check_underflow(result: np.ndarray, exact: np.ndarray, channel: np.ndarray, layer: str) -> None:
    """Rounding costs at most half an epsilon of a channel's total weight. Over one is underflow."""
    excess = np.abs(result.astype(np.float64) - exact) - epsilon(result.dtype) * np.abs(exact)
    if (faded := per_channel(np.add, excess, channel) > 0).any():
        raise Declined(
            f"the new weights of {layer} would underflow {result.dtype} in channel {faded.argmax()}"
        )

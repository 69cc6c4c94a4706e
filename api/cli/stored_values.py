"""Between real numbers and the integers that a quantised input or output holds."""

import numpy as np

from rabbet.cli.terminal import note
from rabbet.graph import InputError, NDArray, Quantization, Spec, dtypes


def for_input(array: NDArray, spec: Spec) -> NDArray:
    """Floats for a quantised input, quantised. Anything else stays as it is."""
    if spec.quantization is None or spec.dtype is None or not dtypes.is_integer(spec.dtype):
        return array
    if array.dtype.kind != "f" or not spec.admits(array.shape):
        return array
    if np.isnan(array).any():
        raise InputError(f"input {spec.name!r} holds NaN, which cannot be quantised")
    scale, zero_point = _parameters(spec.quantization, array.ndim)
    steps = np.rint(array.astype(np.float32) / scale) + zero_point
    stored = np.clip(steps, *dtypes.extremes(spec.dtype))
    clipped = np.count_nonzero(stored != steps)
    note(f"input {spec.name!r}: quantised to {spec.dtype}; {clipped} of {array.size} values were out of its range")
    return np.asarray(stored, spec.dtype)


def real_values(array: NDArray, quantization: Quantization | None) -> NDArray:
    if quantization is None or not dtypes.is_integer(array.dtype):
        return array
    scale, zero_point = _parameters(quantization, array.ndim)
    return np.asarray((array.astype(np.float32) - zero_point) * scale)


def _parameters(quantization: Quantization, rank: int) -> tuple[NDArray, NDArray]:
    shape = [1] * rank
    if quantization.axis is not None:
        shape[quantization.axis] = -1
    scale, zero_point = np.array(quantization.scale, np.float32), np.array(quantization.zero_point, np.float32)
    return scale.reshape(shape), zero_point.reshape(shape)

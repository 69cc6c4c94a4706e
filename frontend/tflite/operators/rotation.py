"""The Hadamard rotation that ai-edge-quantizer puts beside quantised weights, to spread their outliers."""

import math
from functools import reduce

import numpy as np

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.tflite.operators.custom import flexible_options
from rabbet.frontend.tflite.table import Call, operator
from rabbet.graph import UnsupportedError, require

# A Hadamard matrix is a Kronecker product of smaller ones. Those of up to this size are applied as they are.
_LARGEST_FACTOR = 64


@operator("aeq.hadamard_rotation")
def hadamard_rotation(call: Call, x: Array) -> Array:
    """Each run of `hadamard_size` elements along the last axis, times the orthonormal Hadamard matrix."""
    options = flexible_options(call.operator.custom_options or b"") or {}
    size = int(options["hadamard_size"])
    require(size > 0 and size.bit_count() == 1 and x.shape[-1] % size == 0, f"{x.value.type} has no rotation of {size}")
    if any(sign != 1 for sign in options.get("random_binary_vector", ())):
        raise UnsupportedError("its random_binary_vector is not all ones, which LiteRT ignores")
    rotated, inner = x, 1
    while inner < size:
        factor = min(size // inner, _LARGEST_FACTOR)
        matrix = xp.asarray(reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (factor.bit_length() - 1)), dtype=x.dtype)
        rotated = (
            matrix @ xp.reshape(rotated, (-1, factor, inner)) if inner > 1 else xp.reshape(x, (-1, factor)) @ matrix
        )
        inner *= factor
    return xp.reshape(rotated, x.shape) * (1 / math.sqrt(size))

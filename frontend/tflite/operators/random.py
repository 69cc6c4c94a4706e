"""Operators that draw random numbers. Each call draws new ones, and `reset()` starts them over."""

import math
import zlib

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.noise import Noise
from rabbet.frontend.tflite.table import Call, operator, size, sizes
from rabbet.frontend.tflite.variables import counter_name
from rabbet.graph import dtypes, require

RANDOM_OPERATORS = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")
"""Each use of one has a variable that counts its draws, which branches and loops carry like any other."""


@operator("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def random_numbers(call: Call, shape: Array) -> Array:
    require(dtypes.is_float(call.dtype), f"it draws floats, not {call.dtype}")
    extents, noise = call.plausible(sizes(shape)), _next_noise(call)
    return (
        noise.uniform(extents, call.dtype)
        if call.op == "RANDOM_UNIFORM"
        else xp.astype(noise.normal(extents), call.dtype)
    )


@operator("MULTINOMIAL")
def multinomial(call: Call, logits: Array, samples: Array) -> Array:
    """A class whose logit is not finite is never drawn."""
    require(logits.ndim == 2 and logits.shape[1], f"its logits are [batch, classes], not {logits.shape}")
    _, count = call.plausible((logits.shape[0], size(samples)))
    return xp.astype(_next_noise(call).categorical(xp.where(xp.isfinite(logits), logits, -math.inf), count), call.dtype)


def _next_noise(call: Call) -> Noise:
    """The noise of an operator's next draw. Seeds take its name's place, so that equal seeds draw equal numbers."""
    name, seeds = counter_name(call.operator), (call.options.seed, call.options.seed2)
    draws = call.variables.state[name]
    call.variables.assign(name, draws + 1)
    return Noise((draws,), zlib.crc32(repr(seeds if any(seeds) else call.operator.name).encode()))

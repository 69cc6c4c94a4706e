"""The elementwise primitives in JAX. Those written out here are the ones where JAX and NumPy disagree."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rabbet.backends.xla.support import carrier, is_storage
from rabbet.graph import DType, Op, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.primitives import elementwise as e

Emitter = Callable[..., Any]
"""Takes a node's operands, and its attributes as keywords. Results are converted to the node's dtypes afterwards."""


def widened(x: Array) -> Array:
    return x.astype(dtypes.accumulator(x.dtype))


def _in_float32(function: Emitter) -> Emitter:
    """Half-precision operands are widened, so that the result is rounded once."""
    return lambda *operands: function(*map(widened, operands))


def _unless_by_zero(function: Emitter, for_floats: Emitter) -> Emitter:
    def emit(x: Array, y: Array) -> Any:
        return jnp.where(y == 0, 0, function(x, y)) if dtypes.is_integer(x.dtype) else for_floats(x, y)

    return emit


def _unsigned(function: Emitter) -> Emitter:
    """XLA's compiler crashes on an `and` or an `or` of signed integers if one of them was just narrowed."""

    def emit(x: Array, y: Array) -> Any:
        bits = f"uint{8 * x.dtype.itemsize}"
        return function(x.view(bits), y.view(bits)).view(x.dtype) if x.dtype.kind == "i" else function(x, y)

    return emit


def _multiply(x: Array, y: Array) -> Array:
    product = x * y
    # The select changes no number, but keeps LLVM from fusing the product into a sum, which would skip its rounding.
    return jnp.where(jnp.isnan(product), jnp.nan, product) if dtypes.is_float(x.dtype) else product


def _remainder(x: Array, y: Array) -> Array:
    rest = jnp.remainder(x, y)
    return jnp.where(rest == 0, jnp.copysign(rest, y), rest)


def _floor_divide(x: Array, y: Array) -> Array:
    quotient = jnp.floor_divide(x, y)
    return jnp.where(y == 0, x / y, jnp.where(quotient == 0, jnp.copysign(quotient, x / y), quotient))


def _pow(x: Array, y: Array) -> Array:
    if x.dtype.kind == "c":
        return jnp.where((x == 0) & (y.real > 0), 0, jnp.power(x, y))
    if dtypes.is_float(x.dtype):
        return jnp.power(x, y)

    # JAX reads only six bits of the exponent, and has no answer for a negative one.
    def step(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        power, base, exponent = state
        return jnp.where(exponent & 1 == 1, power * base, power), base * base, exponent >> 1

    x, y = jnp.broadcast_arrays(x, y)
    power, _, _ = lax.fori_loop(0, 8 * x.dtype.itemsize, step, (jnp.ones_like(x), x, y))
    return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, power)


def _log1p(x: Array) -> Array:
    # XLA's polynomial loses two digits of a float64 near the ends of its range, where the plain logarithm is good.
    return jnp.where(jnp.abs(x) < 0.25, jnp.log1p(x), jnp.log(1 + x)) if x.dtype == dtypes.float64 else jnp.log1p(x)


def _round(x: Array) -> Array:
    return lax.complex(jnp.rint(x.real), jnp.rint(x.imag)) if x.dtype.kind == "c" else jnp.rint(x)


def cast(x: Array, source: DType, target: DType) -> Array:
    """XLA's own conversions saturate, and make NaN 0, as ours do."""
    if is_storage(source):
        every = np.arange(256, dtype=np.uint8).view(source)
        with np.errstate(all="ignore"):
            x = jnp.asarray(p.cast.meaning(every, dtype=dtypes.float32 if is_storage(target) else target))[x]
    if not is_storage(target):
        return x != 0 if target == dtypes.bool_ else x.astype(target)
    if "int" in target.name:
        all_bits = int(np.array(-1).astype(target).view(np.uint8))
        return x.astype(dtypes.uint8) & all_bits
    return lax.bitcast_convert_type(x.astype(dtypes.float32).astype(target), dtypes.uint8)


_AS_IN_JAX = """
    abs negative sign real imag conj ceil floor trunc sqrt exp expm1 log log2 log10 sin cos tan asin acos atan
    sinh cosh tanh asinh acosh add subtract divide maximum minimum atan2 hypot copysign logaddexp
    bitwise_invert bitwise_xor bitwise_left_shift bitwise_right_shift
    equal not_equal less less_equal isnan isinf signbit
"""

_ARITHMETIC: dict[Op, Emitter] = {
    **{getattr(e, name): getattr(jnp, name) for name in _AS_IN_JAX.split()},
    e.bitwise_and: _unsigned(jnp.bitwise_and),
    e.bitwise_or: _unsigned(jnp.bitwise_or),
    e.erf: lax.erf,
    e.log1p: _log1p,
    e.atanh: lambda x: jnp.atanh(x) if x.dtype.kind == "c" else (_log1p(x) - _log1p(-x)) / 2,
    e.round: _round,
    e.multiply: _multiply,
    e.pow: _pow,
    e.floor_divide: _unless_by_zero(jnp.floor_divide, _floor_divide),
    e.remainder: _unless_by_zero(jnp.remainder, _remainder),
    e.fmod: _unless_by_zero(jnp.fmod, jnp.fmod),
}

EMITTERS: dict[Op, Emitter] = {
    **{op: _in_float32(function) for op, function in _ARITHMETIC.items()},
    e.nextafter: jnp.nextafter,
    e.where: jnp.where,
    e.bitcast: lambda x, dtype: x.view(carrier(dtype)),
}

"""Activation functions. All of them pass NaN on."""

import math
from typing import Any

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.layers import layer
from rabbet.frontend.xp.operands import axis_of
from rabbet.graph import Kind, attributes, dims, dtypes
from rabbet.graph.primitives import elementwise


def widen(x: Array) -> Array:
    """`x` in the type in which it is computed with: float32, if it has half precision."""
    return xp.astype(x, dtypes.accumulator(x.dtype), copy=False)


def erf(x: Any) -> Array:
    """The error function."""
    return Array(elementwise.erf(as_array(x).value))


@layer(Kind.ELEMENTWISE)
def relu(x: Array) -> Array:
    """`max(x, 0)`."""
    return xp.maximum(x, 0)


@layer(Kind.ELEMENTWISE)
def relu6(x: Array) -> Array:
    """`x`, held between 0 and 6."""
    return xp.minimum(xp.maximum(x, 0), 6)


def leaky_relu(x: Array, slope: float = 0.01) -> Array:
    """`x` where it is positive, and `slope * x` elsewhere."""
    x = as_array(x)
    return prelu(x, xp.asarray(slope, dtype=x.dtype))


@layer(Kind.ELEMENTWISE)
def prelu(x: Array, slope: Array) -> Array:
    """`x` where it is positive, and `slope * x` elsewhere, with a slope that broadcasts."""
    return xp.where(x < 0, x * slope, x)


@layer(Kind.ELEMENTWISE)
def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`."""
    return xp.astype(1 / (1 + xp.exp(-widen(x))), x.dtype)


@layer(Kind.ELEMENTWISE)
def silu(x: Array) -> Array:
    """`x * sigmoid(x)`, also called swish."""
    return x * sigmoid(x)


@layer(Kind.ELEMENTWISE, attributes.Gelu)
def gelu(x: Array, *, approximate: bool = False) -> Array:
    """The Gaussian error linear unit: with erf, or with the tanh approximation."""
    wide = widen(x)
    if approximate:
        # (1 + tanh(z)) / 2 is sigmoid(2 z), which does not cancel where z is very negative.
        gate = sigmoid(2 * math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide))
        return xp.astype(wide * gate, x.dtype)
    return xp.astype(0.5 * wide * (1 + erf(wide * math.sqrt(0.5))), x.dtype)


def elu(x: Any, alpha: float = 1.0) -> Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x = as_array(x)
    return xp.where(x < 0, alpha * xp.expm1(x), x)


def hard_sigmoid(x: Any, slope: float = 1 / 6, offset: float = 0.5) -> Array:
    """`slope * x + offset`, held between 0 and 1."""
    return xp.clip(as_array(x) * slope + offset, 0, 1)


def hard_swish(x: Any) -> Array:
    """`x * hard_sigmoid(x)`."""
    return hard_sigmoid(x) * as_array(x)


def softplus(x: Any) -> Array:
    """`log(1 + exp(x))`, without overflow."""
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x)))


def softmax(x: Array, axis: int = -1) -> Array:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    x = as_array(x)
    return x if dims.same(x.value.size, 0) else _softmax(x, axis=axis_of(x, axis))


@layer(Kind.ANCHOR, attributes.Axis)
def _softmax(x: Array, *, axis: int) -> Array:
    wide = widen(x)
    powers = xp.exp(wide - xp.max(wide, axis=axis, keepdims=True))
    return xp.astype(powers / xp.sum(powers, axis=axis, keepdims=True), x.dtype)


def log_softmax(x: Any, axis: int = -1) -> Array:
    """The logarithm of `softmax`, accurate for probabilities near 0 and near 1."""
    x = as_array(x)
    wide = widen(x)
    shifted = wide - xp.max(wide, axis=axis, keepdims=True)
    # One greatest element adds exactly 1 to the sum. It is kept out, or it would round the others away.
    peaks = xp.sum(xp.astype(shifted == 0, wide.dtype), axis=axis, keepdims=True)
    others = xp.sum(xp.where(shifted == 0, 0, xp.exp(shifted)), axis=axis, keepdims=True)
    return xp.astype(shifted - xp.log1p(others + (peaks - 1)), x.dtype)

"""Cases for the elementwise operators, at the values where implementations differ."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rabbet.backends.testing.case import Case, sample
from rabbet.frontend import nn, xp
from rabbet.frontend.nn.quantized.fixed_point import fixed_point_multiply
from rabbet.graph import NDArray, dtypes

_EDGES = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 1e-6, 10, -10, 80, -80, 100, -120, np.inf, -np.inf, np.nan]


def _floats(dtype: Any) -> NDArray:
    return np.concatenate([_EDGES, 3 * sample(18, dtype="float64")]).astype(dtype)


def _integers(dtype: Any) -> NDArray:
    low, high = dtypes.extremes(np.dtype(dtype))
    return np.array(
        [n for n in (0, 1, 2, 3, 7, 8, 33, 100, -1, -2, -7, low, low + 1, high - 1, high) if n >= low], dtype
    )


def _each(names: str) -> Callable[..., list[Any]]:
    return lambda *operands: [getattr(xp, name)(*operands) for name in names.split()]


def _pairs(x: NDArray) -> list[NDArray]:
    """Operands that broadcast to every pair of the values."""
    return [x[:, None], x[None, :]]


def _casts(x: Any) -> list[Any]:
    names = ("bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64", "float32")
    return [xp.astype(x, np.dtype(name)) for name in names]


def _requantize(*operands: Any, shifts: tuple[int, ...]) -> list[Any]:
    multipliers = np.resize(np.array([2**30, 1583594044, 2**31 - 1], np.int32), 35)
    return [
        fixed_point_multiply(x, multipliers, np.resize(np.array(shifts, np.int32), 35), roundings=2) for x in operands
    ]


_SUMS = np.arange(-1100, 1100, dtype=np.int32)[:, None] * np.ones(35, np.int32)
_FLOAT_UNARY = {
    "rounding": "abs negative sign ceil floor trunc round isnan isinf isfinite signbit",
    "exponential": "sqrt exp expm1 log log1p log2 log10 tanh reciprocal square",
    "trigonometric": "sin cos tan asin acos atan sinh cosh asinh acosh atanh",
}
_COMPARISONS = "equal not_equal less less_equal greater greater_equal maximum minimum"
_FLOAT_BINARY = {
    "arithmetic": "add subtract multiply divide copysign",
    "comparisons": _COMPARISONS,
    "powers": "pow atan2 hypot",
    "division": "floor_divide remainder",
}
_INTEGER_BINARY = {
    "arithmetic": "add subtract multiply bitwise_and bitwise_or bitwise_xor",
    "comparisons": _COMPARISONS,
    "division": "floor_divide remainder",
    "shifts": "bitwise_left_shift bitwise_right_shift",
}

ELEMENTWISE = [
    *(
        Case(f"{family}-{dtype}", _each(names), [_floats(dtype)], each_element=True)
        for family, names in _FLOAT_UNARY.items()
        for dtype in ("float32", "float64")
    ),
    *(Case(f"{name}-float32", _each(names), _pairs(_floats("float32")), True) for name, names in _FLOAT_BINARY.items()),
    *(
        Case(f"{family}-{dtype}", _each(names), _pairs(_integers(dtype)))
        for family, names in _INTEGER_BINARY.items()
        for dtype in ("int8", "uint16", "int32", "int64")
    ),
    *(
        Case(f"unary-{t}", _each("abs negative sign bitwise_invert"), [_integers(t)])
        for t in ("int8", "uint32", "int64")
    ),
    *(
        Case(f"half-{np.dtype(dtype).name}", _each("add multiply maximum less"), _pairs(_floats(dtype)), True)
        for dtype in (dtypes.float16, dtypes.bfloat16)
    ),
    Case("logic", _each("logical_and logical_or logical_xor equal"), _pairs(np.array([False, True]))),
    Case("where", xp.where, [sample(5, 1, dtype=bool), sample(5, 19), sample(19)]),
    Case(
        "cast-float32",
        _casts,
        [np.concatenate([_floats("float32"), np.array([3e9, -3e9, 2**31, 1e19, 255.5], np.float32)])],
    ),
    *(Case(f"cast-{dtype}", _casts, [_integers(dtype)], True) for dtype in ("int8", "uint8", "int64")),
    Case("cast-bool", _casts, [sample(21, dtype=bool)]),
    Case(
        "cast-rounds-to-half",
        lambda x: [xp.astype(xp.astype(x, t), xp.float32) == x for t in (dtypes.float16, dtypes.bfloat16)],
        [np.array([1, 1 + 2**-9, 1 + 2**-12, 65504, 1e5, np.nan], np.float32)],
    ),
    Case("product-is-rounded-before-a-sum", lambda x, y: x * x - y == 0, [sample(67), sample(67) ** 2]),
    Case("activations", lambda x: [nn.relu(x), nn.relu6(x), nn.leaky_relu(x), nn.erf(x)], [_floats("float32")], True),
    Case("gates", lambda x: [nn.sigmoid(x), nn.gelu(x), nn.gelu(x, approximate=True)], [_floats("float32")]),
    *(
        Case(f"fixed-point-multiply-{name}", partial(_requantize, shifts=shifts), [_integers("int32")[:, None], _SUMS])
        for name, shifts in (("right", (-1, -2, -9, -31)), ("any", (0, 1, -1, -9)))
    ),
    Case("scalars", lambda x, y: x * y + 1, [sample(), sample(seed=1)]),
    Case("long-chain", lambda x, y: xp.tanh(x * y + 1) * xp.exp(-x) - y, [sample(70001), sample(70001, seed=1)]),
    Case("bias-of-3-channels", lambda x: x * sample(3) + sample(11, 1), [sample(2, 9, 11, 3)]),
    Case("complex", lambda x, y: xp.abs(x * y + x), [sample(9, dtype="complex64") * 1j, sample(9, dtype="complex64")]),
]

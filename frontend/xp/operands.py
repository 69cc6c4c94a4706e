"""From what users pass to what the strict primitives take: promoted dtypes, equal ranks and non-negative axes."""

import operator
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any, TypeAlias

import numpy as np

from rabbet.frontend.array import Array, ArrayIndexError, ArrayTypeError, as_array
from rabbet.graph import DType, ModelError, Op, Shape, ShapeError, Value, constant, dtypes
from rabbet.graph import primitives as p
from rabbet.graph.dtypes import Category

Axes: TypeAlias = int | Sequence[int] | None

SCALARS: dict[type, DType] = {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float64, complex: dtypes.complex128}
"""Python's numbers, each with its default dtype. Beside an array they take its dtype, if that is of their kind."""


def value_of(x: Any) -> Value:
    return x.value if isinstance(x, Array) else as_array(x).value


def as_dtype(dtype: Any) -> DType:
    """The dtype that a dtype, a NumPy type or a name stands for."""
    try:
        result: DType = np.dtype(dtype)
    except TypeError:
        raise ArrayTypeError(f"{dtype!r} is not a dtype") from None
    if not dtypes.is_supported(result):
        raise ArrayTypeError(f"arrays cannot hold {result}")
    return result


@cache
def promote(first: DType, second: DType) -> DType:
    """The standard's promotion, and NumPy's where the standard is silent."""
    if first == second:
        return first
    if Category.STORAGE in (dtypes.category(first), dtypes.category(second)):
        raise ArrayTypeError(f"{first} and {second} have no common dtype; convert one with xp.astype")
    if dtypes.bfloat16 in (first, second):
        other = second if first == dtypes.bfloat16 else first
        return dtypes.bfloat16 if other.itemsize == 1 else np.promote_types(dtypes.float32, other)
    return np.promote_types(first, second)


@cache
def _promote_scalar(dtype: DType, scalar: type) -> DType:
    category = dtypes.category(dtype)
    if scalar is complex and category is Category.FLOAT:
        return promote(dtype, dtypes.complex64)
    too_narrow = {bool: Category(0), int: Category.BOOL, float: Category.BITS, complex: Category.BITS}[scalar]
    return SCALARS[scalar] if category in too_narrow else dtype


def common_dtype(strong: Sequence[DType], scalars: Sequence[type]) -> DType:
    """The result type of arrays of some dtypes, and Python numbers of some types."""
    return reduce(_promote_scalar, scalars, reduce(promote, strong) if strong else dtypes.bool_)


def floating(dtype: DType) -> DType:
    """The dtype in which a function of real numbers takes `dtype`."""
    return dtypes.float64 if dtype.kind in "biu" else dtype


def scalar(number: Any, dtype: DType, rank: int = 0) -> Value:
    try:
        with np.errstate(over="ignore"):
            return constant(np.array(number, dtype, ndmin=rank))
    except (OverflowError, TypeError, ValueError):
        raise ArrayTypeError(f"{number!r} does not fit {dtype}") from None


def cast(x: Value, dtype: DType) -> Value:
    return x if x.type.dtype == dtype else p.cast(x, dtype=dtype)


def reshaped(x: Value, shape: Shape) -> Value:
    return x if x.type.shape == shape else p.reshape(x, shape=shape)


def ranked(x: Value, rank: int) -> Value:
    """`x` with leading extents of 1 added."""
    shape = x.type.shape
    return x if len(shape) >= rank else p.reshape(x, shape=(1,) * (rank - len(shape)) + shape)


def transposed(x: Value, axes: Sequence[int]) -> Value:
    return x if list(axes) == list(range(x.ndim)) else p.transpose(x, axes=tuple(axes))


def stretched(x: Value, shape: Shape) -> Value:
    """`x` broadcast to `shape`."""
    if x.ndim > len(shape) or any(m not in (1, n) for m, n in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ShapeError(f"{x.type} cannot be broadcast to the shape {shape}")
    x = ranked(x, len(shape))
    return x if x.shape == shape else p.broadcast(x, shape=shape)


def filled(shape: Shape, number: Any, dtype: DType) -> Value:
    return stretched(scalar(number, dtype, len(shape)), shape)


def promoted(*operands: Any, inexact: bool = False) -> list[Value]:
    """The operands in their common dtype, which `inexact` makes a floating one."""
    values = [x if type(x) in SCALARS else value_of(x) for x in operands]
    strong = [x.type.dtype for x in values if type(x) is Value]
    dtype = common_dtype(strong, [type(x) for x in values if type(x) is not Value])
    dtype = floating(dtype) if inexact else dtype
    return [cast(x, dtype) if type(x) is Value else scalar(x, dtype) for x in values]


def aligned(op: Op, *values: Value) -> Array:
    """An elementwise operator on values of any ranks."""
    rank = max([len(x.type.shape) for x in values])
    try:
        return Array(op(*[ranked(x, rank) for x in values]))
    except ModelError as error:
        # The message shows the shapes that the user wrote, not those with 1s added.
        problem = str(error).rpartition(": ")[2]
        raise type(error)(f"{op.name} of {' and '.join(str(x.type) for x in values)}: {problem}") from None


def unary(op: Op, x: Any, *, inexact: bool = False) -> Array:
    value = value_of(x)
    return Array(op(cast(value, floating(value.dtype)) if inexact else value))


def binary(op: Op, x1: Any, x2: Any, *, inexact: bool = False) -> Array:
    return aligned(op, *promoted(x1, x2, inexact=inexact))


def axis_of(x: Value | Array, axis: int, added: int = 0) -> int:
    """`axis` counted from the front, among the axes of `x` and some that are being added."""
    rank = x.ndim + added
    if not -rank <= (axis := operator.index(axis)) < rank:
        raise ArrayIndexError(f"axis {axis} is out of range for {value_of(x).type}")
    return axis % rank


def axes_of(x: Value, axes: Axes, added: int = 0) -> tuple[int, ...]:
    """The axes counted from the front, in the order given. None stands for all."""
    if axes is None:
        return tuple(range(x.ndim))
    result = tuple(axis_of(x, axis, added) for axis in integers(axes))
    if len(set(result)) < len(result):
        raise ModelError(f"the axes {axes} of {x.type} repeat")
    return result


def integers(numbers: Any) -> tuple[int, ...]:
    """One integer or several, as a tuple of Python ints."""
    several = isinstance(numbers, tuple | list | range) or getattr(numbers, "ndim", 0) > 0
    return tuple(map(operator.index, numbers)) if several else (operator.index(numbers),)


def without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(n for axis, n in enumerate(shape) if axis not in axes)


def sliced(x: Value, axis: int, part: slice) -> Value:
    """`x` sliced along one axis."""
    return windowed(x, [range(n)[part] if i == axis else range(n) for i, n in enumerate(x.shape)])


def windowed(x: Value, ranges: Sequence[range]) -> Value:
    """The elements of `x` whose index along each axis is in that axis's range."""
    shape = tuple(map(len, ranges))
    steps = tuple(along.step if len(along) > 1 else 1 for along in ranges)
    if shape == x.shape and all(step == 1 for step in steps):
        return x
    return p.slice(x, starts=tuple(along.start if along else 0 for along in ranges), steps=steps, shape=shape)


def joined(parts: Sequence[Value], axis: int) -> Value:
    """The parts concatenated, less those that are empty along `axis`."""
    filled_parts = [x for x in parts if x.shape[axis]] or [parts[0]]
    return filled_parts[0] if len(filled_parts) == 1 else p.concat(*filled_parts, axis=axis)

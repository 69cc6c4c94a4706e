"""From what users pass to what the strict primitives take: promoted dtypes, equal ranks and non-negative axes."""

import operator
from collections.abc import Sequence
from functools import cache, reduce
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rabbet.frontend.array import Array, ArrayIndexError, ArrayTypeError, as_array
from rabbet.frontend.sizes import hope
from rabbet.graph import (
    DType,
    ModelError,
    Op,
    Shape,
    ShapeError,
    TensorType,
    Value,
    constant,
    dims,
    dtypes,
    require,
    shape_arithmetic,
)
from rabbet.graph import primitives as p
from rabbet.graph.conditions import assume, provably
from rabbet.graph.dtypes import Category
from rabbet.graph.limits import admit_table
from rabbet.graph.primitives.elementwise import is_equal_or_stretches
from rabbet.graph.primitives.movement import replaced

Axes: TypeAlias = int | Sequence[int] | None

SCALARS: dict[type, DType] = {
    bool: dtypes.bool_,
    int: dtypes.int64,
    dims.Dim: dtypes.int64,
    float: dtypes.float64,
    complex: dtypes.complex128,
}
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
    category, scalar = dtypes.category(dtype), int if scalar is dims.Dim else scalar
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
    if dims.is_open(number):
        return ranked(shape_arithmetic.from_sizes(number, dtype), rank)
    try:
        with np.errstate(over="ignore"):
            return constant(np.array(number, dtype, ndmin=rank))
    except (OverflowError, TypeError, ValueError):
        raise ArrayTypeError(f"{number!r} does not fit {dtype}") from None


def cast(x: Value, dtype: DType) -> Value:
    return x if x.type.dtype == dtype else p.cast(x, dtype=dtype)


def reshaped(x: Value, shape: Shape) -> Value:
    return x if dims.same(x.type.shape, shape) else p.reshape(x, shape=shape)


def ranked(x: Value, rank: int) -> Value:
    """`x` with leading extents of 1 added."""
    shape = x.type.shape
    return x if len(shape) >= rank else p.reshape(x, shape=(1,) * (rank - len(shape)) + shape)


def transposed(x: Value, axes: Sequence[int]) -> Value:
    return x if list(axes) == list(range(x.ndim)) else p.transpose(x, axes=tuple(axes))


def stretched(x: Value, shape: Shape) -> Value:
    """`x` broadcast to `shape`."""
    if x.ndim > len(shape) or not all(map(is_equal_or_stretches, x.shape[::-1], shape[::-1])):
        raise ShapeError(f"{x.type} cannot be broadcast to the shape {shape}")
    x = ranked(x, len(shape))
    return x if dims.same(x.shape, shape) else p.broadcast(x, shape=shape)


def filled(shape: Shape, number: Any, dtype: DType) -> Value:
    return stretched(scalar(number, dtype, len(shape)), shape)


def promoted(*operands: Any, inexact: bool = False) -> list[Value]:
    """The operands in their common dtype, which `inexact` makes a floating one."""
    values = [x if type(x) in SCALARS else value_of(x) for x in operands]
    strong = [x.type.dtype for x in values if isinstance(x, Value)]
    dtype = common_dtype(strong, [type(x) for x in values if not isinstance(x, Value)])
    dtype = floating(dtype) if inexact else dtype
    return [cast(x, dtype) if isinstance(x, Value) else scalar(x, dtype) for x in values]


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
        raise ArrayIndexError(f"axis {axis} is out of range for {TensorType(x.shape, x.dtype)}")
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
    """One integer or several, as a tuple of Python ints. An open size stays open."""
    several = isinstance(numbers, tuple | list | range) or getattr(numbers, "ndim", 0) > 0
    return tuple(map(dims.as_size, numbers)) if several else (dims.as_size(numbers),)


def without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(n for axis, n in enumerate(shape) if axis not in axes)


class Span(NamedTuple):
    """Evenly spaced indices along an axis: a `range` whose start and length may be open."""

    start: int
    length: int
    step: int = 1

    @staticmethod
    def of(part: slice, extent: int) -> "Span":
        """The indices that a Python slice takes from an axis."""
        start, stop = (None if x is None else dims.as_size(x) for x in (part.start, part.stop))
        step = 1 if part.step is None else operator.index(part.step)
        if not dims.is_open(start, stop, extent) or not step:
            along = range(extent)[start:stop:step]
            return Span(along.start, len(along), step)
        # A window of a fixed width that slides with a loop's counter.
        if start is not None and stop is not None and dims.is_open(start) and not dims.is_open(width := stop - start):  # noqa: SIM102
            if step > 0 and width > 0 and hope(start >= 0, stop <= extent):
                return Span(start, dims.ceil_divide(width, step), step)
        low, high = (0, extent) if step > 0 else (-1, extent - 1)

        def inside(index: int) -> int:
            return dims.clamp(index + extent * dims.indicator(index < 0), low, high)

        first, last = (low, high) if step > 0 else (high, low)
        first, last = first if start is None else inside(start), last if stop is None else inside(stop)
        return Span(first, dims.ceil_divide(dims.maximum((last - first) * (1 if step > 0 else -1), 0), abs(step)), step)


def sliced(x: Value, axis: int, part: slice) -> Value:
    """`x` sliced along one axis."""
    return spanned(x, axis, Span.of(part, x.shape[axis]))


def spanned(x: Value, axis: int, span: Span) -> Value:
    """The elements of `x` whose index along one axis is in a span, on the caller's word that it lies inside."""
    return windowed(x, [span if i == axis else Span(0, n) for i, n in enumerate(x.shape)])


def pieces(x: Array, lengths: Sequence[int], axis: int) -> list[Array]:
    """`x` cut into consecutive parts along an axis."""
    axis = axis_of(x, axis)
    fits = assume(sum(lengths) == x.shape[axis], *[n >= 0 for n in lengths])
    require(fits, f"axis {axis} of the shape {x.shape} does not split into {list(lengths)}")
    ends = zip(lengths, accumulate(lengths), strict=True)
    return [Array(spanned(x.value, axis, Span(end - n, n))) for n, end in ends]


def windowed(x: Value, spans: Sequence[Span]) -> Value:
    """The elements of `x` whose index along each axis is in that axis's span."""
    shape = tuple(along.length for along in spans)
    steps = tuple(1 if provably(along.length <= 1) else along.step for along in spans)
    if dims.same(shape, x.shape) and all(step == 1 for step in steps):
        return x
    starts = tuple(0 if dims.same(along.length, 0) else along.start for along in spans)
    return p.slice(x, starts=starts, steps=steps, shape=shape)


def joined(parts: Sequence[Value], axis: int) -> Value:
    """The parts concatenated, less those that are empty along `axis`."""
    filled_parts = [x for x in parts if not dims.same(x.shape[axis], 0)] or [parts[0]]
    return filled_parts[0] if len(filled_parts) == 1 else p.concat(*filled_parts, axis=axis)


def counted(length: int, rank: int = 1, axis: int = 0) -> Value:
    """The int64 indices along an axis, with an extent of 1 along the others."""
    admit_table(dims.lower_bound(length))
    return p.iota(shape=replaced((1,) * rank, axis, length), axis=axis, dtype=dtypes.int64)


def index_grid(shape: Shape) -> list[Array]:
    """Each element's coordinates, as an array for each axis that broadcasts to the shape."""
    return [Array(counted(n, len(shape), axis)) for axis, n in enumerate(shape)]

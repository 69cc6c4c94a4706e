"""Distinct elements and membership. Each NaN is distinct, and the two zeros are not."""

from typing import NamedTuple

from rabbet.frontend.array import Array, ArrayLike, as_array
from rabbet.frontend.xp.arithmetic import imag, minimum, real
from rabbet.frontend.xp.creation import ones, zeros
from rabbet.frontend.xp.manipulation import concat, reshape
from rabbet.frontend.xp.operands import promoted
from rabbet.frontend.xp.searching import argsort, nonzero, searchsorted, sort
from rabbet.frontend.xp.statistics import any, cumulative_sum, diff
from rabbet.graph import dims, dtypes

__all__ = ["isin", "unique_all", "unique_counts", "unique_inverse", "unique_values"]

# Up to this many members, comparing with each is cheaper than sorting and searching them.
_FEW_MEMBERS = 64


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def unique_all(x: ArrayLike, /) -> UniqueAll:
    """The distinct elements in ascending order, where each first occurs, which each element is, and their counts."""
    array = as_array(x)
    flat = reshape(array, array.size)
    order = _order(flat)
    ordered = flat[order]
    is_first = concat([ones(dims.minimum(1, flat.size), dtype=dtypes.bool_), ordered[1:] != ordered[:-1]])
    (starts,) = nonzero(is_first)
    inverse = zeros(flat.size, dtype=dtypes.int64)
    inverse[order] = cumulative_sum(is_first) - 1
    counts = diff(starts, append=as_array([flat.size]))
    return UniqueAll(ordered[starts], order[starts], reshape(inverse, array.shape), counts)


def unique_counts(x: ArrayLike, /) -> UniqueCounts:
    """The distinct elements in ascending order, and how often each occurs."""
    unique = unique_all(x)
    return UniqueCounts(unique.values, unique.counts)


def unique_inverse(x: ArrayLike, /) -> UniqueInverse:
    """The distinct elements in ascending order, and which of them each element of `x` is."""
    unique = unique_all(x)
    return UniqueInverse(unique.values, unique.inverse_indices)


def unique_values(x: ArrayLike, /) -> Array:
    """The distinct elements in ascending order."""
    return unique_all(x).values


def isin(x1: ArrayLike, x2: ArrayLike, /, *, invert: bool = False) -> Array:
    """Whether each element of `x1` is among those of `x2`, or with `invert` whether it is not."""
    sought, members = map(Array, promoted(x1, x2))
    members = reshape(members, members.size)
    if dims.is_open(members.size) or members.size <= _FEW_MEMBERS or members.dtype.kind == "c":
        found = any(sought[..., None] == members, axis=-1)
    else:
        members = sort(members)
        found = members[minimum(searchsorted(members, sought), members.size - 1)] == sought
    return ~found if invert else found


def _order(x: Array) -> Array:
    if x.dtype.kind != "c":
        return argsort(x)
    by_imaginary = argsort(imag(x))
    return by_imaginary[argsort(real(x)[by_imaginary])]

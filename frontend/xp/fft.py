"""Discrete Fourier transforms: the standard's `fft` extension.

`n` and `s` cut the input, or pad it with zeros, to that length. `norm` names the direction that is divided by the
length; with "ortho", both are divided by its square root.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from rabbet.frontend.array import Array, ArrayLike, as_array
from rabbet.frontend.xp.arithmetic import conj, real
from rabbet.frontend.xp.creation import arange, asarray
from rabbet.frontend.xp.logic import where
from rabbet.frontend.xp.manipulation import roll
from rabbet.frontend.xp.operands import (
    Axes,
    Span,
    axes_of,
    axis_of,
    cast,
    floating,
    joined,
    promote,
    scalar,
    sliced,
    spanned,
    value_of,
)
from rabbet.graph import DType, ModelError, Value, dims, dtypes, require
from rabbet.graph import primitives as p
from rabbet.graph.conditions import assume

__all__ = [
    "fft", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifftn", "ifftshift", "ihfft", "irfft", "irfftn", "rfft",
    "rfftfreq", "rfftn",
]  # fmt: skip

Norm: TypeAlias = Literal["backward", "ortho", "forward"]
Sizes: TypeAlias = Sequence[int] | None

# The power of the length by which the forward transform is divided. The inverse is divided by the rest.
_POWERS = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}


def fft(x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The transform along one axis."""
    return _transform(value_of(x), n, axis, norm, inverse=False)


def ifft(x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `fft`."""
    return _transform(value_of(x), n, axis, norm, inverse=True)


def rfft(x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The transform of real numbers, at the non-negative frequencies only."""
    return _first_half(fft(_real(x), n=n, axis=axis, norm=norm), axis)


def irfft(x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `rfft`: `n` real numbers, by default an even count."""
    return real(ifft(_mirrored(value_of(x), n, axis), axis=axis, norm=norm))


def hfft(x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The `n` real numbers that are the transform of a signal with Hermitian symmetry, given its first half."""
    return real(fft(_mirrored(value_of(x), n, axis), axis=axis, norm=norm))


def ihfft(x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
    """The inverse of `hfft`."""
    return _first_half(ifft(_real(x), n=n, axis=axis, norm=norm), axis)


def fftn(x: ArrayLike, /, *, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Array:
    """The transform along several axes, by default all."""
    result = as_array(x)
    for n, axis in _passes(result.value, s, axes):
        result = fft(result, n=n, axis=axis, norm=norm)
    return result


def ifftn(x: ArrayLike, /, *, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Array:
    """The inverse of `fftn`."""
    result = as_array(x)
    for n, axis in _passes(result.value, s, axes):
        result = ifft(result, n=n, axis=axis, norm=norm)
    return result


def rfftn(x: ArrayLike, /, *, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Array:
    """The transform of real numbers along several axes, with only the non-negative frequencies of the last."""
    *others, (n, axis) = _passes(value_of(x), s, axes)
    result = rfft(x, n=n, axis=axis, norm=norm)
    for n, axis in others:
        result = fft(result, n=n, axis=axis, norm=norm)
    return result


def irfftn(x: ArrayLike, /, *, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Array:
    """The inverse of `rfftn`."""
    *others, (last_n, last_axis) = _passes(value_of(x), s, axes)
    for n, axis in others:
        x = ifft(x, n=n, axis=axis, norm=norm)
    return irfft(x, n=last_n, axis=last_axis, norm=norm)


def fftfreq(n: int, /, *, d: float = 1.0, dtype: DType | None = None, device: str | None = None) -> Array:
    """The frequency of each result of `fft`, for `n` samples that are `d` apart."""
    places = arange(n)
    return _frequencies(where(2 * places < n, places, places - n), n, d, dtype, device)


def rfftfreq(n: int, /, *, d: float = 1.0, dtype: DType | None = None, device: str | None = None) -> Array:
    """The frequency of each result of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies(arange(n // 2 + 1), n, d, dtype, device)


def _frequencies(cycles: Array, n: int, gap: float, dtype: DType | None, device: str | None) -> Array:
    require(n > 0, f"{n} samples have no frequencies")
    return asarray(cycles * (1 / (as_array(n) * float(gap))), dtype=dtype, device=device)


def fftshift(x: ArrayLike, /, *, axes: Axes = None) -> Array:
    """A spectrum with its zero frequency moved to the centre."""
    value = value_of(x)
    along = axes_of(value, axes)
    return roll(Array(value), [value.shape[axis] // 2 for axis in along], axis=along)


def ifftshift(x: ArrayLike, /, *, axes: Axes = None) -> Array:
    """The inverse of `fftshift`."""
    value = value_of(x)
    along = axes_of(value, axes)
    return roll(Array(value), [-(value.shape[axis] // 2) for axis in along], axis=along)


def _transform(x: Value, n: int | None, axis: int, norm: Norm, *, inverse: bool) -> Array:
    require(norm in _POWERS, f"norm is one of {', '.join(map(repr, _POWERS))}, not {norm!r}")
    axis = axis_of(x, axis)
    n = _length(x, x.shape[axis] if n is None else n)
    x = cast(_resized(x, n, axis), promote(floating(x.dtype), dtypes.complex64))
    result = Array(p.fft(x, axis=axis, inverse=inverse))
    if not (power := _POWERS[norm]):
        return result
    return result * asarray(as_array(n) ** (power if inverse else -power), dtype=result.dtype)


def _length(x: Value, n: int) -> int:
    if not assume(n >= 1):
        raise ModelError(f"a transform of {x.type} cannot have the length {n}")
    return dims.as_size(n)


def _resized(x: Value, n: int, axis: int) -> Value:
    x = spanned(x, axis, Span(0, dims.minimum(n, x.shape[axis])))
    padding = tuple((0, n - extent if i == axis else 0) for i, extent in enumerate(x.shape))
    return x if dims.same(x.shape[axis], n) else p.pad(x, scalar(0, x.dtype), padding=padding)


def _real(x: ArrayLike) -> Array:
    array = as_array(x)
    if array.dtype.kind == "c":
        raise ModelError(f"{array.value.type} is not real; use fft or ifft")
    return array


def _first_half(x: Array, axis: int) -> Array:
    return Array(sliced(x.value, axis_of(x.value, axis), slice(x.shape[axis] // 2 + 1)))


def _mirrored(x: Value, n: int | None, axis: int) -> Array:
    """The Hermitian sequence of length `n` that begins with `x`."""
    axis = axis_of(x, axis)
    n = _length(x, 2 * (x.shape[axis] - 1) if n is None else n)
    half = _resized(x, n // 2 + 1, axis)
    rest = spanned(half, axis, Span((n - 1) // 2, n - half.shape[axis], -1))
    return Array(joined([half, conj(Array(rest)).value], axis))


def _passes(x: Value, s: Sizes, axes: Sizes) -> list[tuple[int | None, int]]:
    """The length and the axis of each transform."""
    along = axes_of(x, range(-len(s), 0) if axes is None and s is not None else axes)
    require(s is None or len(s) == len(along), f"the lengths {s} do not match the axes {axes}")
    if s is None:
        return [(None, axis) for axis in along]
    return [(x.shape[axis] if dims.same(n, -1) else n, axis) for n, axis in zip(s, along, strict=True)]

"""Operators that work along axes: reductions, sums, sorting, normalising and the Fourier transform."""

from collections.abc import Callable
from math import pi, prod

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.quantized import Quantized, arithmetic, fixed_point, normalization
from rabbet.frontend.tflite.operators.options import activated, activated_encoding
from rabbet.frontend.tflite.table import Call, integer, integers, operator, prescribe, quantized, size, sizes
from rabbet.frontend.xp.operands import axis_of
from rabbet.graph import dims, dtypes

_PICKS: dict[str, Callable[..., Array]] = {
    "REDUCE_MAX": xp.max, "REDUCE_MIN": xp.min, "REDUCE_ANY": xp.any, "REDUCE_ALL": xp.all,
}  # fmt: skip


@operator(*_PICKS, moves=True)
def pick(call: Call, x: Array, axes: Array) -> Array:
    return _PICKS[call.op](x, axis=_axes(x, axes), keepdims=call.options.keep_dims)


@operator("SUM", "REDUCE_PROD")
def total(call: Call, x: Array, axes: Array) -> Array:
    reduce = xp.sum if call.op == "SUM" else xp.prod
    return reduce(x, axis=_axes(x, axes), dtype=x.dtype, keepdims=call.options.keep_dims)


@operator("MEAN")
def mean(call: Call, x: Array, axes: Array) -> Array:
    along = _axes(x, axes)
    if not dtypes.is_integer(x.dtype):
        return xp.mean(x, axis=along, keepdims=call.options.keep_dims)
    sums = xp.sum(x, axis=along, dtype=dtypes.int64, keepdims=call.options.keep_dims)
    return xp.astype(fixed_point.divide_towards_zero(sums, prod(x.shape[axis] for axis in along)), x.dtype)


@quantized("SUM", "MEAN", "REDUCE_PROD")
def quantized_reduction(call: Call, x: Quantized, axes: Array) -> Array:
    along = _axes(x.stored, axes)
    if call.op == "REDUCE_PROD":
        result = arithmetic.product(x, along, call.encoding)
    else:
        result = arithmetic.total(x, along, call.encoding, mean=call.op == "MEAN")
    return result if call.options.keep_dims else xp.squeeze(result, along)


def _axes(x: Array, axes: Array) -> tuple[int, ...]:
    return tuple(sorted({axis_of(x, axis) for axis in integers(axes)})) if x.ndim else ()


@operator("ARG_MAX", "ARG_MIN", moves=True)
def arg_extreme(call: Call, x: Array, axis: Array) -> Array:
    return xp.astype((xp.argmax if call.op == "ARG_MAX" else xp.argmin)(x, axis=integer(axis)), call.dtype)


@operator("CUMSUM")
def cumsum(call: Call, x: Array, axis: Array) -> Array:
    along, exclusive = axis_of(x, integer(axis)), bool(call.options.exclusive)
    flipped = (along,) if call.options.reverse else ()
    sums = xp.cumulative_sum(xp.flip(x, axis=flipped), axis=along, dtype=x.dtype, include_initial=exclusive)
    return xp.flip(sums[tuple(map(slice, x.shape))], axis=flipped)


@operator("TOPK_V2", moves=True)
def top_k(call: Call, x: Array, k: Array) -> tuple[Array, Array]:
    values, indices = nn.top_k(x, size(k))
    return values, xp.astype(indices, str(call.output(1).dtype))


@operator("UNIQUE", moves=True)
def unique(call: Call, x: Array) -> tuple[Array, Array]:
    """The values come in the order of their first appearance."""
    values, first, inverse, _ = xp.unique_all(x)
    order = xp.argsort(first)
    return xp.take(values, order), xp.astype(xp.take(xp.argsort(order), inverse), str(call.output(1).dtype))


@operator("L2_NORMALIZATION")
def l2_normalization(call: Call, x: Array) -> Array:
    return activated(call, nn.l2_normalize(x, epsilon=1e-6))


@quantized("L2_NORMALIZATION")
def quantized_l2_normalization(call: Call, x: Quantized) -> Array:
    return normalization.l2_normalize(x, activated_encoding(call))


prescribe("L2_NORMALIZATION", int8=(2**-7, 0), uint8=(2**-7, 128))


@operator("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(call: Call, x: Array) -> Array:
    options, window = call.options, 2 * min(call.options.radius, dims.upper_bound(x.shape[-1])) + 1
    return nn.local_response_norm(x, window, alpha=options.alpha, beta=options.beta, bias=options.bias)


@operator("RFFT2D")
def rfft2d(call: Call, x: Array, lengths: Array) -> Array:
    rows, columns = sizes(lengths)
    shape = call.plausible((*x.shape[:-2], rows, columns))
    x = x[..., :rows, :columns]
    x = nn.pad(x, [(0, m - n) for m, n in zip(shape, x.shape, strict=True)])
    # LiteRT works in doubles. Models take roots of faint bins, in which float32's rounding would show.
    half = _real_fft(xp.astype(x, dtypes.float64))
    return xp.astype(half if dims.same(rows, 1) else xp.fft.fft(half, axis=-2), dtypes.complex64)


def _real_fft(x: Array) -> Array:
    """Along the last axis. Pairs of samples go through a complex transform of half the length and memory."""
    if dims.is_open(n := x.shape[-1]) or n % 2:
        return xp.fft.rfft(x)
    pairs = xp.reshape(x, (*x.shape[:-1], n // 2, 2))
    both = xp.fft.fft(pairs[..., 0] + 1j * pairs[..., 1])
    both = xp.concat([both, both[..., :1]], axis=-1)
    turns = -1j * xp.exp(xp.arange(n // 2 + 1, dtype=dtypes.float64) * (-2j * pi / n))
    return both * ((1 + turns) / 2) + xp.conj(xp.flip(both, axis=-1)) * ((1 - turns) / 2)

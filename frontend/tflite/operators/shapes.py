"""Operators that make tensors of a given shape, or rearrange, join and split them."""

import numpy as np

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.quantized import Quantized, tables
from rabbet.frontend.nn.quantized.encoding import round_away, to_float32_precision
from rabbet.frontend.tflite.operators.options import activated, activated_encoding
from rabbet.frontend.tflite.table import Call, integer, integers, operator, quantized, size, sizes
from rabbet.frontend.xp.operands import axis_of, pieces
from rabbet.graph import dims, dtypes, require
from rabbet.graph.conditions import assume
from rabbet.graph.shape_arithmetic import from_sizes


@operator("SHAPE", moves=True)
def shape(call: Call, x: Array) -> Array:
    return Array(from_sizes(x.shape, call.dtype))


@operator("RANK", moves=True)
def rank(call: Call, x: Array) -> Array:
    return xp.asarray(x.ndim, dtype=call.dtype)


@operator("BROADCAST_ARGS")
def broadcast_args(call: Call, first: Array, second: Array) -> Array:
    return Array(from_sizes(xp.broadcast_shapes(sizes(first), sizes(second)), call.dtype))


@operator("FILL", moves=True)
def fill(call: Call, shape: Array, value: Array) -> Array:
    return xp.full(call.plausible(sizes(shape)), xp.reshape(value, ()))


@operator("ZEROS_LIKE", moves=True)
def zeros_like(call: Call, x: Array) -> Array:
    return xp.zeros_like(x)


@operator("RANGE")
def range_(call: Call, start: Array, limit: Array, delta: Array) -> Array:
    first, last, step = (xp.reshape(x, ()) for x in (start, limit, delta))
    if dtypes.is_integer(start.dtype):
        require(size(step) != 0, "it cannot count in steps of 0")
        count = dims.maximum(size(-((xp.astype(first, dtypes.int64) - last) // step)), 0)
    else:
        steps = (last - first) / step
        count = size(xp.astype(xp.where(xp.isfinite(steps), xp.ceil(steps), -1), dtypes.int64))
    return xp.arange(*call.plausible([count]), dtype=start.dtype) * step + first


@operator("RESHAPE", moves=True)
def reshape(call: Call, x: Array, shape: Array | None = None) -> Array:
    if shape is not None and shape.ndim == 1:
        return xp.reshape(x, sizes(shape))
    declared = call.output()
    wanted = call.options.new_shape or tuple(-1 if i in declared.open_axes else n for i, n in enumerate(declared.shape))
    # Old converters wrote [0] for a scalar's shape.
    return xp.reshape(x, () if wanted == (0,) and x.size else wanted)


@operator("SQUEEZE", moves=True)
def squeeze(call: Call, x: Array) -> Array:
    axes = call.options.squeeze_dims or [axis for axis, n in enumerate(x.shape) if n == 1]
    return xp.squeeze(x, sorted({axis_of(x, axis) for axis in axes}))


@operator("EXPAND_DIMS", moves=True)
def expand_dims(call: Call, x: Array, axis: Array) -> Array:
    return xp.expand_dims(x, integer(axis))


@operator("TRANSPOSE", moves=True)
def transpose(call: Call, x: Array, axes: Array) -> Array:
    return xp.permute_dims(x, integers(axes))


@operator("REVERSE_V2", moves=True)
def reverse(call: Call, x: Array, axes: Array) -> Array:
    return xp.flip(x, axis=integers(axes))


@operator("BROADCAST_TO", moves=True)
def broadcast_to(call: Call, x: Array, shape: Array) -> Array:
    return xp.broadcast_to(x, call.plausible(sizes(shape)))


@operator("TILE", moves=True)
def tile(call: Call, x: Array, multiples: Array) -> Array:
    counts = sizes(multiples)
    call.plausible([n * count for n, count in zip(x.shape, counts, strict=True)])
    return xp.tile(x, counts)


@operator("CONCATENATION")
def concatenation(call: Call, *parts: Array) -> Array:
    return activated(call, xp.concat(parts, axis=call.options.axis))


@quantized("CONCATENATION")
def quantized_concatenation(call: Call, *parts: Quantized) -> Array:
    def converted(x: Quantized) -> Array:
        # Beyond this factor a single step saturates, and float32 may overflow.
        ratio = to_float32_precision(x.scale * to_float32_precision(1 / call.encoding.scale))
        factor = np.minimum(ratio, 2.0**16).astype(np.float32)
        steps = xp.astype(x.stored, dtypes.float32) * factor - x.zero_point.astype(np.float32) * factor
        return call.encoding.round(round_away(steps))

    alike = [x.stored if x.encoding.matches(call.encoding) else tables.tabulated(converted, x) for x in parts]
    return activated_encoding(call).clamp(xp.concat(alike, axis=call.options.axis))


@operator("PACK", moves=True)
def pack(call: Call, *parts: Array) -> Array:
    return xp.stack(parts, axis=call.options.axis)


@operator("UNPACK", moves=True)
def unpack(call: Call, x: Array) -> tuple[Array, ...]:
    count = x.shape[axis_of(x, call.options.axis)]
    require(count == len(call.operator.outputs), f"it gives {count} outputs, and the file lists another number")
    return xp.unstack(x, axis=call.options.axis)


@operator("SPLIT", moves=True)
def split(call: Call, axis: Array, x: Array) -> list[Array]:
    along, count = axis_of(x, integer(axis)), len(call.operator.outputs)
    return pieces(x, [x.shape[along] // count] * count, along)


@operator("SPLIT_V", moves=True)
def split_v(call: Call, x: Array, lengths: Array, axis: Array) -> list[Array]:
    along, given = axis_of(x, integer(axis)), sizes(lengths)
    return pieces(x, [n if assume(n != -1) else x.shape[along] - sum(given) - 1 for n in given], along)


@operator("PAD", "PADV2", moves=True)
def pad(call: Call, x: Array, amounts: Array, value: Array | None = None) -> Array:
    return nn.pad(x, _padding(call, x, amounts), value=zero(call) if value is None else xp.reshape(value, ()))


@operator("MIRROR_PAD", moves=True)
def mirror_pad(call: Call, x: Array, amounts: Array) -> Array:
    given = _padding(call, x, amounts)
    fits = assume(*[amount <= n for pair, n in zip(given, x.shape, strict=True) for amount in pair])
    require(fits, f"{given} mirrors more than there is")
    return nn.pad(x, given, mode="symmetric" if call.options.mode else "reflect")


def _padding(call: Call, x: Array, amounts: Array) -> list[tuple[int, int]]:
    given = pairs(amounts)
    require(len(given) == x.ndim, f"the padding {given} does not fit {x.value.type}")
    call.plausible([n + sum(pair) for n, pair in zip(x.shape, given, strict=True)])
    return given


def pairs(amounts: Array) -> list[tuple[int, int]]:
    """An amount before and after each of some axes."""
    flat = sizes(amounts)
    require(len(flat) % 2 == 0 and assume(*[n >= 0 for n in flat]), f"{flat} are not pairs of amounts")
    return list(zip(flat[::2], flat[1::2], strict=True))


def zero(call: Call) -> Array:
    """How the output stores 0."""
    encoding = call.output().encoding
    return xp.astype(0 if encoding is None else encoding.zero_point, call.dtype)

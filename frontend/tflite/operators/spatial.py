"""Pooling, resizing, transposed convolution, and moving blocks between axes."""

import struct
from dataclasses import replace
from math import prod
from typing import Any

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.nn.pooling import Pooling
from rabbet.frontend.nn.quantized import Quantized, products, spatial
from rabbet.frontend.nn.windows import explicit_padding
from rabbet.frontend.tflite.model import Options
from rabbet.frontend.tflite.operators.custom import flexible_options
from rabbet.frontend.tflite.operators.options import activated, activated_encoding, padding, per_axis
from rabbet.frontend.tflite.operators.products import needs_floats, permuted, scaled_sums
from rabbet.frontend.tflite.operators.shapes import pairs, zero
from rabbet.frontend.tflite.table import Call, in_floats, integers, operator, quantized, sizes
from rabbet.graph import Shape, UnsupportedError, dims, require

_POOLS = {"AVERAGE_POOL_2D": nn.avg_pool, "MAX_POOL_2D": nn.max_pool, "L2_POOL_2D": nn.l2_pool}
_POOLS_3D = {
    "AveragePool3D": nn.avg_pool, "AVERAGE_POOL_3D": nn.avg_pool, "MaxPool3D": nn.max_pool, "MAX_POOL_3D": nn.max_pool,
}  # fmt: skip


@operator(*_POOLS, *_POOLS_3D)
def pool(call: Call, x: Array) -> Array:
    return activated(call, (_POOLS | _POOLS_3D)[call.op](x, **_windows(call, x.shape)))


@quantized("AVERAGE_POOL_2D", "MAX_POOL_2D", *_POOLS_3D)
def quantized_pool(call: Call, x: Quantized) -> Array:
    pooling = Pooling.of(x.stored, **_windows(call, x.shape), dilation=1, ceil_mode=False)
    is_max = (_POOLS | _POOLS_3D)[call.op] is nn.max_pool
    pooled = pooling.reduce(x.stored, "max") if is_max else spatial.average_pool(x.stored, pooling)
    return activated_encoding(call).clamp(pooled)


def _windows(call: Call, shape: Shape) -> dict[str, Any]:
    if call.op in _POOLS_3D:
        named = flexible_options(call.operator.custom_options or b"") or {}
        if named.get("data_format", "NDHWC") != "NDHWC" or {*named["ksize"][::4], *named["strides"][::4]} != {1}:
            raise UnsupportedError("it pools along other axes than the three in the middle")
        window, stride, rule = named["ksize"][1:4], named["strides"][1:4], named["padding"].lower()
    else:
        window = call.options.filter_height, call.options.filter_width
        stride, rule = per_axis(call, "stride_{}", 2), padding(call)
    # A window that covers the whole image from every position gains nothing by growing.
    window = [min(size, 2 * dims.upper_bound(n) + 1) for size, n in zip(window, shape[1:-1], strict=True)]
    return {"window": window, "stride": stride, "padding": rule}


@operator("RESIZE_BILINEAR")
@operator("RESIZE_NEAREST_NEIGHBOR", moves=True)
def resize(call: Call, x: Array, size: Array) -> Array:
    return nn.resize_image(
        x,
        _new_size(call, x.shape, size),
        "linear" if call.op == "RESIZE_BILINEAR" else "nearest",
        align_corners=call.options.align_corners,
        half_pixel_centers=call.options.half_pixel_centers,
    )


@quantized("RESIZE_BILINEAR")
def quantized_resize(call: Call, x: Quantized, size: Array) -> Array:
    corners, centres = call.options.align_corners, call.options.half_pixel_centers
    return spatial.resize_bilinear(x.stored, _new_size(call, x.shape, size), align_corners=corners, half_pixel=centres)


def _new_size(call: Call, shape: Shape, size: Array) -> tuple[int, int]:
    batch, _, _, channels = shape
    _, height, width, _ = call.plausible((batch, *sizes(size), channels))
    return height, width


@operator("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def transpose_conv(call: Call, shape: Array, w: Array, x: Array, bias: Array | None = None) -> Array:
    w = xp.permute_dims(w, (1, 2, 3, 0)) if call.op == "TRANSPOSE_CONV" else w.mT
    return activated(call, nn.conv_transpose(x, w, bias, **_transposed(call, sizes(shape), x.shape, w.shape)))


@quantized("TRANSPOSE_CONV")
def quantized_transpose_conv(call: Call, shape: Array, w: Quantized, x: Quantized | Array, bias: Any = None) -> Any:
    if needs_floats(x, w, bias):
        return in_floats(transpose_conv, call, shape, w, x, bias)
    w = permuted(w, (1, 2, 3, 0))
    product = products.transposed_conv(**_transposed(call, sizes(shape), x.shape, w.shape))
    if isinstance(x, Quantized):
        return scaled_sums(call, product, x, w, bias)
    return activated(call, products.with_bias(products.hybrid(product, x, w, (1, 2, 3), asymmetric=True), bias))


@operator("Convolution2DTransposeBias")
def mediapipe_transpose_conv(call: Call, x: Array, w: Array, bias: Array) -> Array:
    """Its options are a C struct, in which padding is 1 for "same" and 2 for "valid"."""
    rule, *strides = struct.unpack_from("<3i", call.operator.custom_options or b"")
    options = Options(padding=rule - 1, stride_w=strides[0], stride_h=strides[1])
    size = [
        n * step if rule == 1 else (n - 1) * step + window
        for n, step, window in zip(x.shape[1:3], strides[::-1], w.shape[1:3], strict=True)
    ]
    as_builtin = replace(call, operator=replace(call.operator, op="TRANSPOSE_CONV", options=options))
    return transpose_conv(as_builtin, as_array([x.shape[0], *size, w.shape[0]]), w, x, bias)


def _transposed(call: Call, result: list[int], x: Shape, w: Shape) -> dict[str, Any]:
    """The options of `nn.conv_transpose`. It undoes the convolution that would take `result` to the input's shape."""
    size, window = tuple(call.plausible(result)[1:-1]), w[:-2]
    strides = per_axis(call, "stride_{}", len(window))
    gaps = per_axis(call, "dilation_{}_factor", 3) if len(window) == 3 else (1, 1)
    amounts, crops = explicit_padding(padding(call), size, window, strides, gaps), []
    for n, m, step, taps, gap, (low, high) in zip(x[1:-1], size, strides, window, gaps, amounts, strict=True):
        span = (taps - 1) * gap + 1
        require((m + low + high - span) // step + 1 == n, f"no convolution takes the shape {result} to {x}")
        crops.append((low, (n - 1) * step + span - low - m))
    call.plausible((prod(strides), *gaps, *w[-2:]))
    return {"stride": strides, "dilation": gaps, "padding": crops}


@operator("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", moves=True)
def move_blocks(call: Call, x: Array) -> Array:
    return (nn.depth_to_space if call.op == "DEPTH_TO_SPACE" else nn.space_to_depth)(x, call.options.block_size)


@operator("SPACE_TO_BATCH_ND", moves=True)
def space_to_batch(call: Call, x: Array, block: Array, amounts: Array) -> Array:
    given = pairs(amounts)
    call.plausible([x.shape[0], *(n + sum(pair) for n, pair in zip(x.shape[1:], given, strict=False)), x.shape[-1]])
    return nn.space_to_batch(x, integers(block), given, zero(call))


@operator("BATCH_TO_SPACE_ND", moves=True)
def batch_to_space(call: Call, x: Array, block: Array, crops: Array) -> Array:
    return nn.batch_to_space(x, integers(block), pairs(crops))

"""What a file may hold. This is a promise to users, while the operators of `rabbet.graph` are free to change.

A layer that is not listed is saved as its expansion, so adding one to rabbet needs no change here. Any change to the
table raises `VERSION`. Where an operator or an attribute is renamed, removed or given another meaning, `MIGRATIONS`
gets a function that brings a manifest of the version before up to date.
"""

from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple, TypeAlias

from rabbet.frontend.archive.fields import (
    Field,
    dtype,
    extent,
    flag,
    graph,
    guard,
    integer,
    integers,
    many,
    one_of,
    pairs,
    real,
    shape,
    sizes,
    symbol,
)

Json: TypeAlias = dict[str, Any]

FORMAT = "rabbet"
VERSION = 3
MANIFEST = "network.json"
TENSORS = "tensors.bin"
BANDED = "attention with more than a bias"
_SINCE_VERSION_2 = {"bind", "sizes", "iota", "top_places", "true_places", "suppress"}
_SINCE_VERSION_3 = {"rms_norm", "update_slice", "blockwise_matmul", "dequantize_blocks", BANDED}


def _with_open_sizes(manifest: Json) -> Json:
    """Version 1 has one graph of fixed shapes, which tells those of its inputs."""
    graph = manifest["graph"]
    inputs = [x | {"shape": y["shape"]} for x, y in zip(manifest["inputs"], graph["inputs"], strict=False)]
    program = {"extents": [x["shape"] for x in inputs], "guards": [], "tensors": manifest["tensors"], "graph": graph}
    return manifest | {"inputs": inputs, "sizes": [], "ranges": {}, "metadata": {}, "programs": [program]}


def oldest_form(manifest: Json, operators: Set[str]) -> Json:
    """A manifest is written in the oldest version that can hold it, which the most releases open."""
    if operators & _SINCE_VERSION_3:
        return manifest
    program, *others = manifest["programs"]
    if others or operators & _SINCE_VERSION_2 or any(manifest[part] for part in ("sizes", "ranges", "metadata")):
        return manifest | {"version": 2}
    kept = {part: manifest[part] for part in ("format", "state", "outputs", "structure", "layers")}
    inputs = [{key: x for key, x in entry.items() if key != "shape"} for entry in manifest["inputs"]]
    return kept | {"version": 1, "inputs": inputs, "tensors": program["tensors"], "graph": program["graph"]}


MIGRATIONS: dict[int, Callable[[Json], Json]] = {1: _with_open_sizes}
"""By the version that each starts from. A version that only adds operators needs none."""


class Signature(NamedTuple):
    operands: range
    attributes: Mapping[str, Field[Any]]


def _takes(operands: int | range, /, **attributes: Field[Any]) -> Signature:
    return Signature(operands if isinstance(operands, range) else range(operands, operands + 1), attributes)


def _at_least(count: int) -> range:
    return range(count, 2**31)


_UNARY = """
    abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh erf exp expm1 floor imag isinf isnan log
    log10 log1p log2 negative real round sign signbit sin sinh sqrt tan tanh trunc
    cholesky eig eigh slogdet
    relu relu6 sigmoid silu
"""
_BINARY = """
    add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign divide equal
    floor_divide fmod hypot less less_equal logaddexp maximum minimum multiply nextafter not_equal pow remainder
    subtract
    matmul solve
    prelu
"""
_REDUCER = one_of("sum", "prod", "max", "min")
_WINDOW: dict[str, Field[Any]] = {"strides": integers, "padding": pairs, "dilation": integers}

OPERATORS = {
    **dict.fromkeys(_UNARY.split(), _takes(1)),
    **dict.fromkeys(_BINARY.split(), _takes(2)),
    "where": _takes(3),
    "cast": _takes(1, dtype=dtype),
    "bitcast": _takes(1, dtype=dtype),
    "reshape": _takes(1, shape=shape),
    "transpose": _takes(1, axes=integers),
    "broadcast": _takes(1, shape=shape),
    "slice": _takes(1, starts=sizes, steps=integers, shape=shape),
    "pad": _takes(2, padding=pairs),
    "concat": _takes(_at_least(1), axis=integer),
    "gather": _takes(_at_least(2), axis=integer),
    "scatter": _takes(_at_least(3), axis=integer, mode=one_of("update", "add", "multiply", "max", "min")),
    "reduce": _takes(1, reducer=_REDUCER, axes=integers),
    "arg_reduce": _takes(1, reducer=one_of("max", "min"), axis=integer),
    "cumulative": _takes(1, reducer=_REDUCER, axis=integer),
    "sort": _takes(1, axis=integer),
    "fft": _takes(1, axis=integer, inverse=flag),
    "conv": _takes(2, **_WINDOW, groups=integer),
    "window_reduce": _takes(1, reducer=_REDUCER, window=sizes, **_WINDOW),
    "qr": _takes(1, full=flag),
    "svd": _takes(1, full=flag),
    "cond": _takes(_at_least(1), then=graph, otherwise=graph),
    "loop": _takes(_at_least(1), body=graph),
    "bind": _takes(1, symbols=many(symbol), guards=many(guard)),
    "sizes": _takes(0, sizes=sizes, shape=shape, dtype=dtype),
    "iota": _takes(0, shape=shape, axis=integer, dtype=dtype),
    "top_places": _takes(1, k=extent, largest=flag),
    "true_places": _takes(1, count=extent),
    "suppress": _takes(4, most=extent),
    "gelu": _takes(1, approximate=flag),
    "softmax": _takes(1, axis=integer),
    "layer_norm": _takes(1, epsilon=real),
    "attention": _takes(range(3, 8), scale=real, nan_to_zero=flag),
    "rms_norm": _takes(1, epsilon=real),
    "update_slice": _takes(3, axis=integer),
    "blockwise_matmul": _takes(range(3, 5), bits=one_of(4, 8), block_size=integer, rounds=flag),
    "dequantize_blocks": _takes(3, block=integers),
    "integer_conv": _takes(4, **_WINDOW, groups=integer),
    "integer_matmul": _takes(4),
    "quantize": _takes(3, dtype=dtype),
    "dequantize": _takes(3),
    "requantize": _takes(3, dtype=dtype),
    "fixed_point_multiply": _takes(3, roundings=one_of(1, 2)),
}

"""How constants are stored: plain, packed into fewer bits than a byte, or sparse."""

from dataclasses import dataclass
from math import prod
from typing import TypeAlias

import ml_dtypes
import numpy as np

from rabbet.graph import DType, NDArray, Shape, dtypes, require
from rabbet.graph.limits import admit_table

TYPES: dict[int, tuple[str, DType | None]] = dict(
    enumerate(
        {
            "FLOAT32": dtypes.float32, "FLOAT16": dtypes.float16, "INT32": dtypes.int32, "UINT8": dtypes.uint8,
            "INT64": dtypes.int64, "STRING": None, "BOOL": dtypes.bool_, "INT16": dtypes.int16,
            "COMPLEX64": dtypes.complex64, "INT8": dtypes.int8, "FLOAT64": dtypes.float64,
            "COMPLEX128": dtypes.complex128, "UINT64": dtypes.uint64, "RESOURCE": dtypes.int32, "VARIANT": None,
            "UINT32": dtypes.uint32, "UINT16": dtypes.uint16, "INT4": dtypes.int8, "BFLOAT16": dtypes.bfloat16,
            "INT2": dtypes.int8, "UINT4": dtypes.uint8, "FLOAT8_E4M3FN": np.dtype(ml_dtypes.float8_e4m3fn),
            "FLOAT8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
        }.items()
    )
)  # fmt: skip
"""The schema's tensor types by number, each with the dtype that holds it. A resource is a variable's number."""

PACKED_BITS = {"INT4": 4, "UINT4": 4, "INT2": 2}

# A sparse tensor's dense form may be this large, or this many times its stored bytes.
_ALWAYS_DENSIFIED, _MAX_EXPANSION = 2**24, 1000

Level: TypeAlias = int | tuple[NDArray, NDArray]
"""A dense level's extent; or, for a compressed one, where each parent's children start, and their coordinates."""


@dataclass(frozen=True)
class Sparsity:
    """A tree with one level for each axis, and then one for each axis that is cut into blocks."""

    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]
    levels: tuple[Level, ...]


def decode(contents: NDArray, type_name: str, dtype: DType, shape: Shape, sparsity: Sparsity | None) -> NDArray:
    """The tensor that some bytes stand for."""
    if type_name in PACKED_BITS:
        bits = PACKED_BITS[type_name]
        # Each field is moved to the top of its byte and back, which extends its sign.
        elements = (contents[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)).view(dtype).ravel() >> (
            8 - bits
        )
    elif dtype == dtypes.bool_:
        elements = contents != 0
    else:
        elements = np.require(contents[: contents.size - contents.size % dtype.itemsize].view(dtype), None, "A")
    if sparsity is not None:
        fits = prod(shape) <= max(_ALWAYS_DENSIFIED, _MAX_EXPANSION * contents.size)
        require(fits, f"its {contents.size} bytes of sparse data are too few for the shape {shape}")
        return _densify(elements, shape, sparsity)
    require(elements.size >= prod(shape), f"its {contents.size} bytes are too few for {type_name} of shape {shape}")
    return np.reshape(elements[: prod(shape)], shape)


def _densify(elements: NDArray, shape: Shape, sparsity: Sparsity) -> NDArray:
    order, rank = sparsity.traversal_order, len(shape)
    require(sorted(order) == list(range(rank + len(sparsity.block_map))), "its sparse axes do not fit its shape")
    admit_table(*shape)
    columns: dict[int, NDArray] = {}
    count = 1
    for axis, level in zip(order, sparsity.levels, strict=True):
        if isinstance(level, int):
            require(0 <= count * level <= prod(shape), "its sparse index is larger than the tensor")
            children, coordinates = np.full(count, level), np.tile(np.arange(level), count)
        else:
            children, coordinates = np.diff(level[0]), level[1]
            fits = children.size == count and (children >= 0).all() and children.sum() == coordinates.size
            require(fits, "its sparse index contradicts itself")
        columns = {**{above: column.repeat(children) for above, column in columns.items()}, axis: coordinates}
        count = coordinates.size
    for inner, axis in enumerate(sparsity.block_map, rank):
        columns[axis] = columns[axis] * sparsity.levels[order.index(inner)] + columns[inner]
    dense = np.zeros(shape, elements.dtype)
    dense.flat[np.ravel_multi_index([columns[axis] for axis in range(rank)], shape)] = elements[:count]
    return dense

"""The dicts in which LiteRT describes tensors and operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rabbet.frontend.tflite.model import Subgraph, Tensor
from rabbet.frontend.tflite.storage import Level
from rabbet.graph import NDArray, Quantization, Shape

_OPAQUE = {"STRING": np.bytes_, "RESOURCE": np.object_, "VARIANT": np.object_}


def tensor_details(tensor: Tensor, index: int, shape: Shape) -> dict[str, Any]:
    """`shape` is the one that it has now."""
    signature = [-1 if axis in tensor.open_axes else n for axis, n in enumerate(tensor.shape)]
    encoding = Quantization((), ()) if tensor.encoding is None else tensor.encoding.quantization(len(tensor.shape))
    scales, zero_points = np.array(encoding.scale, np.float32, ndmin=1), _integers(encoding.zero_point)
    return {
        "name": tensor.label,
        "index": index,
        "shape": _integers(shape),
        "shape_signature": _integers(signature if tensor.open_axes else shape),
        "dtype": _scalar_type(tensor),
        "quantization": (float(scales[0]), int(zero_points[0])) if scales.size == 1 else (0.0, 0),
        "quantization_parameters": {
            "scales": scales,
            "zero_points": zero_points,
            "quantized_dimension": encoding.axis or 0,
            "block_size": 0 if tensor.blocks is None else tensor.blocks.shape[-1],
        },
        "sparsity_parameters": _sparsity(tensor),
    }


def operator_details(subgraph: Subgraph, index: int) -> dict[str, Any]:
    operator = subgraph.operators[index]
    return {
        "index": index,
        "op_name": operator.op,
        "inputs": _integers(operator.inputs),
        "outputs": _integers(operator.outputs),
        "operand_types": [_scalar_type(subgraph.tensors[i]) for i in operator.inputs if i >= 0],
        "result_types": [_scalar_type(subgraph.tensors[i]) for i in operator.outputs],
    }


def _scalar_type(tensor: Tensor) -> Any:
    return _OPAQUE.get(tensor.type) or np.dtype(tensor.dtype or object).type


def _sparsity(tensor: Tensor) -> dict[str, Any]:
    def described(level: Level) -> dict[str, Any]:
        if isinstance(level, int):
            return {"format": 0, "dense_size": level}
        return {"format": 1, "array_segments": _integers(level[0]), "array_indices": _integers(level[1])}

    if (x := tensor.sparsity) is None:
        return {}
    blocks = {"block_map": _integers(x.block_map)} if x.block_map else {}
    return {"traversal_order": _integers(x.traversal_order), **blocks, "dim_metadata": list(map(described, x.levels))}


def _integers(numbers: int | Sequence[int] | NDArray) -> NDArray:
    return np.array(numbers, np.int32, ndmin=1)

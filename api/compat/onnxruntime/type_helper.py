"""Stands for `onnxruntime.transformers.io_binding_helper`, which optimum imports, where that is not installed."""

from typing import Any

import onnx

from rabbet.frontend.onnx.tensors import dtype_of
from rabbet.graph import DType


class TypeHelper:
    """From a `NodeArg`'s type, such as "tensor(float)", to the types of NumPy and PyTorch."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return _dtype(ort_type).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch

        return getattr(torch, _dtype(ort_type).name)


def _dtype(ort_type: str) -> DType:
    return dtype_of(onnx.TensorProto.DataType.Value(ort_type.removeprefix("tensor(").removesuffix(")").upper()))

"""Decoding the tensors and the tensor types that a file holds."""

from dataclasses import dataclass, field
from math import prod
from pathlib import Path

import numpy as np
import onnx

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.compressed import fields
from rabbet.frontend.sources import Source
from rabbet.frontend.stored import LARGE_FILE, LARGE_TENSOR, WeightFile
from rabbet.graph import DType, ModelError, NDArray, Spec, TensorType, UnsupportedError, Value, dtypes, require, weight
from rabbet.graph.dtypes import Category
from rabbet.graph.limits import admit_table


def dtype_of(code: int) -> DType:
    """The dtype that one of ONNX's element types stands for."""
    if code == onnx.TensorProto.STRING:
        raise UnsupportedError("rabbet has no tensors of strings; handle text before and after the model")
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is not an element type of ONNX") from None


def code_of(dtype: DType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


def spec_of(info: onnx.ValueInfoProto) -> Spec:
    """An input or output as the file declares it. Of a sequence or an optional, only the name is kept."""
    declared = info.type.tensor_type
    shape = tuple(map(_extent, declared.shape.dim)) if declared.HasField("shape") else None
    return Spec(info.name, shape, dtype_of(declared.elem_type) if declared.elem_type else None)


def _extent(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    # Exporters write an open dimension as -1, as 0 or as "?" too, and two of those need not be equal.
    if dimension.dim_value > 0:
        return int(dimension.dim_value)
    return None if dimension.dim_param in ("", "?", "-1", "None") else str(dimension.dim_param)


@dataclass
class ExternalData:
    """Reads the tensors that lie in files beside a model."""

    source: Source = field(default_factory=lambda: Source("the model"))
    files: dict[str, Path] = field(default_factory=dict)
    """Those that were read, by the locations that the model gives."""

    large: dict[str, WeightFile] = field(default_factory=dict)
    """Of those and of the model's own, the ones that weights are left in."""

    def _locate(self, tensor: onnx.TensorProto, most: int) -> tuple[Path | WeightFile, int, int]:
        """The file, the offset and the length."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if (location := entries.get("location", "")) not in self.large:
            path = self.files.get(location) or self.source.beside(location)
            require(path.is_file(), f"its data is in {location!r}, which is missing; put that file beside the model")
            self.files[location] = path.absolute()
            if path.stat().st_size >= LARGE_FILE:
                self.large[location] = WeightFile(path)
        file, offset = self.large.get(location) or path, int(entries.get("offset", 0))
        available = (file.size if isinstance(file, WeightFile) else file.stat().st_size) - offset
        length = int(entries.get("length", 0)) or min(most, available)
        require(offset >= 0 and 0 <= length <= available, f"{location!r} is too short; download it again")
        require(length <= most, f"{length} bytes are more than it holds")
        return file, offset, length

    def read(self, tensor: onnx.TensorProto, most: int) -> bytes:
        file, offset, length = self._locate(tensor, most)
        return (
            file.read(offset, length)
            if isinstance(file, WeightFile)
            else np.fromfile(file, np.uint8, length, offset=offset)
        ).tobytes()

    def unread(self, tensor: onnx.TensorProto) -> Value | None:
        """A large tensor in a large file, as a weight that is read when it is needed."""
        if tensor.data_location != onnx.TensorProto.EXTERNAL or min(tensor.dims, default=0) < 1:
            return None
        type = TensorType(tuple(tensor.dims), dtype_of(tensor.data_type))
        is_nibbles = type.dtype.name in ("int4", "uint4")
        nbytes = -(-type.size // 2) if is_nibbles else type.nbytes
        if nbytes < LARGE_TENSOR or not (is_nibbles or dtypes.category(type.dtype) in Category.NUMBER):
            return None
        file, offset, length = self._locate(tensor, type.nbytes)
        if not isinstance(file, WeightFile) or length < nbytes:
            return None
        if not is_nibbles:
            return file.weight(offset, type)
        steps = xp.astype(fields(Array(file.weight(offset, TensorType((nbytes,), dtypes.uint8))), 4), dtypes.int8)
        steps = (steps ^ 8) - 8 if type.dtype.name == "int4" else steps
        return xp.astype(xp.reshape(steps[: type.size], type.shape), type.dtype).value


def decode(tensor: onnx.TensorProto | onnx.SparseTensorProto, external: ExternalData) -> Value:
    """A tensor as a weight, which does not keep the protobuf alive."""
    name = tensor.name if isinstance(tensor, onnx.TensorProto) else tensor.values.name
    try:
        require(all(n >= 0 for n in tensor.dims), "an extent is negative")
        if isinstance(tensor, onnx.TensorProto):
            return external.unread(tensor) or weight(_dense(tensor, external))
        return weight(_sparse(tensor, external))
    except (ValueError, TypeError, IndexError, OverflowError, OSError, MemoryError) as error:
        raise ModelError(f"tensor {name!r} of shape {tuple(tensor.dims)} cannot be read: {error}") from None


def _dense(tensor: onnx.TensorProto, external: ExternalData) -> NDArray:
    dtype = dtype_of(tensor.data_type)
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        data = onnx.numpy_helper.to_array(tensor)
    elif dtypes.category(dtype) is Category.STORAGE:  # These may be packed, several to a byte.
        packed = external.read(tensor, prod(tensor.dims))
        data = onnx.numpy_helper.to_array(
            onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=packed)
        )
    else:
        data = np.frombuffer(external.read(tensor, prod(tensor.dims) * dtype.itemsize), dtype).reshape(tensor.dims)
    return np.asarray(data.view(np.uint8) != 0) if dtype == dtypes.bool_ else data


def _sparse(tensor: onnx.SparseTensorProto, external: ExternalData) -> NDArray:
    admit_table(*tensor.dims)
    values, indices = decode(tensor.values, external).data, decode(tensor.indices, external).data
    data = np.zeros(tuple(tensor.dims), values.dtype)
    data.reshape(-1)[np.ravel_multi_index(tuple(indices.T), data.shape) if indices.ndim == 2 else indices] = values
    return data

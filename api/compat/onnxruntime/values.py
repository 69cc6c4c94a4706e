"""`OrtValue`: a NumPy or a CuPy array, a sequence of them, or nothing."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

import rabbet as rb
from rabbet.frontend.onnx.interface import tensor_type
from rabbet.frontend.onnx.tensors import code_of, dtype_of
from rabbet.graph import DType, NDArray, TensorType

_DEVICE_TYPES = {"cpu": 0, "cuda": 1, "gpu": 1}
_DLPACK_CUDA = (2, 13)


@dataclass(frozen=True)
class OrtDevice:
    """The host, or one CUDA device."""

    is_cuda: bool = False
    number: int = 0

    @classmethod
    def make(cls, ort_device_name: str, device_id: int, vendor_id: int = -1) -> Self:
        if ort_device_name not in _DEVICE_TYPES:
            raise RuntimeError(f"rabbet has no device type {ort_device_name!r}; use 'cpu' or 'cuda'")
        return cls(bool(_DEVICE_TYPES[ort_device_name]), device_id)

    def device_id(self) -> int:
        return self.number

    def device_type(self) -> int:
        return int(self.is_cuda)

    def empty(self, shape: Sequence[int], dtype: DType) -> Any:
        try:
            return rb.empty(tuple(shape), dtype, f"cuda:{self.number}" if self.is_cuda else "cpu")
        except rb.Error as error:
            raise RuntimeError(str(error)) from error

    def holding(self, array: Any) -> Any:
        """The array itself if it is here, or else a copy that is."""
        if not self.is_cuda:
            return on_host(array)
        if not isinstance(array, np.ndarray) and array.device.id == self.number:
            return array
        assign(target := self.empty(array.shape, array.dtype), array)
        return target

    def at(self, address: int, shape: Sequence[int], dtype: DType) -> Any:
        """The caller's memory as an array, which does not keep it alive."""
        type = TensorType(tuple(map(int, shape)), dtype)
        if not type.size:
            return self.empty(*type)
        if not address:
            raise RuntimeError(f"a buffer of {type} cannot be at the address 0")
        if not self.is_cuda:
            return np.ndarray(*type, memoryview((ctypes.c_byte * type.nbytes).from_address(address)))
        self.empty((0,), dtype)  # Says what is missing where there is no CUDA.
        import cupy

        memory = cupy.cuda.UnownedMemory(address, type.nbytes, None, self.number)
        return cupy.ndarray(*type, cupy.cuda.MemoryPointer(memory, 0))


def as_dtype(element_type: Any) -> DType:
    """From one of NumPy's types or ONNX's numbers."""
    return dtype_of(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def on_host(array: Any) -> Any:
    if isinstance(array, list):
        return list(map(on_host, array))
    return array if array is None or isinstance(array, np.ndarray) else array.get()


def assign(target: Any, source: Any) -> None:
    """Copy between any two devices, and wait until it is done."""
    if isinstance(target, np.ndarray):
        target[...] = on_host(source)
        return
    import cupy

    with target.device:
        cupy.copyto(target, cupy.asarray(source))
    wait_for([target])


def wait_for(results: Sequence[Any]) -> None:
    """Until those that are on a CUDA device have been written, so that any stream may read them."""
    if (array := next((x for x in results if hasattr(x, "get")), None)) is not None:
        import cupy

        cupy.cuda.get_current_stream(array.device.id).synchronize()


class OrtValue:
    def __init__(self, contents: Any) -> None:
        self.contents = contents

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """On the host it shares the array's memory."""
        return cls(OrtDevice.make(device_type, device_id).holding(np.asarray(numpy_obj, order="C")))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray, /, onnx_element_type: int) -> Self:
        """The array's bytes as elements of a type that NumPy lacks."""
        if (dtype := dtype_of(onnx_element_type)).itemsize != data.itemsize or dtype.name.endswith(("int4", "int2")):
            raise RuntimeError(f"an array of {data.dtype} cannot be seen as {dtype}, one element for one")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        return cls(OrtDevice.make(device_type, device_id).empty(shape, as_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        if data.__dlpack_device__()[0] not in _DLPACK_CUDA:
            return cls(np.from_dlpack(data))
        import cupy

        return cls(cupy.from_dlpack(data))

    def has_value(self) -> bool:
        return self.contents is not None

    def is_tensor(self) -> bool:
        return self.has_value() and not self.is_tensor_sequence()

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.contents, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def data_ptr(self) -> int:
        tensor = self._tensor
        return int(tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.data.ptr)

    def device_name(self) -> str:
        return "cpu" if isinstance(self._tensor, np.ndarray) else "cuda"

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence():
            return f"seq({tensor_type(code_of(self.contents[0].dtype) if self.contents else 0)})"
        return tensor_type(self.element_type())

    def element_type(self) -> int:
        return code_of(self._tensor.dtype)

    def tensor_size_in_bytes(self) -> int:
        return int(self._tensor.nbytes)

    def numpy(self) -> Any:
        return on_host(self._tensor)

    def update_inplace(self, data: Any) -> None:
        """Overwrite the elements with those of an array or of another value."""
        target, source = self._tensor, data._tensor if isinstance(data, OrtValue) else np.asarray(data)
        if (source.size, source.dtype) != (target.size, target.dtype):
            given, held = (TensorType(x.shape, x.dtype) for x in (source, target))
            raise RuntimeError(f"the value is {held}, and cannot be updated with {given}")
        assign(target, source.reshape(target.shape))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()

    @property
    def _tensor(self) -> Any:
        if not self.is_tensor():
            raise RuntimeError("this OrtValue holds no tensor")
        return self.contents


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)

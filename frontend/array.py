"""The array object. Its operators are the functions of `xp`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from rabbet.frontend import xp
from rabbet.graph import DType, ModelError, NDArray, Shape, Value, constant, dims, dtypes, require, shape_arithmetic
from rabbet.graph.conditions import assume_equal

ArrayLike: TypeAlias = "Array | dims.Dim | NDArray | np.generic | complex | list[Any] | tuple[Any, ...]"
"""What a function takes in an array's place. `complex` covers Python's other numbers."""

DEVICE = "cpu"
"""Where arrays keep their elements. Where a network runs is decided when it is compiled."""


class ArrayTypeError(ModelError, TypeError):
    """An operand is of a kind that the operation does not take."""


class ArrayIndexError(ModelError, IndexError):
    """An index or an axis does not fit the array."""


def _operators(name: str) -> tuple[Callable[[Array, ArrayLike], Array], ...]:
    """The plain, the reflected and the in-place method that stand for a function of `xp`."""

    def plain(self: Array, other: ArrayLike, /) -> Any:
        return getattr(xp, name)(self, other) if isinstance(other, _OPERANDS) else NotImplemented

    def reflected(self: Array, other: ArrayLike, /) -> Any:
        return getattr(xp, name)(other, self) if isinstance(other, _OPERANDS) else NotImplemented

    def in_place(self: Array, other: ArrayLike, /) -> Array:
        result = getattr(xp, name)(self, other)
        if not assume_equal(result.shape, self.shape) or dtypes.category(result.dtype) is not dtypes.category(
            self.dtype
        ):
            raise ArrayTypeError(f"{name} in place would turn {self.value.type} into {result.value.type}")
        self.value = xp.astype(result, self.dtype).value
        return self

    for method in (plain, reflected, in_place):
        method.__doc__ = f"See `xp.{name}`."
    return plain, reflected, in_place


class Array:
    """A tensor that either carries its elements or stands for something computed from a network's inputs.

    There are no views: assigning to an array gives that one object a new value, and changes no other.
    """

    __slots__ = ("value",)
    __array_ufunc__ = None  # Makes NumPy's operators defer to ours.

    def __init__(self, value: Value) -> None:
        self.value = value

    @property
    def shape(self) -> Shape:
        """The extent of each axis."""
        return self.value.type.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.value.type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.value.type.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.value.type.size

    @property
    def device(self) -> str:
        """Always "cpu": a network is placed on devices when it is compiled."""
        return DEVICE

    @property
    def T(self) -> Array:
        """The array with its axes reversed."""
        return xp.permute_dims(self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Array:
        """The array with its last two axes swapped."""
        return xp.matrix_transpose(self)

    def to_device(self, device: str, /, *, stream: Any = None) -> Array:
        """The same array, as there is one device."""
        check_device(device)
        require(stream is None, "arrays have no streams")
        return self

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__, __gt__, _ = _operators("less")
    __le__, __ge__, _ = _operators("less_equal")
    del _

    def __eq__(self, other: object, /) -> Array:  # type: ignore[override]
        return xp.equal(self, other) if isinstance(other, _OPERANDS) else NotImplemented

    def __ne__(self, other: object, /) -> Array:  # type: ignore[override]
        return xp.not_equal(self, other) if isinstance(other, _OPERANDS) else NotImplemented

    def __neg__(self) -> Array:
        return xp.negative(self)

    def __pos__(self) -> Array:
        return xp.positive(self)

    def __abs__(self) -> Array:
        return xp.abs(self)

    def __invert__(self) -> Array:
        return xp.bitwise_invert(self)

    def __getitem__(self, key: Any, /) -> Array:
        return Array(xp.indexing.select(self.value, key))

    def __setitem__(self, key: Any, value: ArrayLike, /) -> None:
        self.value = xp.indexing.assign(self.value, key, value)

    def __len__(self) -> int:
        if not self.shape:
            raise ArrayTypeError(f"{self.value.type} has no axes, and so no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._item("a Python bool", "to branch on it use nn.cond or xp.where, and to loop nn.while_loop"))

    def __int__(self) -> int:
        return int(self._item("a Python int"))

    def __float__(self) -> float:
        return float(self._item("a Python float"))

    def __complex__(self) -> complex:
        return complex(self._item("a Python complex"))

    def __index__(self) -> int:
        if self.shape or not dtypes.is_integer(self.dtype):
            raise ArrayTypeError(f"{self.value.type} is not an integer scalar")
        return operator.index(self._item("a Python int"))

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> NDArray:
        return np.array(self._elements("a NumPy array"), dtype, copy=copy)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        # Some consumers ignore the read-only flag, so the elements are shared only on request.
        elements: Any = np.array(self._elements("a DLPack capsule"), copy=copy is not False)
        return elements.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        known = (None, "2021.12", "2022.12", "2023.12", "2024.12", xp.__array_api_version__)
        require(api_version in known, f"rabbet.xp has revision {known[-1]} of the Array API, not {api_version}")
        return xp

    def __copy__(self, memo: object = None) -> Array:
        return Array(self.value)

    __deepcopy__ = __copy__

    def __reduce__(self) -> tuple[Any, ...]:
        return as_array, (self._elements("a pickle"),)

    def __repr__(self) -> str:
        if not self.value.is_constant:
            return f"Array({self.value.type})"
        return f"Array({np.array2string(self.value.data, separator=', ', prefix='Array(')}, dtype={self.dtype})"

    def _elements(self, wanted: str, advice: str = "keep to xp and nn, or make it an output") -> NDArray:
        if not self.value.is_constant:
            raise ArrayTypeError(
                f"this {self.value.type} depends on the network's inputs, so it cannot become {wanted} yet; {advice}"
            )
        elements = self.value.data.view()
        elements.flags.writeable = False
        return elements

    def _item(self, *wanted: str) -> Any:
        elements = self._elements(*wanted)
        if elements.size != 1:
            raise ArrayTypeError(f"{self.value.type} is not one element, so it cannot become {wanted[0]}")
        return elements.item()


_OPERANDS = (Array, dims.Dim, float, int, np.ndarray, np.generic, complex, list, tuple)
_NUMBERS = frozenset({bool, int, float})


def as_array(x: Any) -> Array:
    """`x` itself if it is an array, or else an array that carries a copy of it."""
    if isinstance(x, Array):
        return x
    if type(x) is dims.Dim or (isinstance(x, list | tuple) and dims.is_open(*x)):
        return Array(shape_arithmetic.from_sizes(x))
    if is_masked(x):
        raise ArrayTypeError("an array cannot have masked elements; say what they stand for with its filled() method")
    data = np.array(x, order="C")
    if not data.dtype.isnative:
        data = data.astype(data.dtype.newbyteorder("="))
    if not dtypes.is_supported(data.dtype):
        raise ArrayTypeError(f"a {type(x).__name__} of dtype {data.dtype} cannot be an array: it must hold numbers")
    return Array(constant(data))


def is_masked(x: object) -> bool:
    """Whether `x` is or holds a masked array with elements hidden. Converting it would show them again."""
    if isinstance(x, list | tuple):
        return not _NUMBERS.issuperset(map(type, x)) and any(map(is_masked, x))
    return type(x) is not np.ndarray and isinstance(x, np.ndarray) and np.ma.is_masked(x)


def check_device(device: object) -> None:
    if device is not None and device != DEVICE:
        raise ModelError(f"arrays have no device {device!r}; choose where a network runs with rb.compile(backends=...)")

"""What the namespace says about itself."""

from typing import Any

from rabbet.frontend.array import DEVICE, check_device
from rabbet.frontend.xp.data_types import isdtype
from rabbet.frontend.xp.operands import SCALARS, as_dtype
from rabbet.graph import DType

__all__ = ["__array_namespace_info__"]

_STANDARD = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64 complex128"


class Info:
    """The capabilities, devices and dtypes of `xp`."""

    def capabilities(self) -> dict[str, Any]:
        """Which of the standard's optional features there are."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> str:
        """The one device of arrays. Networks are placed on devices when they are compiled."""
        return DEVICE

    def devices(self) -> tuple[str, ...]:
        """Every device of arrays."""
        return (DEVICE,)

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        """The dtypes that Python's numbers and indices get."""
        check_device(device)
        kinds = {"real floating": float, "complex floating": complex, "integral": int, "indexing": int}
        return {kind: SCALARS[number] for kind, number in kinds.items()}

    def dtypes(self, *, device: str | None = None, kind: str | tuple[str, ...] | None = None) -> dict[str, DType]:
        """The standard's dtypes by name, or those of a kind. `float16` and `bfloat16` exist besides."""
        check_device(device)
        return {name: as_dtype(name) for name in _STANDARD.split() if kind is None or isdtype(as_dtype(name), kind)}


def __array_namespace_info__() -> Info:
    """An object that tells the capabilities, devices and dtypes of `xp`."""
    return Info()

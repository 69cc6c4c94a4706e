"""The array object."""

from typing import Any

import numpy as np

from rabbet.graph import DType, Shape, Value, constant


class Array:
    """A tensor that either carries its elements or stands for something computed from a network's inputs."""

    __slots__ = ("value",)

    def __init__(self, value: Value) -> None:
        self.value = value

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return self.value.ndim


def as_array(x: Any) -> Array:
    return x if isinstance(x, Array) else Array(constant(np.array(x)))

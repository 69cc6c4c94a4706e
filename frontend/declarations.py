"""A file's inputs and outputs as it writes them, and how those that are no tensors map to tensors by name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

from rabbet.graph import DType, InputError, Spec

_ITEM = re.compile(r"(.*)\[\d+\]", re.DOTALL)


@dataclass(frozen=True)
class Declaration:
    """An input or output in ONNX's own terms. Of a sequence or an optional, the shape and dtype are its tensors'."""

    type: str
    """Such as "tensor(float)" or "seq(tensor(int64))"."""
    shape: tuple[int | str | None, ...] | None = None
    """With each dimension's name as it is written, be it "?"."""
    dtype: DType | None = None
    denotations: tuple[str, ...] = ()
    """What each axis stands for, such as "DATA_BATCH"."""

    @property
    def is_sequence(self) -> bool:
        return "seq(" in self.type

    @property
    def is_optional(self) -> bool:
        return self.type.startswith("optional(")

    @property
    def is_tensor(self) -> bool:
        return not (self.is_sequence or self.is_optional)

    def spec(self, name: str) -> Spec:
        """For one of the tensors that it holds. Exporters give those any shape, and no engine checks it."""
        return Spec(name, None, self.dtype)

    def gathered(self, name: str, tensors: Mapping[str, Any]) -> Any:
        """Its value among tensors by name: a tensor, a list of those called `name[0]` and so on, or None."""
        if not self.is_sequence:
            return tensors.get(name)
        keys = list(takewhile(tensors.__contains__, (f"{name}[{place}]" for place in count())))
        if name in tensors or len(keys) != sum(sequence_of(key) == name for key in tensors):
            raise InputError(f"{name!r} is a sequence, whose tensors are called '{name}[0]', '{name}[1]' and so on")
        return None if self.is_optional and not keys else [tensors[key] for key in keys]


def sequence_of(name: str) -> str:
    """The name of the sequence that a tensor of this name would be in; empty if there is none."""
    return found[1] if (found := _ITEM.fullmatch(name)) else ""


def flattened(values: Mapping[str, Any], declarations: Mapping[str, Declaration]) -> dict[str, Any]:
    """Tensors by name, from values of which some are lists for sequences, or None for optionals that are empty."""
    tensors: dict[str, Any] = {}
    for name, x in values.items():
        declared = declarations.get(name)
        if declared is not None and declared.is_sequence and isinstance(x, list | tuple):
            tensors |= {f"{name}[{place}]": item for place, item in enumerate(x)}
        elif x is not None or declared is None or not declared.is_optional:
            tensors[name] = x
    return tensors

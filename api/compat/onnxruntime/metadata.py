"""What a session tells of its model: `NodeArg` for each input and output, and `ModelMetadata`."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

import onnx

import rabbet as rb
from rabbet.frontend.declarations import Declaration
from rabbet.frontend.onnx.interface import declaration_of
from rabbet.frontend.onnx.outline import outline

Extents: TypeAlias = list[int | str | None]

_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str | bytes]

    @classmethod
    def of(cls, network: rb.Network) -> "ModelMetadata":
        x = network.header
        texts = x.producer, x.graph_name, x.domain, x.description, x.graph_description
        return cls(*texts, x.version or _NO_VERSION, dict(network.metadata))


class NodeArg:
    """An input or an output."""

    def __init__(self, name: str, type: str, extents: Callable[[], Extents]) -> None:
        self.name, self.type, self._extents = name, type, extents

    @cached_property
    def _shape(self) -> Extents:
        return self._extents()

    @property
    def shape(self) -> Extents:
        """Sizes, names of open dimensions, and None. It is empty for a scalar, and where the rank is not known."""
        return list(self._shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


class Interface:
    """Describes a model's inputs and outputs, with `sizes` in place of some open dimensions."""

    def __init__(self, network: rb.Network, sizes: Mapping[str, int], source: str | bytes) -> None:
        self._declared, self._sizes = network.declarations, sizes
        self._fed = {n for x in network.inputs for n in self._declared[x.name].shape or () if isinstance(n, str)}
        # Few programs ask for what has to be inferred, but by then the file may be gone.
        self._outline = b"" if all(self._is_told(x.name) for x in network.outputs) else _outline(source)

    def input(self, name: str) -> NodeArg:
        return NodeArg(name, self._declared[name].type, partial(self._extents, name))

    def output(self, name: str) -> NodeArg:
        extents = self._extents if self._is_told(name) else self._inferred_extents
        return NodeArg(name, self._declared[name].type, partial(extents, name))

    def _is_told(self, name: str) -> bool:
        """Whether the file gives each of an output's extents as a size, or as a dimension of an input."""
        declared = self._declared[name]
        told = (isinstance(n, int) or n in self._fed for n in self._extents(name))
        return declared.is_sequence or (declared.shape is not None and all(told))

    def _extents(self, name: str) -> Extents:
        shape = () if self._declared[name].is_sequence else self._declared[name].shape or ()
        return [self._sizes.get(n, n) if isinstance(n, str) else n for n in shape]

    def _inferred_extents(self, name: str) -> Extents:
        declared, extents = self._declared[name], self._extents(name)
        # Inference makes up names for the extents that it cannot tell.
        known = {n for x in self._declared.values() for n in x.shape or ()}
        found = [
            n if isinstance(n, int) or n in known else None for n in self._inferred.get(name, declared).shape or ()
        ]
        return found if declared.shape is None or len(found) == len(extents) else extents

    @cached_property
    def _inferred(self) -> dict[str, Declaration]:
        """The outputs as ONNX's shape inference finds them."""
        model = onnx.load_model_from_string(self._outline)
        for axis in (axis for x in model.graph.input for axis in x.type.tensor_type.shape.dim):
            if axis.dim_param in self._sizes:
                axis.dim_value = self._sizes[axis.dim_param]
        outputs = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.output
        return {x.name: declaration_of(x) for x in outputs}


def _outline(source: str | bytes) -> bytes:
    """The model without its large weights."""
    with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        return outline(file, size)

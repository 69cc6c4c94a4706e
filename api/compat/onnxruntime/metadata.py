"""What a session tells of its model: `NodeArg` for each input and output, and `ModelMetadata`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from math import prod
from typing import TypeAlias

import onnx

import rabbet as rb
from rabbet.frontend.declarations import Declaration
from rabbet.frontend.onnx.interface import declaration_of

Extents: TypeAlias = list[int | str | None]

_NO_VERSION = 2**63 - 1
_LARGEST_SHAPE_OPERAND = 64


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

    def __init__(self, network: rb.Network, sizes: Mapping[str, int], read: Callable[[], onnx.ModelProto]) -> None:
        self._declared, self._sizes = network.declarations, sizes
        self._fed = {n for x in network.inputs for n in self._declared[x.name].shape or () if isinstance(n, str)}
        self._inferred = cache(lambda: _inferred(read(), sizes))

    def input(self, name: str) -> NodeArg:
        return NodeArg(name, self._declared[name].type, lambda: self._extents(self._declared[name]))

    def output(self, name: str) -> NodeArg:
        return NodeArg(name, self._declared[name].type, lambda: self._output_extents(name))

    def _extents(self, declared: Declaration) -> Extents:
        shape = () if declared.is_sequence else declared.shape or ()
        return [self._sizes.get(n, n) if isinstance(n, str) else n for n in shape]

    def _output_extents(self, name: str) -> Extents:
        """What the file leaves open and no input tells is inferred. That reads the file again, so it is lazy."""
        declared = self._declared[name]
        extents = self._extents(declared)
        if declared.is_sequence or (
            declared.shape is not None and all(type(n) is int or n in self._fed for n in extents)
        ):
            return extents
        # Inference makes up names for the extents that it cannot tell.
        known = {n for x in self._declared.values() for n in x.shape or ()}
        found = [n if type(n) is int or n in known else None for n in self._inferred().get(name, declared).shape or ()]
        return found if declared.shape is None or len(found) == len(extents) else extents


def _inferred(model: onnx.ModelProto, sizes: Mapping[str, int]) -> dict[str, Declaration]:
    """The outputs as ONNX's shape inference finds them. It would copy the weights, so they become inputs."""
    graph = model.graph
    for axis in (axis for x in graph.input for axis in x.type.tensor_type.shape.dim if axis.dim_param in sizes):
        axis.dim_value = sizes[axis.dim_param]
    listed = {x.name for x in graph.input}
    for place, x in reversed(list(enumerate(graph.initializer))):
        if x.external_data or prod(x.dims) > _LARGEST_SHAPE_OPERAND:
            if x.name not in listed:
                graph.input.append(onnx.helper.make_tensor_value_info(x.name, x.data_type, x.dims))
            del graph.initializer[place]
    return {x.name: declaration_of(x) for x in onnx.shape_inference.infer_shapes(model, data_prop=True).graph.output}

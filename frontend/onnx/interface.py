"""What enters and leaves an ONNX file's main graph."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx

from rabbet.frontend.declarations import Declaration
from rabbet.frontend.onnx.bodies import Body
from rabbet.frontend.onnx.tensors import dtype_of

_CONTAINERS = {"sequence_type": "seq", "optional_type": "optional"}


def declaration_of(info: onnx.ValueInfoProto) -> Declaration:
    return _declaration(info.type)


def tensor_type(code: int) -> str:
    """ONNX's name for tensors of one of its element types."""
    return f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"


def _declaration(type: onnx.TypeProto) -> Declaration:
    if (kind := type.WhichOneof("value")) in _CONTAINERS:
        held = _declaration(getattr(type, kind).elem_type)
        return replace(held, type=f"{_CONTAINERS[kind]}({held.type})")
    tensor, axes = type.tensor_type, type.tensor_type.shape.dim
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    shape = tuple(x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None for x in axes)
    denotations = tuple(x.denotation for x in axes)
    return Declaration(tensor_type(tensor.elem_type), shape if tensor.HasField("shape") else None, dtype, denotations)


def pruned(body: Body, names: Sequence[str], chosen: Collection[str]) -> tuple[Body, list[str]]:
    """The body with only the calls that some of its outputs need, and those outputs' names among `names`."""
    outputs = {name: tensor for name, tensor in zip(names, body.outputs, strict=True) if name in chosen}
    needed, calls = set(outputs.values()), []
    for call in reversed(body.calls):
        if needed.intersection(filter(None, call.outputs)):
            needed.update(call.reads)
            calls.append(call)
    return replace(body, outputs=tuple(outputs.values()), calls=calls[::-1]), list(outputs)

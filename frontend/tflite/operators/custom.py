"""Custom operators, whose options are in a form of their own."""

from collections.abc import Callable
from typing import Any

from flatbuffers import flexbuffers

from rabbet.frontend.array import Array
from rabbet.frontend.tflite.reader import READ_FAULTS
from rabbet.frontend.tflite.table import Call, Function


def users_operator(function: Callable[..., Any]) -> Function:
    """A user's function as an entry of the table. Options that are not a FlexBuffers map are the keyword `options`."""

    def build(call: Call, *operands: Array | None) -> Any:
        raw = call.operator.custom_options
        if not raw:
            return function(*operands, **call.options)
        named = flexible_options(raw)
        return function(*operands, **({"options": raw} if named is None else named))

    return build


def flexible_options(raw: bytes) -> dict[str, Any] | None:
    """The entries of a FlexBuffers map, if that is what the bytes hold."""
    try:
        root = flexbuffers.GetRoot(raw)
        return dict(root.Value) if root.IsMap else None
    except (*READ_FAULTS, RecursionError):
        return None

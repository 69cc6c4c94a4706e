"""The options that many operators share: a fused activation, padding and strides."""

from collections.abc import Callable
from math import inf
from typing import Literal

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.quantized import Encoding
from rabbet.frontend.tflite.table import Call
from rabbet.graph import UnsupportedError, require

# Both tables are indexed by the schema's ActivationFunctionType.
_ACTIVATIONS: dict[int, Callable[[Array], Array]] = {
    0: lambda x: x,
    1: nn.relu,
    2: lambda x: xp.clip(x, -1, 1),
    3: nn.relu6,
    4: xp.tanh,
    5: lambda x: xp.astype(xp.signbit(x), x.dtype),
}
_LIMITS = {0: (-inf, inf), 1: (0, inf), 2: (-1, 1), 3: (0, 6)}


def activation(call: Call) -> Callable[[Array], Array]:
    return _ACTIVATIONS[call.options.fused_activation_function]


def activated(call: Call, x: Array) -> Array:
    return activation(call)(x)


def activated_encoding(call: Call) -> Encoding:
    """The output's encoding, with the fused activation as its limits."""
    if (number := call.options.fused_activation_function) not in _LIMITS:
        raise UnsupportedError(f"fused activation {number} cannot be applied to integers; make it a layer of its own")
    return call.encoding.within(*_LIMITS[number])


def padding(call: Call) -> Literal["same", "valid"]:
    require(call.options.padding in (0, 1), f"there is no padding {call.options.padding}")
    return "valid" if call.options.padding else "same"


def per_axis(call: Call, pattern: str, rank: int) -> tuple[int, ...]:
    """An option for each spatial axis, such as "stride_{}" for stride_h and stride_w."""
    return tuple(getattr(call.options, pattern.format(axis)) for axis in "dhw"[-rank:])

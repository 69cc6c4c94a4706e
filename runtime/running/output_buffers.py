"""Checking the buffers that a caller gives for outputs."""

from collections.abc import Mapping
from typing import Any

from numpy import ndarray

from rabbet.graph import InputError, MemoryImportError, TensorType
from rabbet.graph.program import Role
from rabbet.lowering.backend import Handle
from rabbet.lowering.plan import Plan
from rabbet.runtime.memory.arrays import Spaces, near_pairs, overlap, type_of


def adopt_buffers(spaces: Spaces, out: Mapping[str, Any], memory: str) -> dict[str, Handle]:
    """The buffers as handles, each of which can be written without changing another."""
    if type(out) is not dict and not isinstance(out, Mapping):
        raise InputError(f"out takes a dict of buffers by output name, not {type(out).__name__}")
    buffers = {name: x if type(x) is ndarray else spaces.adopt(name, x) for name, x in out.items()}
    for name, buffer in buffers.items():
        if (problem := _unwritable(buffer, out[name])) is not None:
            error = MemoryImportError if memory == "import" else InputError
            raise error(f"the buffer for output {name!r} {problem}; rb.empty gives one that can be written")
    for space in set(map(spaces.of, buffers.values())) if len(buffers) > 1 else ():
        for first, second in near_pairs(space, {name: x for name, x in buffers.items() if spaces.of(x) is space}):
            if overlap(space, buffers[first], buffers[second]):
                raise InputError(f"the buffers for outputs {first!r} and {second!r} overlap")
    return buffers


def inputs_near(
    spaces: Spaces, inputs: Mapping[str, Handle], buffers: Mapping[str, Handle]
) -> dict[str, dict[str, Handle]]:
    """For each buffer, some of the inputs, among which are all that it overlaps."""
    found: dict[str, dict[str, Handle]] = {name: {} for name in buffers}
    arrays = {(side, name): x for side, each in enumerate((inputs, buffers)) for name, x in each.items()}
    for space in set(map(spaces.of, buffers.values())):
        for pair in near_pairs(space, {key: x for key, x in arrays.items() if spaces.of(x) is space}):
            (first, source), (second, target) = sorted(pair)
            if first != second:
                found[target][source] = inputs[source]
    return found


def _unwritable(buffer: Handle, given: object) -> str | None:
    if type(buffer) is ndarray and buffer is not given and buffer.flags.owndata:
        return f"is a {type(given).__name__}, which has no memory to share"
    # JAX's arrays are immutable, which DLPack does not tell of those on a device.
    if (type(buffer) is ndarray and not buffer.flags.writeable) or type(given).__module__.startswith("jax"):
        return "is read-only"
    if 0 in buffer.strides and buffer.size:
        repeats = any(extent > 1 and not stride for extent, stride in zip(buffer.shape, buffer.strides, strict=True))
        return "is broadcast, so that its elements overlap" if repeats else None
    return None


def check_buffers(plan: Plan, buffers: Mapping[str, Handle]) -> None:
    """Raise unless each is for one of the plan's outputs, and fits it as far as its type is fixed."""
    types = {port.name: port.tensor.type for port in plan.exits if port.role is Role.OUTPUT}
    for name, buffer in buffers.items():
        if name not in types:
            raise InputError(f"the model has no output {name!r}; it gives {', '.join(map(repr, types))}")
        check_fit(name, buffer, types[name])


def check_fit(name: str, buffer: Handle, type: TensorType) -> None:
    if not type_of(buffer).matches(type):
        raise InputError(f"the buffer for output {name!r} is {type_of(buffer)}, and the output is {type}")

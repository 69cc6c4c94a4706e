"""Handing a call from the thread that submits it to the one that runs it."""

from typing import Any

from rabbet.backends.host import HOST
from rabbet.runtime.memory.arrays import type_of
from rabbet.runtime.running.context import Arrays, Context
from rabbet.runtime.running.io_policy import Mode
from rabbet.runtime.running.output_buffers import adopt_buffers


def hand_over(
    context: Context, inputs: Arrays, out: Arrays | None, memory: str, signature: str | None
) -> dict[str, Any]:
    """The inputs, for another thread to run later: copies, unless the caller asked for import.

    Only this thread knows the device streams on which the arrays are being written, so it waits for those.
    """
    workspace, shared = context.workspace, Mode.named(memory) is Mode.IMPORT
    arrays = dict(context.adopt(inputs, plans := context.plans.of(signature)))
    context.types(arrays, plans)
    buffers = adopt_buffers(workspace.spaces, out or {}, memory)
    with context.lock:
        for space in {HOST, *map(workspace.spaces.of, (*arrays.values(), *buffers.values()))}:
            with (stream := workspace.stream(space)):
                stream.follow_caller()
                for name, array in arrays.items():
                    if not shared and workspace.spaces.of(array) is space and array.size:
                        arrays[name] = space.empty(type_of(array))
                        stream.copy(arrays[name], array)
                stream.synchronize()
    return arrays

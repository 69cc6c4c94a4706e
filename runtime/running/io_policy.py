"""Whether each of a call's inputs and outputs is imported or copied, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial

from rabbet.backends.host import HOST
from rabbet.backends.space import Space
from rabbet.graph import InputError, MemoryImportError
from rabbet.lowering.backend import Handle
from rabbet.lowering.plan import Edge, Plan, Port, Strategy
from rabbet.lowering.planner import CALLER
from rabbet.runtime.arrays import Spaces, overlap

# Up to this many bytes, a copy is quicker than binding a kernel to a new address.
SMALL = 64 * 1024
# Up to this many, it is quicker than lending host memory to a device that can use it.
SMALL_FOR_DEVICE = 1024 * 1024


class Mode(Enum):
    AUTO = "auto"
    COPY = "copy"
    IMPORT = "import"
    BOUND = "bound"
    """`auto`, for buffers that are bound once: then importing always pays."""

    @staticmethod
    def named(memory: str) -> "Mode":
        if memory not in ("auto", "copy", "import"):
            raise InputError(f"memory must be 'auto', 'import' or 'copy', not {memory!r}")
        return Mode(memory)


@dataclass(frozen=True, eq=False)
class Crossing:
    """One port of a plan, as some calls use it."""

    port: Port
    position: int
    """Among the tensors that the plan reads, or among those that it gives."""
    is_input: bool
    given: bool
    """False for an output for which the caller has no buffer."""
    space: Space
    """Where the caller has it, or wants it."""
    home: Space
    """Where the plan has it."""
    mode: Mode

    @property
    def is_lent(self) -> bool:
        """Whether a device's kernels may use the caller's host memory."""
        if self.space is not HOST or not self.home.shares_host or self.is_returned:
            return False
        large = self.port.tensor.type.nbytes > SMALL_FOR_DEVICE
        return self.mode is Mode.IMPORT or (large and self.mode is not Mode.COPY)

    @property
    def is_returned(self) -> bool:
        """Whether the kernel that writes it allocates it."""
        return self.port.tensor.buffer.slot is None

    @property
    def copy_reason(self) -> str | None:
        """Why it is copied, whatever the array."""
        tensor, backend = self.port.tensor, self.port.backend
        if not tensor.type.size or self.is_lent:
            return None
        if self.space is not self.home:
            return f"the caller's is in {self.space.name} memory, and {backend} works in {tensor.space} memory"
        if self.is_returned:
            return f"{backend} allocates its own outputs" if self.given else None
        if self.mode is Mode.COPY and self.given:
            return "memory='copy' was asked for"
        if self.mode is Mode.IMPORT or (self.mode is Mode.BOUND and self.given):
            return None
        if self.space is not HOST:
            until = ", until a call brings the same address again" if self.given and self.space.records else ""
            return f"the launches are bound to fixed buffers{until}"
        if tensor.buffer.bound and tensor.type.nbytes <= SMALL:
            return "it is so small that a copy is quicker than binding kernels to it"
        return None

    def obstacle(self, array: Handle, inputs: Sequence[Handle]) -> str | None:
        """Why this array is copied, where `copy_reason` gives no reason."""
        if not array.size:
            return None
        reason = self.space.obstacle(array, self.port.tensor.buffer.alignment, writable=not self.is_input)
        if reason is not None or self.is_input:
            return reason
        shared = any(type(x) is type(array) and overlap(self.space, x, array) for x in inputs)
        return "it overlaps an input" if shared else None

    def decide(self, inputs: Sequence[Handle], outputs: Sequence[Handle]) -> str | None:
        """Why it is copied in a call on these arrays; None if it is not."""
        reason = self.copy_reason
        if reason is None and self.given:
            reason = self.obstacle(self.pick(inputs, outputs), inputs)
        if reason is not None:
            self.allow_copy(reason)
        return reason

    def pick(self, inputs: Sequence[Handle], outputs: Sequence[Handle]) -> Handle:
        return (inputs if self.is_input else outputs)[self.position]

    def allow_copy(self, reason: str) -> None:
        if self.mode is Mode.IMPORT:
            raise MemoryImportError(
                f"{'input' if self.is_input else 'output'} {self.port.name!r} cannot be used without a copy: {reason}. "
                "Use memory='auto' to copy it, or rb.empty for a buffer that kernels can use in place"
            )

    def edge(self, inputs: Sequence[Handle], outputs: Sequence[Handle]) -> Edge:
        ends = (CALLER, self.port.backend) if self.is_input else (self.port.backend, CALLER)
        if (reason := self.decide(inputs, outputs)) is not None:
            strategy = Strategy.COPY
        elif self.given:
            strategy, reason = Strategy.IMPORT, "kernels use the caller's buffer in place"
        else:
            strategy, reason = Strategy.DIRECT, "the caller gets the buffer that the kernel wrote"
        return Edge(self.port.name, *ends, strategy, self.port.tensor.type.nbytes, reason)


def crossings(
    plan: Plan, spaces: Spaces, inputs: Sequence[Handle], outputs: Sequence[Handle], mode: Mode
) -> Iterator[Crossing]:
    """The plan's ports, in calls on arrays like these. `inputs` has all that it reads; `outputs` may have gaps.

    The state, the checks and what stages hand on are not the caller's memory, so `mode` does not apply to them.
    """
    origins = [spaces.of(array) for array in inputs]
    callers = len(plan.input_names)
    for position, ports in enumerate(plan.entries):
        for port in ports:
            own = mode if position < callers else Mode.AUTO
            yield Crossing(port, position, True, True, origins[position], spaces[port.tensor.space], own)
    destination = next((space for space in origins[:callers] if space is not HOST), HOST)
    for position, port in enumerate(plan.exits):
        leaving, home = partial(Crossing, port, position, False), spaces[port.tensor.space]
        if position >= len(plan.output_names):
            is_check = position >= len(plan.exits) - len(plan.checks)
            yield leaving(False, HOST if is_check else home, home, Mode.AUTO)
        elif outputs and outputs[position] is not None:
            yield leaving(True, spaces.of(outputs[position]), home, mode)
        else:
            yield leaving(False, destination, home, mode)

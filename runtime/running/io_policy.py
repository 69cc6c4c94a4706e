"""Whether each of a call's inputs and outputs is imported or copied, and why."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from rabbet.backends.host import HOST
from rabbet.backends.space import Space
from rabbet.graph import InputError, MemoryImportError, dims
from rabbet.graph.program import Role
from rabbet.lowering.backend import Handle
from rabbet.lowering.plan import CALLER, Buffer, Edge, Plan, Port, Storage, Strategy
from rabbet.runtime.memory.arrays import Spaces, overlap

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


class Route(Enum):
    """How a port's tensor gets between the caller and the kernels."""

    COPY = auto()
    """Through its place in the arena."""
    IMPORT = auto()
    """Kernels use the caller's array itself, or a new one that becomes the caller's."""
    LEND = auto()
    """As `IMPORT`, where a device's kernels use host memory."""
    KEEP = auto()
    """A state variable that kernels update where it lies."""
    RETURN = auto()
    """The caller gets the array that the kernel allocated."""


@dataclass(frozen=True, eq=False)
class Policy:
    """What is decided about one port of a plan, for all calls on arrays of one kind."""

    port: Port
    is_input: bool
    given: bool
    """False for an output for which the caller has no buffer."""
    space: Space
    """Where the caller has it, or wants it."""
    home: Space
    """Where the plan has it."""
    mode: Mode
    alignment: int
    route: Route
    reason: str
    """Why the route is `COPY`."""
    replaces: str | None = None
    """The input whose very array may be this output's buffer."""

    def obstacle(self, array: Handle, inputs: Mapping[str, Handle]) -> str | None:
        """Why this one array is copied, though the route is not."""
        if not array.size:
            return None
        reason = self.space.obstacle(array, self.alignment, writable=not self.is_input)
        if reason is not None or self.is_input:
            return reason
        own = self.replaces if self._is_same(inputs.get(self.replaces or ""), array) else None
        alike = (x for name, x in inputs.items() if type(x) is type(array) and name != own)
        shared = any(overlap(self.space, x, array) for x in alike)
        return "it overlaps an input" if shared else None

    def _is_same(self, x: Handle, array: Handle) -> bool:
        if type(x) is not type(array) or x.nbytes != array.nbytes or self.space.obstacle(x, 1, writable=False):
            return False
        return self.space.address(x) == self.space.address(array)

    def copy_reason(self, array: Handle | None, inputs: Mapping[str, Handle]) -> str | None:
        """Why it is copied in a call on this array; None if it is not."""
        reason = self.reason or (None if array is None else self.obstacle(array, inputs))
        if reason is not None:
            self.allow_copy(reason)
        return reason

    def allow_copy(self, reason: str) -> None:
        if self.mode is Mode.IMPORT:
            raise MemoryImportError(
                f"{'input' if self.is_input else 'output'} {self.port.name!r} cannot be used without a copy: {reason}. "
                "Use memory='auto' to copy it, or rb.empty for a buffer that kernels can use in place"
            )

    def edge(self, array: Handle | None, inputs: Mapping[str, Handle]) -> Edge:
        ends = (CALLER, self.port.backend) if self.is_input else (self.port.backend, CALLER)
        if (reason := self.copy_reason(array, inputs)) is not None:
            strategy = Strategy.COPY
        elif self.given:
            strategy, reason = Strategy.IMPORT, "kernels use the caller's buffer in place"
        else:
            strategy, reason = Strategy.DIRECT, "the caller gets the buffer that the kernel wrote"
        return Edge(self.port.name, *ends, strategy, self.port.tensor.type.nbytes, reason)


class Operands(NamedTuple):
    """A call's arrays, as handles by name."""

    inputs: Mapping[str, Handle]
    state: dict[str, Handle]
    """A call that succeeds puts the next values here."""
    buffers: Mapping[str, Handle]
    """Those that the caller gave for outputs."""

    def of(self, policy: Policy) -> Handle | None:
        port = policy.port
        if policy.is_input:
            return (self.state if port.role is Role.STATE else self.inputs)[port.name]
        return self.buffers[port.name] if policy.given else None


def policies(plan: Plan, spaces: Spaces, operands: Operands, mode: Mode) -> Iterator[Policy]:
    """For each of a plan's ports, in calls on arrays like these. `mode` applies only to the caller's own memory."""
    are_small = all(x.nbytes <= SMALL for x in operands.inputs.values())
    kept = {x.tensor.buffer for x in plan.entries} & {x.tensor.buffer for x in plan.exits if x.role is Role.STATE}
    computed = {symbol for bind in plan.binds[1:] for symbol in bind.symbols}

    def policy(port: Port, is_input: bool, given: bool, space: Space) -> Policy:
        buffer, home = plan.buffers[port.tensor.buffer], spaces[port.tensor.space]
        own = mode if port.role in (Role.INPUT, Role.OUTPUT) else Mode.AUTO
        if port.role is Role.STATE and port.tensor.buffer in kept:
            route, reason = Route.KEEP, ""
        elif buffer.storage is Storage.ARENA and computed & dims.symbols_in(port.tensor.type.shape):
            route, reason = Route.COPY, "its size is known only when the call is under way"
            own = own if given else Mode.AUTO
        else:
            route, reason = _route(port, buffer, given, space, home, own, are_small, plan.domain.is_open)
        entry = plan.in_place.get(port.tensor.buffer) if not is_input and route is Route.IMPORT else None
        return Policy(port, is_input, given, space, home, own, buffer.alignment, route, reason, entry and entry.name)

    for port in plan.entries:
        array = (operands.state if port.role is Role.STATE else operands.inputs)[port.name]
        yield policy(port, True, True, spaces.of(array))
    destination = next(
        (space for name in plan.extents if (space := spaces.of(operands.inputs[name])) is not HOST), HOST
    )
    for port in plan.exits:
        if port.role is Role.OUTPUT and port.name in operands.buffers:
            yield policy(port, False, True, spaces.of(operands.buffers[port.name]))
        elif port.role not in (Role.SAVED, Role.PLACES):
            wanted = {Role.OUTPUT: destination, Role.CHECK: HOST}.get(port.role, spaces[port.tensor.space])
            yield policy(port, False, False, wanted)


def _route(
    port: Port, buffer: Buffer, given: bool, space: Space, home: Space, mode: Mode, are_small: bool, is_open: bool
) -> tuple[Route, str]:
    """A tensor of open size counts as small if the inputs `are_small`, and so is it in a typical call."""
    nbytes, is_returned = dims.estimate(buffer.nbytes), buffer.storage is Storage.KERNEL
    if buffer.nbytes == 0:
        return Route.COPY, ""
    wants_loan = mode is Mode.IMPORT or (nbytes > SMALL_FOR_DEVICE and mode is not Mode.COPY)
    if wants_loan and space is HOST and home.shares_host and not is_returned:
        return Route.LEND, ""
    if space is not home:
        return Route.COPY, f"the caller's is in {space.name} memory, and {port.backend} works in {home.name} memory"
    if is_returned:
        return (Route.COPY, f"{port.backend} allocates its own outputs") if given else (Route.RETURN, "")
    if mode is Mode.COPY and given:
        return Route.COPY, "memory='copy' was asked for"
    if mode is Mode.IMPORT or (mode is Mode.BOUND and given) or (port.tensor.type.is_open and not are_small):
        return Route.IMPORT, ""
    if space is not HOST and is_open:
        # Such a plan's launches read their addresses as they are queued.
        return Route.IMPORT, ""
    if space is not HOST:
        until = ", until a call brings the same address again" if given and space.records else ""
        return Route.COPY, f"the launches are bound to fixed buffers{until}"
    if buffer.is_bound and nbytes <= SMALL:
        return Route.COPY, "it is so small that a copy is quicker than binding kernels to it"
    return Route.IMPORT, ""

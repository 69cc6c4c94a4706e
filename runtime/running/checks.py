"""Reading the flags in which a plan's kernels report bad inputs, such as an index that is out of range."""

from collections import Counter
from collections.abc import Callable
from time import perf_counter

from rabbet.backends.commands.stack import DeviceCode
from rabbet.backends.space import Stream
from rabbet.graph import InputError, Role
from rabbet.lowering.backend import Handle
from rabbet.lowering.plan import Launch, Plan, Storage, Tensor, flattened
from rabbet.runtime.memory.workspace import Workspace

_UNWRITTEN = 2
# Seconds. Watching a flag holds the interpreter's lock, which waiting for a stream does not.
_LONGEST_WATCH = 1e-4


class Checks:
    """A device writes its flags straight to host memory, if it can. A call then need not wait for the later kernels."""

    def __init__(self, plan: Plan, workspace: Workspace) -> None:
        self.ports = [port for port in plan.exits if port.role is Role.CHECK]
        self.pinned: dict[int, Handle] = {}
        """For the buffers of those flags, the handles in which kernels write them."""
        self._mapped: dict[int, tuple[memoryview, Stream]] = {}
        others = {port.tensor.buffer for port in (*plan.entries, *plan.exits) if port.role is not Role.CHECK}
        for number in {port.tensor.buffer for port in self.ports} - others:
            buffer = plan.buffers[number]
            stream = workspace.stream(workspace.spaces[buffer.space])
            if buffer.storage is Storage.ARENA and buffer.nbytes == 1 and (flag := stream.flag(len(self.pinned))):
                self.pinned[number], view = flag
                self._mapped[number] = view, stream
        self._watched = self._mapped.keys() & _touched_once(plan) if self._mapped else set()

    def clear(self) -> None:
        """Before a run, once the run before has written its flags."""
        for view, _ in self._mapped.values():
            view[0] = _UNWRITTEN

    def settle(self) -> None:
        """After a run that failed, which may still write to flags that the next will use."""
        for _, stream in self._mapped.values():
            stream.synchronize()

    def raise_failed(self, is_set: Callable[[Tensor], bool]) -> None:
        """`is_set` reads a flag that is in the plan's own memory."""
        for _, name, tensor, _ in self.ports:
            if self._read(tensor.buffer) if tensor.buffer in self._mapped else is_set(tensor):
                raise InputError(name)

    def _read(self, buffer: int) -> int:
        view, stream = self._mapped[buffer]
        deadline = perf_counter() + _LONGEST_WATCH
        while buffer in self._watched and perf_counter() < deadline:
            if view[0] != _UNWRITTEN:
                return view[0]
        stream.synchronize()
        return view[0]


def _touched_once(plan: Plan) -> set[int]:
    """The buffers that a run writes once and never reads. Another backend's kernel might clear its result first."""
    uses = Counter(x.buffer for step in flattened(plan.steps) for x in step.tensors)
    launches = (x for x in plan.steps if isinstance(x, Launch) and isinstance(plan.code[x.code], DeviceCode))
    return {x.buffer for step in launches for x in step.writes if uses[x.buffer] == 1}

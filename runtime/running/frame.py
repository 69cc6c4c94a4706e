"""Binding a plan's steps to memory, once, so that running it is a loop over ready functions."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import TypeAlias

from rabbet.lowering.backend import Handle, Returns
from rabbet.lowering.plan import HOST, Buffer, Copy, Plan, Step, Tensor
from rabbet.runtime.running.workspace import Workspace

Launcher: TypeAlias = Callable[[], object]


class Binding:
    """Says where each of a plan's tensors is.

    A buffer is *fixed*, in its slot of the arena or in a handle that it is `pinned` to; or it is *loose*, and then has
    its handle in `live` only while a call needs it. Steps on loose buffers are bound anew on each call.
    """

    def __init__(
        self, plan: Plan, workspace: Workspace, pinned: Mapping[Buffer, Handle], loose: Collection[Buffer]
    ) -> None:
        self.live: dict[Buffer, Handle] = {}
        self._plan, self._workspace, self._pinned, self._loose = plan, workspace, pinned, loose
        self._arenas = dict(workspace.arenas)
        self._fixed: dict[Tensor, Handle] = {}
        last_use = {x.buffer: step for step in plan.steps for x in step.tensors if self.is_loose(x.buffer)}
        for port in plan.exits:
            last_use.pop(port.tensor.buffer, None)
        self.dying: defaultdict[Step, list[Buffer]] = defaultdict(list)
        """The loose buffers that each step is the last to need."""
        for buffer, step in last_use.items():
            self.dying[step].append(buffer)

    def is_loose(self, buffer: Buffer) -> bool:
        return buffer in self._loose or (buffer.slot is None and buffer.data is None)

    def slot(self, tensor: Tensor) -> Handle:
        """The tensor's place in the arena."""
        assert tensor.buffer.slot is not None
        space = self._workspace.spaces[tensor.space]
        return space.view(self._arenas[tensor.space], tensor.buffer.slot + tensor.offset, tensor.type)

    def handle(self, tensor: Tensor) -> Handle:
        if (handle := self._fixed.get(tensor)) is not None:
            return handle
        if (whole := self.live.get(tensor.buffer)) is not None:
            return self._part(whole, tensor)
        assert not self.is_loose(tensor.buffer), f"{tensor.name} is not there yet"
        whole = self._pinned.get(tensor.buffer, tensor.buffer.data)
        handle = self._fixed[tensor] = self.slot(tensor) if whole is None else self._part(whole, tensor)
        return handle

    def _part(self, whole: Handle, tensor: Tensor) -> Handle:
        if whole.shape == tensor.type.shape and whole.dtype == tensor.type.dtype:
            return whole
        return self._workspace.spaces[tensor.space].view(whole, tensor.offset, tensor.type)

    def bind(self, step: Step) -> Launcher:
        """A function that runs the step on the handles that its inputs have now."""
        spaces, handle = self._workspace.spaces, self.handle
        if isinstance(step, Copy):
            if not step.target.type.size:
                return _nothing
            copy = self._workspace.copier(spaces[step.target.space], spaces[step.source.space])
            return partial(copy, handle(step.target), handle(step.source))
        inputs, stream = [handle(x) for x in step.inputs], self._workspace.stream(spaces[step.space])
        if isinstance(code := step.code, Returns):
            buffers, live = [x.buffer for x in step.outputs], self.live
            return lambda: live.update(zip(buffers, code(inputs, stream), strict=True))
        scratch = self._arenas[step.space] if step.scratch is None else handle(step.scratch)
        return code.bind(inputs, [handle(x) for x in step.outputs], scratch, stream)

    def launchers(self) -> list[Launcher]:
        """The whole plan. Fixed steps are chained by their backend, and on a device recorded as one launch."""
        launchers: list[Launcher] = []
        for space, steps in groupby(self._plan.steps, self._recordable_space):
            run: list[Launcher] = []
            for backend, some in groupby(steps, self._chainable_backend):
                bound = [self._launcher(step) for step in some]
                run += bound if backend is None else [self._workspace.backends[backend].chain(bound)]
            if space is not None:
                run = [self._workspace.stream(self._workspace.spaces[space]).record(partial(_run_all, run))]
            launchers += run
        return launchers

    def _moves(self, step: Step) -> bool:
        return any(self.is_loose(x.buffer) for x in step.tensors)

    def _chainable_backend(self, step: Step) -> str | None:
        return None if isinstance(step, Copy) or self._moves(step) else step.backend

    def _recordable_space(self, step: Step) -> str | None:
        on_device = step.space != HOST and all(x.space == step.space for x in step.tensors)
        return step.space if on_device and not self._moves(step) else None

    def _launcher(self, step: Step) -> Launcher:
        if not self._moves(step):
            return self.bind(step)

        def launch() -> None:
            self.bind(step)()
            for buffer in self.dying[step]:
                del self.live[buffer]

        return launch


def _run_all(launchers: Sequence[Launcher]) -> None:
    for launch in launchers:
        launch()


def _nothing() -> None:
    pass

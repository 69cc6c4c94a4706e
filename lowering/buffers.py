"""The buffers of a plan that is being made: merging those that can share their bytes, and placing them in arenas."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, Protocol

from rabbet.graph import NDArray, Role, TensorType, dims
from rabbet.lowering.lifetimes import Lifetimes
from rabbet.lowering.memory import Block, lay_out
from rabbet.lowering.plan import Arena, Branch, Buffer, Copy, Loop, Offset, Port, Step, Storage, Tensor
from rabbet.lowering.plan_format import replacing


class Addressing(Protocol):
    """What a memory space allows."""

    @property
    def alignment(self) -> int: ...

    @property
    def free_views(self) -> bool: ...

    @property
    def largest_block(self) -> int: ...


class Layout(NamedTuple):
    """The fields of a plan that say where its tensors lie."""

    entries: tuple[Port, ...]
    steps: tuple[Step, ...]
    exits: tuple[Port, ...]
    buffers: tuple[Buffer, ...]
    offsets: tuple[Offset, ...]
    arenas: Mapping[str, Arena]


class Buffers:
    def __init__(self, spaces: Mapping[str, Addressing]) -> None:
        self.entering: set[int] = set()
        """The buffers that the caller fills."""
        self._spaces, self._buffers = spaces, list[Buffer]()
        self._moved: dict[int, tuple[int, int]] = {}
        """For a buffer that has become part of another: that one, and the offset in it."""
        self._carried: dict[Step, Sequence[int]] = {}
        """For each step of a loop's body, the buffers that the loop carries."""
        self._first_in_scope = 0

    def new(
        self, name: str, type: TensorType, space: str, storage: Storage = Storage.ARENA, data: NDArray | None = None
    ) -> Tensor:
        """A tensor in a buffer of its own."""
        self._buffers.append(Buffer(space, type.nbytes, storage, data=data))
        return Tensor(name, type, space, len(self._buffers) - 1)

    def __getitem__(self, tensor: Tensor) -> Buffer:
        return self._buffers[self.locate(tensor).buffer]

    def locate(self, tensor: Tensor) -> Tensor:
        """The tensor in the buffer that holds it now."""
        while tensor.buffer in self._moved:
            buffer, offset = self._moved[tensor.buffer]
            tensor = replace(tensor, buffer=buffer, offset=tensor.offset + offset)
        return tensor

    def is_filled_by(self, tensor: Tensor) -> bool:
        return dims.same(tensor.type.nbytes, self[tensor].nbytes)

    def use(self, tensor: Tensor, alignment: int, *, is_bound: bool) -> None:
        """Note what a kernel asks of a tensor's address."""
        old = self[tensor]
        changed = replace(old, alignment=max(old.alignment, alignment), is_bound=old.is_bound or is_bound)
        self._buffers[self.locate(tensor).buffer] = changed

    @contextmanager
    def scope(self) -> Iterator[None]:
        """For a body. Only the buffers that are made inside are `movable` there."""
        outer, self._first_in_scope = self._first_in_scope, len(self._buffers)
        yield
        self._first_in_scope = outer

    def carry(self, body: Sequence[Step], buffers: Sequence[int]) -> None:
        self._carried.update(dict.fromkeys(body, buffers))

    def movable(self, tensors: Sequence[Tensor]) -> set[int]:
        """The buffers of those tensors that could as well be written somewhere else."""
        found = (self.locate(x).buffer for x in tensors if self._is_own(x))
        return {buffer for buffer in found if buffer >= self._first_in_scope}

    def move(self, part: Tensor, whole: Tensor, offset: int) -> None:
        """Make a tensor's buffer a part of another's."""
        self.use(whole, self[part].alignment, is_bound=self[part].is_bound)
        self._moved[self.locate(part).buffer] = self.locate(whole).buffer, offset

    def finish(self, entries: tuple[Port, ...], steps: tuple[Step, ...], exits: tuple[Port, ...]) -> Layout:
        """Drop the copies that need not be made, and give each buffer that is left its place."""
        self._merge_copied(steps, exits)
        numbers: dict[int, int] = {}

        def renumbered(tensor: Tensor) -> Tensor:
            tensor = self.locate(tensor)
            return replace(tensor, buffer=numbers.setdefault(tensor.buffer, len(numbers)))

        entries, steps, exits = replacing((entries, self._without_idle(steps), exits), Tensor, renumbered)
        buffers = [self._buffers[old] for old in numbers]
        lifetimes = Lifetimes(steps, [x.tensor.buffer for x in entries], [x.tensor.buffer for x in exits])
        epochs = {symbol: number for number, bind in enumerate(lifetimes.binds, 1) for symbol in bind.symbols}
        blocks: defaultdict[str, dict[int, Block]] = defaultdict(dict)
        updated = _updated(entries, steps, exits) if not lifetimes.binds else set()
        for number, buffer in enumerate(buffers):
            placed = blocks[buffer.space]
            if buffer.storage is Storage.ARENA:
                epoch = max((epochs.get(symbol, 0) for symbol in dims.symbols_in([buffer.nbytes])), default=0)
                span = (0, lifetimes.end) if number in updated else lifetimes.span(number)
                placed[number] = Block(buffer.nbytes, *span, epoch, number in updated)
        arenas, definitions = {}, []
        for name, placed in blocks.items():
            space = self._spaces[name]
            arenas[name], offsets, found = lay_out(list(placed.values()), space.alignment, space.largest_block, name)
            spared = sum(dims.estimate(block.size) for block in placed.values() if block.is_topmost)
            arenas[name] = Arena(*(max(n - spared, 0) for n in arenas[name]))
            definitions += found
            for number, offset in zip(placed, offsets, strict=True):
                buffers[number] = replace(buffers[number], offset=offset, is_topmost=placed[number].is_topmost)
        return Layout(entries, steps, exits, tuple(buffers), tuple(definitions), arenas)

    def _is_own(self, tensor: Tensor) -> bool:
        """Whether it fills a buffer in the arena that the plan's steps write."""
        is_written = self[tensor].storage is Storage.ARENA and self.locate(tensor).buffer not in self.entering
        return is_written and self.is_filled_by(tensor)

    def _merge_copied(self, steps: Sequence[Step], exits: Sequence[Port]) -> None:
        def located(tensor: Tensor) -> int:
            return self.locate(tensor).buffer

        lifetimes = Lifetimes(steps, self.entering, [located(port.tensor) for port in exits], located)
        for copy, position, scope in lifetimes.copies:
            source, target = located(copy.source), located(copy.target)
            alike = copy.source.space == copy.target.space and self._is_own(copy.source) and self._is_own(copy.target)
            if alike and source != target and dims.same(copy.source.type.nbytes, copy.target.type.nbytes):
                carried = [located(replace(copy.source, buffer=x)) for x in self._carried.get(copy, ())]
                if lifetimes.merge(source, target, position, scope, carried):
                    self.move(copy.target, copy.source, 0)

    def _without_idle(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        kept: list[Step] = []
        for step in steps:
            if isinstance(step, Loop):
                step = replace(step, body=self._without_idle(step.body))
            elif isinstance(step, Branch):
                step = replace(step, then=self._without_idle(step.then), otherwise=self._without_idle(step.otherwise))
            elif isinstance(step, Copy) and self[step.source] is self[step.target]:
                continue
            kept.append(step)
        return tuple(kept)


def _updated(entries: Sequence[Port], steps: Sequence[Step], exits: Sequence[Port]) -> set[int]:
    """The buffers of outputs that start as copies of inputs, and of those inputs. A decoder's cache is both."""
    inputs = {port.tensor.buffer for port in entries if port.role is Role.INPUT}
    outputs = {port.tensor.buffer for port in exits if port.role is Role.OUTPUT}
    copies = [x for x in steps if isinstance(x, Copy) and x.source.space == x.target.space]
    return {y.buffer for x in copies if x.source.buffer in inputs and x.target.buffer in outputs for y in x.tensors}

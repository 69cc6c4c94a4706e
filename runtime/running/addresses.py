"""Where a plan's tensors are in one context, and how large they are in the call that is running."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from rabbet.backends.space import Space
from rabbet.graph import InputError, TensorType, dims, limits
from rabbet.graph.dims import Symbol
from rabbet.lowering.backend import Handle
from rabbet.lowering.plan import Bind, Plan, Storage, Tensor, flattened
from rabbet.lowering.registers import SATURATION, Opcode, Registers
from rabbet.runtime.memory.workspace import Workspace

# Outgrowing an arena in the middle of a run costs that run, so it then grows by much.
_GROWTH_AT_START, _GROWTH_MIDWAY = 1.5, 4.0


class Addresses:
    """A buffer lies in the arena, or in a handle that it is `pinned` to; or it is *loose*, and then has a handle only
    while a call needs it: one of the caller's arrays, or one that a kernel allocated.
    """

    def __init__(self, plan: Plan, workspace: Workspace, pinned: Mapping[int, Handle], loose: Collection[int]) -> None:
        self.plan, self.workspace = plan, workspace
        self.registers = registers = Registers(plan.binds, plan.offsets)
        self.live: dict[int, Handle] = {}
        """The handles that loose buffers have now."""
        self._loose = {*loose, *(n for n, buffer in enumerate(plan.buffers) if buffer.storage is Storage.KERNEL)}
        self._pinned = {n: x.data for n, x in enumerate(plan.buffers) if x.data is not None} | dict(pinned)
        self._handles: dict[Tensor, Handle] = {}
        self._sized: list[Tensor] = []
        """Those of the handles that hold only until the inputs' shapes change."""
        self._measures: dict[Tensor, tuple[list[int], int, int]] = {}
        """For a tensor whose size or place is open: the registers of its shape, its offset, and its buffer's."""
        self._bases: dict[int, tuple[int, Space]] = {}
        """For a buffer outside the arena that native code uses: the register of its base, and its space."""
        self._tables: dict[int, object] = {}
        """What each such register, or an arena's, points to."""
        self.halted = registers.new(0)
        self._arena_bases = {name: registers.new(0) for name in plan.arenas}
        self._rooms = {name: registers.new(0) for name in plan.arenas}
        self._needs = self._arena_needs()
        self._violations = {bind: [registers.violation(x.condition) for x in bind.guards] for bind in plan.binds}
        self._halts: dict[Bind, int] = {}

    def _arena_needs(self) -> dict[Bind, dict[str, int]]:
        """After each step that binds symbols, the register of each arena's size so far."""
        registers, ends = self.registers, defaultdict[tuple[Bind, str], set[int]](set)
        fixed = dict.fromkeys(self.plan.arenas, 0)

        def refuse_over(most: int, size: int, space: str) -> None:
            """No arena has room for what is too large to exist."""
            if most < min(SATURATION, dims.upper_bound(size)):
                is_over = registers.apply(Opcode.LESS, registers.of(most), registers.of(size))
                need = registers.apply(Opcode.MULTIPLY, is_over, registers.of(SATURATION))
                ends[registers.bind_of(need), space].add(need)

        for tensor in (x for step in flattened(self.plan.steps) for x in step.writes if x.type.is_open):
            if self.plan.buffers[tensor.buffer].storage is Storage.KERNEL:
                refuse_over(limits.MOST_ELEMENTS, tensor.type.size, tensor.space)
        for number, buffer in enumerate(self.plan.buffers):
            if buffer.storage is not Storage.ARENA or self._is_spared(number):
                continue
            space = self.workspace.spaces[buffer.space]
            refuse_over(space.largest_block, buffer.nbytes, buffer.space)
            if dims.is_open(end := buffer.offset + dims.ceil_divide(buffer.nbytes, space.alignment) * space.alignment):
                ends[registers.bind_of(registers.of(end)), buffer.space].add(registers.of(end))
            else:
                fixed[buffer.space] = max(fixed[buffer.space], end)
        for name, end in fixed.items():
            ends[self.plan.start, name].add(registers.of(end))
        needs: dict[Bind, dict[str, int]] = {bind: {} for bind in self.plan.binds}
        for (bind, name), found in ends.items():
            needs[bind][name] = registers.fold(Opcode.MAXIMUM, found)
        return needs

    def _is_spared(self, buffer: int) -> bool:
        return self.plan.buffers[buffer].is_topmost and (buffer in self._loose or buffer in self._pinned)

    # Asking for registers, which all comes before the first run

    def address(self, tensor: Tensor, offset: int = 0) -> tuple[int, int]:
        """Two registers for some bytes into a tensor: its space's `base`, and an offset. On the host they add up."""
        buffer, of = tensor.buffer, self.registers.of
        if buffer not in self._loose and buffer not in self._pinned:
            return self._arena_bases[tensor.space], of(self.plan.buffers[buffer].offset + tensor.offset + offset)
        if buffer not in self._bases:
            self._bases[buffer] = self.registers.new(0), self.workspace.spaces[tensor.space]
            if buffer in self._pinned:
                self._point(*self._bases[buffer], [self._pinned[buffer]])
        return self._bases[buffer][0], of(tensor.offset + offset)

    def _point(self, register: int, space: Space, blocks: Sequence[Handle]) -> None:
        self.registers.values[register], self._tables[register] = space.base(blocks)

    def halt(self, bind: Bind) -> int:
        """A register that is not 0 if the run cannot go on past a step: a guard has failed, or an arena is full."""
        registers = self.registers
        if bind not in self._halts:
            full = [registers.apply(Opcode.LESS, self._rooms[name], need) for name, need in self._needs[bind].items()]
            self._halts[bind] = registers.fold(Opcode.MAXIMUM, [registers.of(0), *self._violations[bind], *full])
        return self._halts[bind]

    def measure(self, tensor: Tensor) -> None:
        """Prepare for Python to need a tensor's handle."""
        start, of = self.plan.buffers[tensor.buffer].offset, self.registers.of
        if dims.is_open(*tensor.type.shape, tensor.offset, start):
            self._measures[tensor] = [of(n) for n in tensor.type.shape], of(tensor.offset), of(start)

    def moves(self, tensor: Tensor) -> bool:
        """Whether a measured tensor may have another handle in each call."""
        return tensor.buffer in self._loose or tensor in self._measures

    # During a call

    def guards_hold(self, bind: Bind) -> bool:
        return not any(map(self.registers.values.__getitem__, self._violations[bind]))

    def sizes(self, binds: Collection[Bind]) -> dict[Symbol, int]:
        """The values that some steps gave their symbols when they last ran."""
        return {x: self.registers.values[self.registers.of(x.dim)] for bind in binds for x in bind.symbols}

    def make_room(self, bind: Bind) -> None:
        """For all whose size is known after a step. What the arenas held is lost if they grow."""
        values, growth = self.registers.values, _GROWTH_AT_START if bind is self.plan.start else _GROWTH_MIDWAY
        for name, need in self._needs[bind].items():
            if values[need] > max(values[self._rooms[name]], limits.MOST_ELEMENTS):
                self._refuse_huge(bind)
            self.workspace.reserve(name, values[need], growth)
        for name, room in self._rooms.items():
            values[room] = self.workspace.room(name)
            if arena := self.workspace.arenas.get(name):
                self._point(self._arena_bases[name], self.workspace.spaces[name], arena)

    def has_room(self, bind: Bind) -> bool:
        values = self.registers.values
        return all(values[need] <= values[self._rooms[name]] for name, need in self._needs[bind].items())

    def forget_arenas(self) -> None:
        self._handles.clear()
        self._sized.clear()

    def forget_sizes(self) -> None:
        while self._sized:
            del self._handles[self._sized.pop()]

    def place(self, buffer: int, handle: Handle) -> None:
        """Give a loose buffer its handle."""
        self.live[buffer] = handle
        if buffer in self._bases:
            register, space = self._bases[buffer]
            self._point(register, space, (handle,))

    def type_of(self, tensor: Tensor) -> TensorType:
        if (measures := self._measures.get(tensor)) is None:
            return tensor.type
        return TensorType(tuple(map(self.registers.values.__getitem__, measures[0])), tensor.type.dtype)

    def slot(self, tensor: Tensor) -> Handle:
        """A tensor's place in the arena, which a loose buffer has too; or a new array, if no room was made for it."""
        if self._is_spared(tensor.buffer):
            return self.workspace.spaces[tensor.space].empty(self.type_of(tensor))
        if (measures := self._measures.get(tensor)) is None:
            return self.workspace.view(
                tensor.space, self.plan.buffers[tensor.buffer].offset + tensor.offset, tensor.type
            )
        values = self.registers.values
        return self.workspace.view(tensor.space, values[measures[1]] + values[measures[2]], self.type_of(tensor))

    def handle(self, tensor: Tensor) -> Handle:
        if (handle := self._handles.get(tensor)) is not None:
            return handle
        if tensor.buffer in self._loose:
            return self._part(self.live[tensor.buffer], tensor)
        handle = self._part(self._pinned[tensor.buffer], tensor) if tensor.buffer in self._pinned else self.slot(tensor)
        if tensor not in self._measures:
            self._handles[tensor] = handle
        elif len(self.plan.binds) == 1:
            self._handles[tensor] = handle
            self._sized.append(tensor)
        return handle

    def _part(self, whole: Handle, tensor: Tensor) -> Handle:
        type, measures = self.type_of(tensor), self._measures.get(tensor)
        if whole.shape == type.shape and whole.dtype == type.dtype:
            return whole
        offset = tensor.offset if measures is None else self.registers.values[measures[1]]
        return self.workspace.spaces[tensor.space].view(whole, offset if type.size else 0, type)

    def _refuse_huge(self, bind: Bind) -> None:
        sizes = self.sizes(self.plan.binds[: self.plan.binds.index(bind) + 1])
        for tensor in (x for step in flattened(self.plan.steps) for x in step.writes if x.type.is_open):
            if not (type := tensor.type.with_sizes(sizes)).is_open and type.size > limits.MOST_ELEMENTS:
                raise InputError(
                    f"these inputs make {tensor.name!r} {type}, and a tensor has at most "
                    f"{limits.MOST_ELEMENTS:,} elements"
                )
        for buffer in self.plan.buffers:
            if not dims.is_open(nbytes := dims.substitute(buffer.nbytes, sizes)):
                self.workspace.spaces[buffer.space].check_size(nbytes)

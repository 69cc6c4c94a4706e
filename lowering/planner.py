"""From compiled regions to a plan: views, copies between spaces, and a slot in the arena for each buffer."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from rabbet.graph import Layer, Program, TensorType, Value, dtypes
from rabbet.lowering.backend import Backend, Fills, Kernel, View
from rabbet.lowering.memory import Arena, Block, pack
from rabbet.lowering.placement import Assignment, Placement
from rabbet.lowering.plan import HOST, Buffer, Copy, Edge, Launch, PlacedLayer, Plan, Port, Step, Strategy, Tensor
from rabbet.lowering.views import concatenation_offsets, split_offset

CALLER = "caller"


class Addressing(Protocol):
    """What a memory space allows."""

    @property
    def alignment(self) -> int: ...

    @property
    def free_views(self) -> bool: ...


class Planner:
    """Is given a program's kernels in running order, and then makes its plan."""

    def __init__(self, program: Program, spaces: Mapping[str, Addressing], backends: Iterable[Backend]) -> None:
        self.kernels: dict[Launch, Kernel] = {}
        self._program, self._spaces = program, spaces
        self._alignments: defaultdict[str, int] = defaultdict(lambda: 1)
        for backend in backends:
            self._alignments[backend.space_name] = max(self._alignments[backend.space_name], backend.alignment)
        self._steps: list[Step] = []
        self._edges: dict[tuple[Value, str], Edge] = {}
        self._entries: dict[Value, list[Port]] = {x: [] for x in program.graph.inputs}
        self._copies: defaultdict[Value, dict[str, Tensor]] = defaultdict(dict)
        self._writers: dict[Value, str] = {}
        self._members: dict[Buffer, list[Tensor]] = {}
        self._foreign: set[Buffer] = set()
        """Buffers that the plan's steps do not fill: the caller's, constants, and those that kernels allocate."""
        self._entered: set[Buffer] = set()
        results = (*program.output_names, *program.state_names)
        self._names = dict(zip(program.graph.outputs, results, strict=False))
        self._names.update(zip(program.reads, (*program.input_names, *program.state_names), strict=True))

    def add(self, item: Kernel | View, backend: Backend) -> None:
        space = backend.space_name
        if (
            isinstance(item, Kernel)
            and (offset := split_offset(item.graph)) is not None
            and self._allows(offset, space)
        ):
            item = View(item.graph, offset)
        if isinstance(item, View):
            base = self._read(item.base, backend)
            self._copies[item.value][space] = self._tensor(item.value, base.buffer, base.offset + item.offset)
        elif not self._concatenate_in_place(item, backend):
            self._launch(item, backend)
        self._writers.update(dict.fromkeys(item.graph.outputs, backend.name))

    def finish(self, placement: Placement, warnings: Sequence[str]) -> Plan:
        program = self._program
        results = (*program.output_names, *program.state_names)
        handed_on = program.graph.outputs[len(results) : len(program.graph.outputs) - len(program.checks)]
        names = (*results, *map(self._name, handed_on), *("check" for _ in program.checks))
        exits: dict[Buffer, Port] = {}
        for name, value in zip(names, program.graph.outputs, strict=True):
            tensor = self._own_buffer(value, exits)
            exits[tensor.buffer] = Port(name, tensor, self._writers.get(value, HOST))
        return Plan(
            program.input_names,
            program.output_names,
            program.state_names,
            program.checks,
            program.structure,
            program.handed,
            entries=tuple(map(tuple, self._entries.values())),
            exits=tuple(exits.values()),
            steps=tuple(self._steps),
            arenas=self._pack(exits),
            layers=_placed_layers(placement),
            edges=tuple(self._edges.values()),
            warnings=tuple(warnings),
        )

    def _allows(self, offset: int, space: str) -> bool:
        """Whether every backend in a space could use a view that starts there."""
        addressing = self._spaces[space]
        return offset % (self._alignments[space] if addressing.free_views else addressing.alignment) == 0

    def _name(self, value: Value) -> str:
        if value not in self._names:
            layers = value.node.layers if value.node else ()
            self._names[value] = value.name or (layers[-1].name if layers else "constant")
        return self._names[value]

    def _tensor(self, value: Value, buffer: Buffer, offset: int = 0) -> Tensor:
        tensor = Tensor(self._name(value), value.type, buffer, offset)
        self._members.setdefault(buffer, []).append(tensor)
        return tensor

    def _transfer(self, value: Value, source: Tensor, space: str, reason: str) -> Tensor:
        target = self._tensor(value, Buffer(space, value.type))
        self._steps.append(Copy(source, target, reason))
        return target

    def _fetch(self, value: Value, space: str, reader: str) -> Tensor:
        """The value in a space, brought there if need be."""
        copies = self._copies[value]
        if space in copies:
            return copies[space]
        if value in self._entries:
            tensor = self._tensor(value, Buffer(space, value.type))
            self._entries[value].append(Port(tensor.name, tensor, reader))
            self._entered.add(tensor.buffer)
            self._foreign.add(tensor.buffer)
        elif value.is_constant and space == HOST:
            tensor = self._tensor(value, Buffer(HOST, value.type, data=np.array(value.data, order="C")))
            self._foreign.add(tensor.buffer)
        else:
            source = next(iter(copies.values())) if space == HOST else self._fetch(value, HOST, reader)
            tensor = self._transfer(value, source, space, f"it is in {source.space} memory, and is read in {space}")
        copies[space] = tensor
        return tensor

    def _read(self, value: Value, backend: Backend) -> Tensor:
        """The value as a backend can use it."""
        tensor = self._fetch(value, backend.space_name, backend.name)
        writer, home = self._writers.get(value), next(iter(self._copies[value]))
        if tensor.offset % backend.alignment:
            strategy, reason = Strategy.COPY, f"it is a view that is not aligned to {backend.alignment} bytes"
            tensor = self._copies[value][tensor.space] = self._transfer(value, tensor, tensor.space, reason)
        elif home != tensor.space:
            strategy, reason = Strategy.COPY, f"{writer} works in {home} memory, and {backend.name} in {tensor.space}"
        elif writer != backend.name:
            strategy, reason = Strategy.IMPORT, f"both work in {home} memory"
        else:
            strategy, reason = Strategy.DIRECT, "one backend writes and reads it"
        if writer is not None:
            edge = Edge(tensor.name, writer, backend.name, strategy, value.type.nbytes, reason)
            self._edges.setdefault((value, backend.name), edge)
        return tensor

    def _launch(self, kernel: Kernel, backend: Backend) -> None:
        space, fills = backend.space_name, isinstance(kernel.code, Fills)
        inputs = tuple(self._read(x, backend) for x in kernel.graph.inputs)
        outputs = tuple(self._tensor(x, Buffer(space, x.type)) for x in kernel.graph.outputs)
        for value, tensor in zip(kernel.graph.outputs, outputs, strict=True):
            self._copies[value][space] = tensor
        if not fills:
            self._foreign.update(tensor.buffer for tensor in outputs)
        for tensor in (*inputs, *outputs):
            tensor.buffer.alignment = max(tensor.buffer.alignment, backend.alignment)
            tensor.buffer.bound |= fills
        scratch = None
        if kernel.scratch:
            type = TensorType((kernel.scratch,), dtypes.uint8)
            scratch = Tensor("scratch", type, Buffer(space, type))
        launch = Launch(kernel.name, backend.name, space, kernel.code, inputs, outputs, scratch, kernel.graph.layers)
        self._steps.append(launch)
        self.kernels[launch] = kernel

    def _concatenate_in_place(self, kernel: Kernel, backend: Backend) -> bool:
        """If a kernel only lays whole buffers end to end, have their writers fill its output instead."""
        space, offsets = backend.space_name, concatenation_offsets(kernel.graph)
        if offsets is None or not all(self._allows(offset, space) for offset in offsets):
            return False
        (node,) = kernel.graph.nodes
        if any(space not in self._copies[x] or x in self._program.graph.outputs for x in node.inputs):
            return False
        parts = [self._copies[x][space] for x in node.inputs]
        movable = {part.buffer for part in parts if _fills_buffer(part) and part.buffer not in self._foreign}
        if len(movable) < len(parts):
            return False
        whole = Buffer(space, node.output.type, alignment=self._alignments[space], bound=True)
        self._copies[node.output][space] = self._tensor(node.output, whole)
        for value, part, offset in zip(node.inputs, parts, offsets, strict=True):
            self._read(value, backend)
            for member in self._members.pop(part.buffer):
                member.buffer, member.offset = whole, member.offset + offset
                self._members[whole].append(member)
        return True

    def _own_buffer(self, value: Value, taken: Mapping[Buffer, Port]) -> Tensor:
        """A result in a buffer that holds nothing else, and so can be the caller's."""
        tensor = self._fetch(value, next(iter(self._copies[value]), HOST), HOST)
        if tensor.buffer.data is not None:
            reason = "the output is a constant"
        elif tensor.buffer in self._entered:
            reason = "the output has the bytes of an input"
        elif tensor.buffer in taken:
            reason = "the output has the bytes of another output"
        elif not _fills_buffer(tensor):
            reason = "the output is part of a larger tensor"
        else:
            return tensor
        source = self._writers.get(value, HOST)
        edge = Edge(tensor.name, source, source, Strategy.COPY, value.type.nbytes, reason)
        self._edges[value, f"{CALLER} {len(taken)}"] = edge
        return self._transfer(value, tensor, tensor.space, reason)

    def _pack(self, exits: Iterable[Buffer]) -> dict[str, Arena]:
        """Give a slot to each buffer that needs one. Ports have theirs too, for the calls that copy."""
        first, last = dict.fromkeys(self._entered, 0), {}
        for position, step in enumerate(self._steps):
            for tensor in step.tensors:
                first.setdefault(tensor.buffer, position)
                last[tensor.buffer] = position
        last.update(dict.fromkeys(exits, len(self._steps)))
        by_space: defaultdict[str, list[Buffer]] = defaultdict(list)
        for buffer in last:
            if buffer in self._entered or buffer not in self._foreign:
                by_space[buffer.space].append(buffer)
        arenas = {}
        for space in dict.fromkeys(buffer.space for buffer in last):
            buffers = by_space[space]
            blocks = [Block(buffer.type.nbytes, first[buffer], last[buffer]) for buffer in buffers]
            arenas[space], offsets = pack(blocks, self._spaces[space].alignment)
            for buffer, offset in zip(buffers, offsets, strict=True):
                buffer.slot = offset
        return arenas


def _fills_buffer(tensor: Tensor) -> bool:
    return tensor.type.nbytes == tensor.buffer.type.nbytes


def _placed_layers(placement: Placement) -> tuple[PlacedLayer, ...]:
    assignments: dict[Layer, Assignment] = {}
    for node, assignment in placement.items():
        for layer in node.layers:
            if layer not in assignments or len(assignment.refused) > len(assignments[layer].refused):
                assignments[layer] = assignment
    return tuple(
        PlacedLayer(*layer, assignment.backend.name, dict(assignment.refused))
        for layer, assignment in assignments.items()
    )

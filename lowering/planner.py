"""From compiled kernels to a plan: views, copies between spaces, loops and branches, and the arenas."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from rabbet.graph import Graph, Layer, Node, Program, TensorType, Value, attributes, dims, dtypes
from rabbet.graph.primitives.control import results_of
from rabbet.graph.program import Role
from rabbet.lowering.backend import Backend, Kernel, View
from rabbet.lowering.buffers import Addressing, Buffers
from rabbet.lowering.placement import Assignment, Placement
from rabbet.lowering.plan import (
    CALLER,
    HOST,
    Bind,
    Branch,
    Copy,
    Edge,
    Launch,
    Loop,
    PlacedLayer,
    Plan,
    Port,
    Step,
    Storage,
    Strategy,
    Tensor,
    flattened,
)
from rabbet.lowering.views import concatenation_offsets, split_offset

Body: TypeAlias = tuple[Graph, Callable[[], None]]
"""The graph of a loop or of one side of a branch, and a function that adds its kernels to the planner."""


class Planner:
    """Is given a program's kernels in running order, and then makes its plan."""

    def __init__(self, program: Program, spaces: Mapping[str, Addressing], backends: Iterable[Backend]) -> None:
        self.kernels: list[Kernel] = []
        """In the order of the plan's code."""
        self._program, self._spaces, self._buffers = program, spaces, Buffers(spaces)
        self._alignments: defaultdict[str, int] = defaultdict(lambda: 1)
        for backend in backends:
            self._alignments[backend.space_name] = max(self._alignments[backend.space_name], backend.alignment)
        self._steps: list[Step] = []
        self._edges: dict[tuple[Value, str], Edge] = {}
        self._labels = dict(zip(program.graph.inputs, program.reads, strict=True))
        self._entries: list[Port] = []
        self._copies: defaultdict[Value, dict[str, Tensor]] = defaultdict(dict)
        self._writers: dict[Value, str] = {}
        self._computed: set[dims.Symbol] = set()
        self._names = {x: name for role in (Role.STATE, Role.OUTPUT) for name, x in program.results(role)}
        self._names.update({x: label.name for x, label in self._labels.items()})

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
            name, offset = self._name(item.value), base.offset + item.offset
            self._copies[item.value][space] = Tensor(name, item.value.type, space, base.buffer, offset)
        elif not self._concatenate_without_kernel(item, backend):
            self._launch(item, backend)
        self._writers.update(dict.fromkeys(item.graph.outputs, backend.name))

    def add_bind(self, node: Node[attributes.Bind]) -> None:
        self._copies[node.output][HOST] = source = self._for_runtime(node.inputs[0], "it holds computed sizes")
        self._steps.append(Bind(node.attrs.symbols, source, node.attrs.guards, node.layers))
        self._computed.update(node.attrs.symbols)

    def add_empty(self, value: Value) -> None:
        self._copies[value][HOST] = self._buffers.new(
            self._name(value), value.type, HOST, Storage.CONSTANT, np.empty(0)
        )

    def add_loop(self, node: Node, backend: Backend, body: Body) -> None:
        """Each carried value has a buffer that lasts for the loop. Most copies to and from those are merged away."""
        operands = [self._read(x, backend) for x in node.inputs]
        carried = [self._copy(y, x, "a loop carries it") for x, y in zip(operands, node.outputs, strict=False)]

        def carry(results: Sequence[Tensor]) -> None:
            # In two rounds, as one result may be another's old value.
            held = [self._copy(y, x, "a loop carries it") for x, y in zip(results, node.outputs, strict=True)]
            self._steps += [Copy(x, y, "a loop carries it") for x, y in zip(held, carried, strict=True)]
            self._buffers.carry(self._steps, [x.buffer for x in carried])

        steps = self._body(body, [*carried, *operands[len(carried) :]], backend, carry)
        self._steps.append(Loop(carried[0], steps, node.layers))
        self._give(node.outputs, carried, backend)

    def add_branch(self, node: Node, backend: Backend, then: Body, otherwise: Body) -> None:
        flag = self._for_runtime(node.inputs[0], "it picks a branch")
        operands = [self._read(x, backend) for x in node.inputs[1:]]
        outputs = [self._new(x, backend.space_name) for x in node.outputs]

        def join(results: Sequence[Tensor]) -> None:
            self._steps += [Copy(x, y, "a branch gives it") for x, y in zip(results, outputs, strict=True)]

        first, second = (self._body(side, operands, backend, join) for side in (then, otherwise))
        self._steps.append(Branch(flag, first, second, node.layers))
        self._give(node.outputs, outputs, backend)

    def finish(self, placement: Placement, warnings: Sequence[str]) -> Plan:
        program, exits = self._program, dict[int, Port]()
        for label, value in zip(program.gives, program.graph.outputs, strict=True):
            if label.role is not Role.SIZE:
                is_inner = label.role in (Role.SAVED, Role.PLACES)
                tensor = self._fetch(value, HOST, HOST) if is_inner else self._own_buffer(value, exits)
                exits[-len(exits) - 1 if is_inner else self._buffers.locate(tensor).buffer] = Port(
                    *label, tensor, self._writers.get(value, HOST)
                )
        symbols = tuple(dict.fromkeys(x for shape in program.extents.values() for x in map(dims.sole_atom, shape) if x))
        self._update_in_place(list(exits.values()))
        layout = self._buffers.finish(tuple(self._entries), tuple(self._steps), tuple(exits.values()))
        return Plan(
            extents=dict(program.extents),
            start=Bind(symbols, None, program.guards),  # type: ignore[arg-type]
            **layout._asdict(),
            code=tuple(kernel.code for kernel in self.kernels),
            structure=program.structure,
            caution=program.caution,
            layers=_placed_layers(placement),
            edges=tuple(self._edges.values()),
            notes=program.notes,
            warnings=tuple(warnings),
        )

    def _update_in_place(self, exits: Sequence[Port]) -> None:
        """Let a state variable leave in the buffer that it enters in, if it is last read to be copied there.

        Its old rows must all have been saved by then, and no step may still have to start the call again.
        """

        def buffer_of(tensor: Tensor) -> int:
            return self._buffers.locate(tensor).buffer

        steps = self._steps
        undoing = {buffer_of(port.tensor) for port in exits if port.role in (Role.SAVED, Role.PLACES)}

        def last(test: Callable[[Step], bool]) -> int:
            return max((n for n, step in enumerate(steps) if any(map(test, flattened([step])))), default=-1)

        ready = last(lambda step: isinstance(step, Bind) or any(buffer_of(x) in undoing for x in step.writes))
        for name in (port.name for port in exits if port.role is Role.SAVED):
            entry, *others = (x.tensor for x in self._entries if x[:2] == (Role.STATE, name))
            (result,) = (x.tensor for x in exits if x[:2] == (Role.STATE, name))
            number = last(lambda step: buffer_of(entry) in map(buffer_of, step.reads))  # noqa: B023 - it is called at once
            is_copied = isinstance(copy := steps[number], Copy) and buffer_of(copy.target) == buffer_of(result)
            if is_copied and number > ready and not others and entry.space == HOST:
                self._buffers.move(result, entry, 0)

    def _body(
        self, body: Body, operands: Sequence[Tensor], backend: Backend, end: Callable[[Sequence[Tensor]], None]
    ) -> tuple[Step, ...]:
        """The steps of a body that reads these tensors. `end` adds those that put its results where they belong."""
        (graph, build), outer = body, (self._steps, self._copies)
        self._steps, self._copies = [], defaultdict(dict)
        for value, tensor in zip(graph.inputs, operands, strict=True):
            self._copies[value][tensor.space] = tensor
        with self._buffers.scope():
            build()
            end([self._fetch(x, backend.space_name, backend.name) for x in results_of(graph)])
        steps, (self._steps, self._copies) = self._steps, outer
        return tuple(steps)

    def _give(self, values: Sequence[Value], tensors: Sequence[Tensor], backend: Backend) -> None:
        for value, tensor in zip(values, tensors, strict=True):
            self._copies[value][tensor.space], self._writers[value] = tensor, backend.name

    def _allows(self, offset: int, space: str) -> bool:
        """Whether every backend in a space could use a view that starts there."""
        addressing = self._spaces[space]
        return offset % (self._alignments[space] if addressing.free_views else addressing.alignment) == 0

    def _name(self, value: Value) -> str:
        if value not in self._names:
            layers = value.node.layers if value.node else ()
            self._names[value] = value.name or (layers[-1].name if layers else "constant")
        return self._names[value]

    def _new(self, value: Value, space: str, storage: Storage = Storage.ARENA) -> Tensor:
        data = np.array(value.data, order="C") if storage is Storage.CONSTANT else None
        return self._buffers.new(self._name(value), value.type, space, storage, data)

    def _copy(self, value: Value, source: Tensor, reason: str, space: str | None = None) -> Tensor:
        target = self._new(value, space or source.space)
        self._steps.append(Copy(source, target, reason))
        return target

    def _fetch(self, value: Value, space: str, reader: str) -> Tensor:
        """The value in a space, brought there if need be."""
        copies = self._copies[value]
        if space in copies:
            return copies[space]
        if value in self._labels:
            tensor = self._new(value, space)
            self._entries.append(Port(*self._labels[value], tensor, reader))
            self._buffers.entering.add(tensor.buffer)
        elif value.is_constant and space == HOST:
            tensor = self._new(value, HOST, Storage.CONSTANT)
        else:
            source = next(iter(copies.values())) if space == HOST else self._fetch(value, HOST, reader)
            tensor = self._copy(value, source, f"it is in {source.space} memory, and is read in {space}", space)
        copies[space] = tensor
        return tensor

    def _for_runtime(self, value: Value, reason: str) -> Tensor:
        """The value on the host, where the runtime itself reads it."""
        if HOST not in self._copies[value] and (writer := self._writers.get(value)):
            self._edges[value, HOST] = Edge(self._name(value), writer, HOST, Strategy.COPY, value.type.nbytes, reason)
        return self._fetch(value, HOST, HOST)

    def _read(self, value: Value, backend: Backend) -> Tensor:
        """The value as a backend can use it."""
        tensor = self._fetch(value, backend.space_name, backend.name)
        writer, home = self._writers.get(value), next(iter(self._copies[value]))
        if self._buffers.locate(tensor).offset % backend.alignment:
            strategy, reason = Strategy.COPY, f"it is a view that is not aligned to {backend.alignment} bytes"
            tensor = self._copies[value][tensor.space] = self._copy(value, tensor, reason)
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
        space, graph, allocates = backend.space_name, kernel.graph, kernel.code.allocates
        inputs = tuple(self._read(x, backend) for x in graph.inputs)
        if kernel.updates is None:
            outputs = tuple(self._new(x, space, Storage.KERNEL if allocates else Storage.ARENA) for x in graph.outputs)
        else:
            original = replace(self._read(kernel.updates, backend), type=graph.outputs[0].type)
            outputs = (self._copy(graph.outputs[0], original, "it is updated, and its old contents are needed"),)
            inputs = tuple(outputs[0] if x is kernel.updates else y for x, y in zip(graph.inputs, inputs, strict=True))
        self._give(graph.outputs, outputs, backend)
        for tensor in (*inputs, *outputs):
            self._buffers.use(tensor, backend.alignment, is_bound=not allocates)
        type = TensorType((kernel.scratch,), dtypes.uint8)
        scratch = self._buffers.new("scratch", type, space) if kernel.scratch else None
        code = len(self.kernels)
        self._steps.append(Launch(kernel.name, backend.name, space, code, inputs, outputs, scratch, graph.layers))
        self.kernels.append(kernel)

    def _concatenate_without_kernel(self, kernel: Kernel, backend: Backend) -> bool:
        """If a kernel only lays whole buffers end to end, have their writers fill its output instead."""
        space, offsets = backend.space_name, concatenation_offsets(kernel.graph)
        if offsets is None or not all(self._allows(offset, space) for offset in offsets):
            return False
        (node,) = kernel.graph.nodes
        if any(space not in self._copies[x] or x in self._program.graph.outputs for x in node.inputs):
            return False
        parts = [self._copies[x][space] for x in node.inputs]
        # A part is written before a size that is computed later could say where.
        if len(self._buffers.movable(parts)) < len(parts) or self._computed & dims.symbols_in(node.output.shape):
            return False
        self._copies[node.output][space] = whole = self._new(node.output, space)
        self._buffers.use(whole, self._alignments[space], is_bound=True)
        for value, part, offset in zip(node.inputs, parts, offsets, strict=True):
            self._read(value, backend)
            self._buffers.move(part, whole, offset)
        return True

    def _own_buffer(self, value: Value, taken: Mapping[int, Port]) -> Tensor:
        """A result in a buffer that holds nothing else, and so can be the caller's."""
        tensor = self._fetch(value, next(iter(self._copies[value]), HOST), HOST)
        buffer = self._buffers.locate(tensor).buffer
        if self._buffers[tensor].storage is Storage.CONSTANT:
            reason = "the output is a constant"
        elif buffer in self._buffers.entering:
            reason = "the output has the bytes of an input"
        elif buffer in taken:
            reason = "the output has the bytes of another output"
        elif not self._buffers.is_filled_by(tensor):
            reason = "the output is part of a larger tensor"
        else:
            return tensor
        source = self._writers.get(value, HOST)
        edge = Edge(tensor.name, source, source, Strategy.COPY, value.type.nbytes, reason)
        self._edges[value, f"{CALLER} {len(taken)}"] = edge
        return self._copy(value, tensor, reason)


def _placed_layers(placement: Placement) -> tuple[PlacedLayer, ...]:
    worst: dict[Layer, Assignment] = {}
    for node, assignment in placement.items():
        for layer in node.layers:
            if layer not in worst or len(assignment.refused) > len(worst[layer].refused):
                worst[layer] = assignment
    return tuple(PlacedLayer(*layer, x.backend.name, dict(x.refused)) for layer, x in worst.items())

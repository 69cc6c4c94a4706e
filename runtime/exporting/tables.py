"""Plans as the constant data of a library: the jobs and registers that a frame has in process, in `tables.h`'s form."""

from collections.abc import Iterable, Mapping
from typing import BinaryIO

import numpy as np

from rabbet.backends.base import Weight
from rabbet.backends.host import HOST
from rabbet.backends.tvm.cpu.native.code import Assembler, CpuCode
from rabbet.backends.tvm.cpu.native.job import Job, Op
from rabbet.backends.tvm.cpu.native.library import Routine, symbol_of
from rabbet.graph import NDArray, Role, Spec, dims, fingerprint
from rabbet.graph.conditions import Guard
from rabbet.lowering.plan import Bind, Plan, Port
from rabbet.runtime.exporting.interface import Interface, c_string
from rabbet.runtime.exporting.plans import Plans
from rabbet.runtime.exporting.targets import Target
from rabbet.runtime.memory.workspace import Workspace
from rabbet.runtime.running.addresses import Addresses


def _struct(*values: object, **fields: object) -> str:
    return "{" + ", ".join([*map(str, values), *(f".{name} = {x}" for name, x in fields.items())]) + "}"


def _array(type: str, items: Iterable[object]) -> str:
    return f"({type} const[]){_struct(*listed)}" if (listed := list(items)) else "NULL"


def _list(type: str, items: Iterable[object]) -> str:
    return _struct(len(listed := list(items)), _array(type, listed))


class _Addresses(Addresses):
    """The registers that Python sets and reads in process, by their numbers, for the library to do so."""

    def __init__(self, plan: Plan, workspace: Workspace) -> None:
        computed = {symbol for bind in plan.binds[1:] for symbol in bind.symbols}
        results = [x.tensor for x in plan.exits if x.role in (Role.OUTPUT, Role.STATE)]
        early = [x for x in results if computed.isdisjoint(dims.symbols_in(x.type.shape))]
        self.placed = {x.buffer for x in (*(port.tensor for port in plan.entries), *early)}
        """The buffers that lie where the library says, rather than in the arena."""
        super().__init__(plan, workspace, {}, self.placed)
        self.arena = self._arena_bases.setdefault(HOST.name, self.registers.new(0))
        self.room = self._rooms.setdefault(HOST.name, self.registers.new(0))

    def need(self, bind: Bind) -> int:
        return self._needs[bind].get(HOST.name, self.registers.of(0))

    def guards(self, bind: Bind) -> Iterable[tuple[int, Guard]]:
        return zip(self._violations[bind], bind.guards, strict=True)

    def constants(self) -> dict[int, NDArray]:
        """By the register of its address."""
        return {base: self._pinned[buffer] for buffer, (base, _) in self._bases.items() if buffer in self._pinned}


class Tables:
    """Writes the C source of the tables, and meanwhile gathers the routines and the weights that they point to."""

    def __init__(self, made: Plans, interface: Interface, target: Target, weights: BinaryIO) -> None:
        self._made, self._interface, self._target, self._weights = made, interface, target, weights
        self._offsets: dict[str, int] = {}
        self.routines: dict[str, Routine] = {}
        inputs, outputs = ([x.name for x in specs] for specs in (interface.inputs, interface.outputs))
        state = list(made.network.initial_state)
        self._names = {Role.INPUT: inputs, Role.OUTPUT: outputs, Role.STATE: state, Role.SAVED: state}

    def source(self) -> str:
        made, network = self._made, self._made.network
        lacks = f"this library was exported for {self._target.machine.cpu}, and this processor lacks"
        tables = _struct(
            inputs=_list("model_info", (self._info(x, network.defaults.get(x.name)) for x in self._interface.inputs)),
            outputs=_list("model_info", (self._info(x, None) for x in self._interface.outputs)),
            state=_list("variable", map(self._variable, network.initial_state.values())),
            plans=_list("plan", map(self._plan, made.plans)),
            features=_list("feature", (_struct(c_string(f"{lacks} {n}"), *x) for n, x in self._target.needs.items())),
            threads=made.compiler.resources.options.threads,
            may_share=int(any(isinstance(x, CpuCode) and x.may_share for plan in made.plans for x in plan.code)),
        )
        declarations = [f"void {symbol}(void);" for symbol in self.routines]
        head = ['#include "tables.h"', "extern const char weights[];", "const int model_max_rank = MODEL_MAX_RANK;"]
        return "\n".join([*head, *declarations, f"const tables exported = {tables};\n"])

    def _stored(self, data: NDArray, key: str | None = None) -> str:
        """The address that some data will have. Equal data is stored once."""
        elements = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        if (key := key or fingerprint(elements.tobytes())) not in self._offsets:
            self._weights.write(bytes(-self._weights.tell() % HOST.alignment))
            self._offsets[key] = self._weights.tell()
            self._weights.write(elements.data)
        return f"weights + {self._offsets[key]}"

    def _variable(self, initial: NDArray) -> str:
        is_zero = not np.ascontiguousarray(initial).reshape(-1).view(np.uint8).any()
        return _struct(initial.nbytes, "NULL" if is_zero else self._stored(initial))

    def _info(self, spec: Spec, default: NDArray | None) -> str:
        assert spec.dtype is not None
        shape, encoding = spec.shape or (), spec.quantization
        fields: dict[str, object] = {}
        if encoding and np.size(encoding.scale) == 1 and np.isfinite(encoding.scale).all():
            fields |= {
                "scale": float(np.ravel(encoding.scale)[0]).hex(),
                "zero_point": np.ravel(encoding.zero_point)[0],
            }
        if default is not None:
            preset = _struct(self._stored(default), default.nbytes, default.ndim, _struct(*default.shape or [0]))
            fields["preset"] = _array("model_tensor", [preset])
        return _struct(
            name=c_string(spec.name),
            name_bytes=f"sizeof {c_string(spec.name)} - 1",
            dtype=c_string(spec.dtype.name),
            element_bytes=spec.dtype.itemsize,
            rank=-1 if spec.shape is None else len(shape),
            shape=_array("int64_t", (n if isinstance(n, int) else -1 for n in shape)),
            dimensions=_array("const char *", (c_string(n) if isinstance(n, str) else "NULL" for n in shape)),
            **fields,
        )

    def _plan(self, plan: Plan) -> str:
        addresses = _Addresses(plan, self._made.compiler.workspace())
        assemblers = [Assembler(steps, addresses) for steps in ([plan.start], plan.steps)]
        fields = self._ports(addresses) | {
            "extents": _list("extent", self._extents(addresses)),
            "binds": _list("bind", (self._bind(addresses, bind) for bind in plan.binds)),
        }
        # Each register has been asked for by now.
        start, steps = (self._job(x.job()) for x in assemblers)
        constants = {register: self._stored(data) for register, data in addresses.constants().items()}
        return _struct(
            registers=_words(addresses.registers.values, constants),
            start=start,
            steps=steps,
            arena=addresses.arena,
            room=addresses.room,
            halted=addresses.halted,
            **fields,
        )

    def _job(self, job: Job) -> str:
        def address(x: Routine | Weight, offset: int) -> str:
            if isinstance(x, Weight):
                return f"{self._stored(x.handle, x.key)} + {offset}"
            self.routines[symbol_of(x.key)] = x
            return symbol_of(x.key)

        return _words([*job.words, Op.END.value], {n: address(x, job.words[n]) for n, x in job.relocations.items()})

    def _extents(self, addresses: _Addresses) -> Iterable[str]:
        for number, spec in enumerate(self._interface.inputs):
            for axis, extent in enumerate(addresses.plan.extents[spec.name]):
                low, high = dims.bounds(extent)
                sizes = f"{low}" if low == high else f"from {low} to {high}"
                text = c_string(f"axis {axis} of input {spec.name!r} to be {sizes}")
                yield _struct(number, axis, addresses.registers.of(extent), low, high, text)

    def _bind(self, addresses: _Addresses, bind: Bind) -> str:
        def text(guard: Guard) -> str:
            return dims.describe(guard.condition) + (f", for layer {guard.layer.name!r}" if guard.layer else "")

        guards = (_struct(register, c_string(text(guard))) for register, guard in addresses.guards(bind))
        return _struct(addresses.need(bind), _list("guard", guards))

    def _ports(self, addresses: _Addresses) -> dict[str, str]:
        plan, of = addresses.plan, addresses.registers.of

        def port(x: Port) -> str:
            index = self._names[x.role].index(x.name) if x.role in self._names else 0
            place, type = addresses.address(x.tensor), x.tensor.type
            is_placed = int(x.tensor.buffer in addresses.placed)
            return _struct(index, is_placed, *place, of(type.nbytes), _list("reg", map(of, type.shape)))

        def having(role: Role, ports: Iterable[Port]) -> list[Port]:
            return [x for x in ports if x.role is role]

        entering, updates = {x.tensor.buffer for x in plan.entries}, having(Role.STATE, plan.exits)
        in_place = {x.name for x in updates if x.tensor.buffer in entering}
        saved = zip(having(Role.SAVED, plan.exits), having(Role.PLACES, plan.exits), strict=True)
        return {
            "inputs": _list("port", map(port, having(Role.INPUT, plan.entries))),
            "outputs": _list("port", map(port, having(Role.OUTPUT, plan.exits))),
            "reads": _list("port", map(port, having(Role.STATE, plan.entries))),
            "updates": _list("port", (port(x) for x in updates if x.name not in in_place)),
            "checks": _list("check", (_struct(port(x), c_string(x.name)) for x in having(Role.CHECK, plan.exits))),
            "undos": _list("undo", (_struct(port(x), port(y)) for x, y in saved if x.name in in_place)),
        }


def _words(values: Iterable[int], addresses: Mapping[int, str]) -> str:
    """Numbers, of which the dynamic loader fills in those that are addresses."""
    words = (f"(int64_t)({addresses[n]})" if n in addresses else _number(x) for n, x in enumerate(values))
    return _list("int64_t", words)


def _number(x: int) -> str:
    return "INT64_MIN" if x == -(2**63) else str(x)

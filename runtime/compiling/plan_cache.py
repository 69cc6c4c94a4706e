"""A model's plans: one for each set of input types, and for each outcome of the stages that decide its shapes."""

import gc
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from threading import Lock, RLock
from typing import TypeAlias

from rabbet.backends import forks
from rabbet.frontend.network import Network
from rabbet.frontend.tracing import Traced
from rabbet.graph import Graph, InputError, NDArray, Program, TensorType
from rabbet.lowering.plan import Plan
from rabbet.runtime.compiling.compiler import Compiled, Compiler
from rabbet.runtime.compiling.pickling import load_plan, save_plan

MOST_PLANS = 256


@dataclass(frozen=True)
class Stage:
    """What must be known before a plan can be chosen: what `plan` gives first, or else the operand at `position`."""

    plan: Plan | None
    position: int = 0


Types: TypeAlias = Mapping[str, TensorType]
Observe: TypeAlias = Callable[[Stage], NDArray]
Path: TypeAlias = tuple[object, ...]
"""A place in the decision tree: the input types, and then what each stage so far gave."""


class PlanCache:
    """The most recently used parts of the tree are in memory, and the rest in the cache on disk.

    There, a network with a key has its plans by path, so that it need not be traced; any other has them by graph.
    """

    def __init__(self, network: Network, compiler: Compiler) -> None:
        self.network, self.compiler = network, compiler
        self._tree: OrderedDict[Path, Plan | Stage] = OrderedDict()
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self._tree_lock, self.compiling = Lock(), RLock()

    def __iter__(self) -> Iterator[Plan]:
        """Those in memory, the stages' too."""
        with self._tree_lock:
            return iter(list(filter(None, map(_plan_of, self._tree.values()))))

    def checked(self, types: Types) -> dict[str, TensorType]:
        """Input types that fit the network, in its order."""
        self.network.check_inputs(types)
        return {spec.name: types[spec.name] for spec in self.network.inputs if spec.name in types} | dict(types)

    def find(self, types: Types, observe: Observe) -> tuple[Plan, list[NDArray]]:
        """The plan for a call, and what its stages gave."""
        seen: list[NDArray] = []
        if (plan := _descend(types, seen, observe, self._recall)) is None:
            with self.compiling, nullcontext() if isinstance(self.network, Traced) else _collector_paused():
                if (plan := _descend(types, seen, observe, self._load)) is None:
                    plan = self._plan(self._trace(types, seen, observe)[-1])
                    self._store(_path(types, seen), plan)
        return plan, seen

    def recompile(self, types: Types, observe: Observe) -> Compiled:
        """All that a call runs as one plan, made afresh so that it comes with its graphs."""
        with self.compiling:
            return self.compiler.compile(*self._trace(types, [], observe))

    def clear(self) -> None:
        with self._tree_lock:
            self._tree.clear()

    def _trace(self, types: Types, seen: list[NDArray], observe: Observe) -> list[Program]:
        """Replay the recipe with the values that are `seen` already, and compile and run the stages after those."""
        known = iter(list(seen))
        parts: list[Program] = []

        def run_stage(program: Program) -> NDArray:
            if (value := next(known, None)) is None:
                path = _path(types, seen)
                if not isinstance(stage := self._load(path), Stage):
                    self._store(path, stage := self._stage(program))
                seen.append(value := observe(stage))
            parts.append(program)
            return value

        settings = self.compiler.settings
        program = self.network.specialize(types, run_stage, settings.keep)
        if unknown := set(settings.float32_layers) - {x.name for part in (*parts, program) for x in part.graph.layers}:
            raise InputError(f"float32_layers names {min(unknown)!r}, and the network runs no such layer")
        return [*parts, _keeping(program, settings.keep)]

    def _stage(self, program: Program) -> Stage:
        wanted = program.graph.outputs[0]
        return Stage(None, program.reads.index(wanted)) if wanted in program.reads else Stage(self._plan(program))

    def _plan(self, program: Program) -> Plan:
        if self.network.key is not None:
            return self.compiler.compile(program).plan
        names = [(node.layers, [x.name for x in node.outputs]) for node in program.graph.nodes]
        ports = (program.input_names, program.output_names, program.state_names, program.structure, program.handed)
        key = self.compiler.key(program.graph.key, ports, names)
        plan: Plan | None = load_plan(self.compiler, key)
        if plan is None:
            self._save(key, plan := self.compiler.compile(program).plan)
        return plan

    def _load(self, path: Path) -> Plan | Stage | None:
        if (found := self._recall(path)) is None and self.network.key is not None:
            found = load_plan(self.compiler, self.compiler.key(self.network.key, path))
            if found is not None:
                self._remember(path, found)
        return found

    def _store(self, path: Path, found: Plan | Stage) -> None:
        self._remember(path, found)
        if self.network.key is not None:
            self._save(self.compiler.key(self.network.key, path), found)

    def _save(self, key: str, found: Plan | Stage) -> None:
        # What made a backend fail may be gone by the next time.
        if (plan := _plan_of(found)) is None or not plan.warnings:
            save_plan(self.compiler, key, found, plan.backends if plan else set())

    def _recall(self, path: Path) -> Plan | Stage | None:
        with self._tree_lock:
            if (found := self._tree.get(path)) is not None:
                self._tree.move_to_end(path)
            return found

    def _remember(self, path: Path, found: Plan | Stage) -> None:
        with self._tree_lock:
            self._tree[path] = found
            if len(self._tree) > MOST_PLANS:
                self._tree.popitem(last=False)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Planning copies a graph several times, and copies that die young cost Python's collector far less.

    A traced function is the user's code, which may count on the collector, so it does not run under this.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _descend(
    types: Types, seen: list[NDArray], observe: Observe, lookup: Callable[[Path], Plan | Stage | None]
) -> Plan | None:
    """Follow the tree as far as it is known, adding what each stage gives to `seen`."""
    while isinstance(found := lookup(_path(types, seen)), Stage):
        seen.append(observe(found))
    return found


def _path(types: Types, seen: list[NDArray]) -> Path:
    return (tuple(types.items()), *(value.tobytes() for value in seen))


def _plan_of(found: Plan | Stage) -> Plan | None:
    return found.plan if isinstance(found, Stage) else found


def _keeping(program: Program, names: tuple[str, ...]) -> Program:
    """The program with some inner tensors, or the results of some layers, as further outputs."""
    if not (extra := [name for name in names if name not in program.output_names]):
        return program
    graph, count = program.graph, len(program.output_names)
    tensors = {x.name: node.outputs[0] for node in program.whole.graph.nodes for x in node.layers} | {**program.tensors}
    if unknown := [name for name in extra if name not in tensors]:
        raise InputError(f"keep names {unknown[0]!r}, and the network has no such tensor or layer")
    if inside := [name for name in extra if Graph(graph.inputs, (tensors[name],)).unbound]:
        raise InputError(f"keep names {inside[0]!r}, which has another value in each pass of a loop")
    outputs = (*graph.outputs[:count], *(tensors[name] for name in extra), *graph.outputs[count:])
    return replace(
        program, graph=Graph(graph.inputs, outputs), output_names=(*program.output_names, *extra), structure=None
    )

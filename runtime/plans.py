"""A model's plans: one for each set of input types, and for each outcome of the stages that decide its shapes."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from threading import Lock, RLock
from typing import TypeAlias

from rabbet.frontend.network import Network
from rabbet.graph import Graph, InputError, NDArray, Program, TensorType
from rabbet.lowering.plan import Plan
from rabbet.runtime.compiler import Compiled, Compiler

MOST_PLANS = 128


@dataclass(frozen=True)
class Stage:
    """Something that must be known before the plan can be chosen: what `plan` gives, or else the input at `position`."""

    plan: Plan | None
    position: int = 0


Observe: TypeAlias = Callable[[Stage], NDArray]
Path: TypeAlias = tuple[object, ...]
"""A place in the decision tree: the input types, and then what each stage so far gave."""


class Plans:
    def __init__(self, network: Network, compiler: Compiler) -> None:
        self.network, self.compiler = network, compiler
        self._tree: OrderedDict[Path, Plan | Stage] = OrderedDict()
        self._tree_lock, self._compile_lock = Lock(), RLock()

    def __iter__(self) -> Iterator[Plan]:
        with self._tree_lock:
            return iter([found for found in self._tree.values() if isinstance(found, Plan)])

    def find(self, types: Mapping[str, TensorType], observe: Observe) -> tuple[Plan, list[NDArray]]:
        """The plan for a call, and what its stages gave."""
        seen: list[NDArray] = []
        if (plan := self._descend(types, seen, observe, self._recall)) is None:
            with self._compile_lock:
                if (plan := self._descend(types, seen, observe, self._recall)) is None:
                    program = self._trace(types, seen, observe)
                    plan = self._plan(program)
                    self._remember(_path(types, seen), plan)
        return plan, seen

    def recompile(self, types: Mapping[str, TensorType], observe: Observe) -> Compiled:
        """A call's plan, made afresh so that it comes with its graphs."""
        with self._compile_lock:
            return self.compiler.compile(self._trace(types, [], observe))

    def clear(self) -> None:
        with self._tree_lock:
            self._tree.clear()

    def _descend(
        self,
        types: Mapping[str, TensorType],
        seen: list[NDArray],
        observe: Observe,
        lookup: Callable[[Path], Plan | Stage | None],
    ) -> Plan | None:
        while isinstance(found := lookup(_path(types, seen)), Stage):
            seen.append(observe(found))
        return found

    def _trace(self, types: Mapping[str, TensorType], seen: list[NDArray], observe: Observe) -> Program:
        """Replay the recipe, with the values that are `seen` already, and compile and run the stages after those."""
        known = iter(list(seen))

        def run_stage(program: Program) -> NDArray:
            if (value := next(known, None)) is None:
                path = _path(types, seen)
                if not isinstance(stage := self._recall(path), Stage):
                    self._remember(path, stage := self._stage(program))
                seen.append(value := observe(stage))
            return value

        return _keeping(self.network.specialize(types, run_stage), self.compiler.settings.keep)

    def _stage(self, program: Program) -> Stage:
        graph = program.graph
        if graph.outputs[0] in graph.inputs:
            return Stage(None, graph.inputs.index(graph.outputs[0]))
        # A stage changes no state, so to it the state is just more inputs.
        names = (*program.input_names, *program.state_names)
        return Stage(self._plan(Program(Graph(graph.inputs, graph.outputs[:1]), names, program.output_names)))

    def _plan(self, program: Program) -> Plan:
        return self.compiler.compile(program).plan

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


def _path(types: Mapping[str, TensorType], seen: list[NDArray]) -> Path:
    return (tuple(types.items()), *(value.tobytes() for value in seen))


def _keeping(program: Program, names: tuple[str, ...]) -> Program:
    """The program with some inner tensors as further outputs."""
    if not (extra := [name for name in names if name not in program.output_names]):
        return program
    if unknown := [name for name in extra if name not in program.tensors]:
        raise InputError(f"keep names {unknown[0]!r}, and the network has no such tensor")
    graph, count = program.graph, len(program.output_names)
    outputs = (*graph.outputs[:count], *(program.tensors[name] for name in extra), *graph.outputs[count:])
    return replace(
        program, graph=Graph(graph.inputs, outputs), output_names=(*program.output_names, *extra), structure=None
    )

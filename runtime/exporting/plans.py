"""The plans that go into a library. It cannot compile another when a guard fails, so all are made now."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from rabbet.backends.base import Resources
from rabbet.backends.tvm.cpu import TvmCpu
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.frontend.archive.probes import guesses
from rabbet.frontend.archive.tracing import Purpose, programs_of
from rabbet.frontend.guards import NeedsValues, Restart
from rabbet.frontend.network import Network
from rabbet.frontend.specializing import Request, Tracer, specialize
from rabbet.graph import Error, InputError, Program, UnsupportedError, dims, fingerprint
from rabbet.graph import primitives as p
from rabbet.graph.program import Caution
from rabbet.lowering.plan import Plan
from rabbet.runtime.compiling.compiler import Compiler
from rabbet.runtime.compiling.settings import Settings
from rabbet.runtime.memory.arrays import type_of

_EXPORTING = Purpose(
    "exported", "rb.export(network, folder, shapes={}), or with --shape or --dim", "run it with rb.compile"
)


class CrossCpu(TvmCpu):
    """`tvm-cpu`, for a processor that need not be this one."""

    def __init__(self, resources: Resources, machine: Machine) -> None:
        super().__init__(resources)
        self._machine = machine

    @property
    def machine(self) -> Machine:
        return self._machine


@dataclass(frozen=True)
class Plans:
    network: Network
    """With the shape and the dtype of each input in `declared`."""
    plans: list[Plan]
    """In the order in which a call tries them."""
    compiler: Compiler
    backend: CrossCpu

    @property
    def conditions(self) -> tuple[tuple[str, ...], ...]:
        """For each plan, its guards on the inputs' sizes, and the open extents that it fixes."""

        def of(plan: Plan) -> Iterator[str]:
            for name, spec in self.network.declared.items():
                for axis, (label, n) in enumerate(zip(spec.shape or (), plan.extents[name], strict=True)):
                    yield from [] if isinstance(label, int) or dims.is_open(n) else [f"{name}.shape[{axis}] == {n}"]
            yield from (dims.describe(x.condition) for x in plan.start.guards)

        return tuple(tuple(of(plan)) for plan in self.plans)


def make_plans(
    network: Network,
    shapes: Mapping[str, Any],
    examples: Iterable[Mapping[str, Any]],
    settings: Settings,
    machine: Machine,
) -> Plans:
    network, programs = programs_of(network.for_model(), shapes, _EXPORTING)
    programs += [_for_example(network, x) for x in examples]
    if unknown := set(settings.float32_layers) - {x.name for program in programs for x in program.graph.layers}:
        raise InputError(f"float32_layers names {min(unknown)!r}, and the network runs no such layer")
    compiler = Compiler(settings)
    backend = CrossCpu(compiler.resources, machine)
    compiler.backends = {backend.name: backend}
    plans = [_compile(compiler, program) for program in {_domain(x): x for x in programs}.values()]
    if any(bind.guards and bind not in plan.steps for plan in plans for bind in plan.binds[1:]):
        plans += [_compile(compiler, program) for program in _clamped(network)]
    return Plans(network, plans, compiler, backend)


def _for_example(network: Network, example: Mapping[str, Any]) -> Program:
    """The program that a call on these inputs has in process."""
    if not isinstance(example, Mapping):
        raise InputError(f"examples takes a list of dicts of arrays by input name, not of {type(example).__name__}")
    arrays = {name: np.asarray(x) for name, x in {**network.defaults, **example}.items()}
    network.check_inputs(types := {name: type_of(x) for name, x in arrays.items()})
    if differing := types.keys() ^ network.declared.keys():
        raise InputError(f"input {min(differing)!r} is in only one of an example and shapes=; give it in both")
    values = {**network.initial_state, **arrays}.__getitem__
    return specialize(network, Request({name: types[name] for name in network.declared}, True, values))


def _domain(program: Program) -> str:
    """Tells which calls a program is for."""
    binds = (node.attrs.guards for node in program.graph.nodes if node.op is p.bind)
    guards = {dims.describe(x.condition) for x in chain(program.guards, *binds)}
    extents = [(str(n), dims.bounds(n)) for shape in program.extents.values() for n in shape]
    return fingerprint(sorted(guards), extents, program.notes)


def _compile(compiler: Compiler, program: Program) -> Plan:
    try:
        return compiler.compile(program).plan
    except UnsupportedError as error:
        first, _, layers = str(error).partition("\n")
        raise UnsupportedError(f"only what tvm-cpu takes can be exported:\n{layers or first}") from None


def _clamped(network: Network) -> list[Program]:
    """The program for calls in which a window that slides in a loop is cut short, if the network has one."""
    for probe in guesses(network):
        with suppress(Error, NeedsValues, Restart):
            return [Tracer(network, Request(probe.types, keeps_open=True, caution=Caution.CLAMPED)).program()]
    return []

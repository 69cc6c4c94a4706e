"""From sketches to kernels: writing each kind once, compiling, and packing the weights."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

from rabbet.backends.base import CodeCache, Resources, Weight
from rabbet.backends.host import HOST
from rabbet.backends.tvm.cpu import codegen
from rabbet.backends.tvm.cpu.driver import driver_functions
from rabbet.backends.tvm.cpu.launch import CpuCode, Stage
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.schedules import write_kernel
from rabbet.backends.tvm.cpu.team import Driver, load_driver
from rabbet.backends.tvm.cpu.writer import Packing, Writer
from rabbet.graph import fingerprint
from rabbet.lowering.backend import Choice, Kernel
from rabbet.lowering.sketches import Sketch

_MOST_BLUEPRINTS = 512


@dataclass(frozen=True)
class _Blueprint:
    """A kernel without its weights. It keeps no graph alive."""

    stages: Sequence[Stage]
    packings: Sequence[Packing]
    scratch: int
    has_knobs: bool


class Compiler:
    def __init__(self, resources: Resources, machine: Machine) -> None:
        self._resources, self._machine, self._threads = resources, machine, resources.options.threads
        self._driver = _driver(machine, resources.cache)
        self._latest: dict[tuple[str, str], _Blueprint] = {}
        """By key and choice. The stages of a model that computes its sizes have most of their sketches in common."""

    def kernels(self, sketches: Sequence[Sketch]) -> list[Kernel]:
        tuned = self._resources.tuned
        kinds = [(key, repr(tuned.get(key))) for key in map(self._key, sketches)]
        blueprints = dict(self._latest)
        new = {kind: sketch for kind, sketch in zip(kinds, sketches, strict=True) if kind not in blueprints}
        writers = [self._write(sketch, tuned.get(key, {})) for (key, _), sketch in new.items()]
        blueprints.update(zip(new, self._compile(writers), strict=True))
        self._latest = dict(list(blueprints.items())[-_MOST_BLUEPRINTS:])
        # The largest weights are packed first, so that their temporary copies do not come on top of all the others.
        order = sorted(range(len(sketches)), key=lambda i: -sum(x.type.nbytes for x in sketches[i].weights))
        kernels = {i: self._kernel(sketches[i], blueprints[kinds[i]]) for i in order}
        return [kernels[i] for i in range(len(sketches))]

    def variants(self, sketch: Sketch, level: str) -> Iterator[tuple[Choice, Kernel]]:
        """At the rapid level each knob is turned by itself; at the others, all combinations follow."""
        tuned = self._resources.tuned.get(self._key(sketch), {})
        knobs = self._write(sketch, tuned).knobs
        choices: list[Choice] = [{**tuned, name: setting} for name, settings in knobs.items() for setting in settings]
        if level != "rapid":
            choices += [dict(zip(knobs, settings, strict=True)) for settings in product(*knobs.values())]
        seen = set()
        for choice in choices:
            writer = self._write(sketch, choice)
            if (settings := repr(writer.settings)) not in seen:
                seen.add(settings)
                yield writer.settings, self._kernel(sketch, *self._compile([writer]))

    def _key(self, sketch: Sketch) -> str:
        # Schedules look at an anchor's zero points, and at no other constant's contents.
        zero_points = [x.key for x in sketch.anchor.inputs[2:] if x.is_constant] if sketch.anchor else []
        return fingerprint("tvm-cpu", self._machine, self._threads, sketch.key, zero_points)

    def _write(self, sketch: Sketch, choice: Choice) -> Writer:
        return write_kernel(sketch, self._machine, self._threads, choice)

    def _compile(self, writers: Sequence[Writer]) -> list[_Blueprint]:
        functions = [phase.function for writer in writers for phase in writer.phases]
        routines = iter(codegen.routines(functions, self._machine, self._resources.cache, os.cpu_count() or 1))
        stages = [[Stage(next(routines), x.items, x.work, x.arguments) for x in writer.phases] for writer in writers]
        return [
            _Blueprint(each, x.packings, x.scratch_bytes, bool(x.knobs))
            for each, x in zip(stages, writers, strict=True)
        ]

    def _kernel(self, sketch: Sketch, blueprint: _Blueprint) -> Kernel:
        weights = [self._weight(sketch, packing) for packing in blueprint.packings]
        code = CpuCode(blueprint.stages, weights, self._driver, self._threads)
        tuning_key = self._key(sketch) if blueprint.has_knobs else None
        return Kernel(sketch.name, sketch.graph, code, blueprint.scratch, tuning_key)

    def _weight(self, sketch: Sketch, packing: Packing) -> Weight:
        constants = [sketch.graph.nodes[node].inputs[position] for node, position in packing.sources]
        key = fingerprint(packing.layout, [x.key for x in constants]) if packing.layout else constants[0].key
        return self._resources.weights.get(HOST, key, lambda: packing.pack(*(x.data for x in constants)))


@cache
def _driver_functions(machine: Machine) -> tuple[str, dict[str, Any]]:
    functions = driver_functions(machine)
    return codegen.code_key(map(codegen.serialized, functions.values()), machine), functions


def _driver(machine: Machine, cache: CodeCache) -> Driver:
    return load_driver(codegen.cached_object_code(*_driver_functions(machine), machine, cache))

"""From sketches to kernels: writing each kind once, compiling, and packing the weights."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from typing import Any

from rabbet.backends.base import CodeCache, Resources, Weight
from rabbet.backends.host import HOST
from rabbet.backends.tvm.cpu.codegen import llvm
from rabbet.backends.tvm.cpu.codegen.driver import driver_functions
from rabbet.backends.tvm.cpu.codegen.writer import Packing, Writer
from rabbet.backends.tvm.cpu.kernel_cache import Blueprint, Blueprints, Sizes, zero_points
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.native.code import CpuCode
from rabbet.backends.tvm.cpu.native.thread_pool import Driver, load_driver
from rabbet.backends.tvm.cpu.schedules.table import write_kernel
from rabbet.backends.tvm.search import TRIALS
from rabbet.graph import fingerprint
from rabbet.lowering.backend import Choice, Kernel, Trials
from rabbet.lowering.sketches import Sketch


class KernelCompiler:
    def __init__(self, resources: Resources, machine: Machine) -> None:
        self._resources, self._machine, self._threads = resources, machine, resources.options.threads
        self._driver = _driver(machine, resources.cache)
        self._written = Blueprints()

    def kernels(self, sketches: Sequence[Sketch]) -> list[Kernel]:
        tuned = self._resources.tuned
        drafts = [self._written.find(x, self._write, tuned.get(self._key(x)) if tuned else None) for x in sketches]
        self._compile([blueprint for blueprint, _ in drafts])
        # The largest weights are packed first, so that their temporary copies do not come on top of all the others.
        order = sorted(range(len(sketches)), key=lambda i: -sum(x.type.nbytes for x in sketches[i].weights))
        kernels = {i: self._kernel(sketches[i], *drafts[i]) for i in order}
        return [kernels[i] for i in range(len(sketches))]

    def variants(self, sketch: Sketch, trials: Trials) -> Iterator[tuple[Choice, Kernel]]:
        seen = {repr(self._write(sketch, trials.best).settings)}
        for choice in self._choices(sketch, trials):
            writer = self._write(sketch, choice)
            if (settings := repr(writer.settings)) not in seen:
                seen.add(settings)
                self._compile([blueprint := Blueprint(writer)])
                yield writer.settings, self._kernel(sketch, blueprint)

    def _choices(self, sketch: Sketch, trials: Trials) -> Iterator[Choice]:
        """Each knob is turned in the best kernel so far. At the exhaustive level every combination follows."""

        def best() -> Choice:
            return {name: setting for name, setting in trials.best.items() if name != "search"}

        turned: set[str] = set()
        # Turning one knob may bring up others.
        while knob := next((x for x in self._write(sketch, best()).knobs.items() if x[0] not in turned), None):
            turned.add(knob[0])
            yield from ({**best(), knob[0]: setting} for setting in knob[1])
        writer = self._write(sketch, best())
        if trials.level == "exhaustive":
            yield from (dict(zip(writer.knobs, settings, strict=True)) for settings in product(*writer.knobs.values()))
            writer = self._write(sketch, best())
        if writer.nest is not None and TRIALS[trials.level]:
            from rabbet.backends.tvm.search.space import search

            found = search(writer.nest, TRIALS[trials.level], lambda: trials.latest)
            yield from ({**writer.settings, "search": decisions} for decisions in found)

    def _key(self, sketch: Sketch) -> str:
        return fingerprint("tvm-cpu", self._machine, self._threads, sketch.key, zero_points(sketch))

    def _write(self, sketch: Sketch, choice: Choice) -> Writer:
        return write_kernel(sketch, self._machine, self._threads, choice)

    def _compile(self, blueprints: Sequence[Blueprint]) -> None:
        new = [x for x in dict.fromkeys(blueprints) if x.functions]
        functions = [function for x in new for function in x.functions]
        routines = iter(llvm.routines(functions, self._machine, self._resources.cache))
        for blueprint in new:
            blueprint.routines, blueprint.functions = [next(routines) for _ in blueprint.functions], []

    def _kernel(self, sketch: Sketch, blueprint: Blueprint, sizes: Sizes = lambda size: size) -> Kernel:
        weights = [self._weight(sketch, packing) for packing in blueprint.packings]
        code = CpuCode(blueprint.stages(sizes), weights, self._driver, self._threads)
        tuning_key = self._key(sketch) if blueprint.has_knobs else None
        return Kernel(sketch.name, sketch.graph, code, sizes(blueprint.scratch), tuning_key)

    def _weight(self, sketch: Sketch, packing: Packing) -> Weight:
        constants = [sketch.graph.nodes[node].inputs[position] for node, position in packing.sources]
        key = fingerprint(packing.layout, [x.key for x in constants]) if packing.layout else constants[0].key
        return self._resources.weights.get(HOST, key, lambda: packing.pack(*(x.data for x in constants)))


@cache
def _driver_functions(machine: Machine) -> tuple[str, dict[str, Any]]:
    functions = driver_functions(machine)
    return llvm.code_key(map(llvm.serialized, functions.values()), machine), functions


def _driver(machine: Machine, cache: CodeCache) -> Driver:
    return load_driver(llvm.cached_object_code(*_driver_functions(machine), machine, cache))

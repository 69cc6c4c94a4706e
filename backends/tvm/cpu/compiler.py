"""From sketches to kernels: writing each kind once, compiling, and packing the weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

from rabbet.backends.base import CodeCache, Resources, Weight
from rabbet.backends.host import HOST
from rabbet.backends.tvm.cpu.codegen import llvm
from rabbet.backends.tvm.cpu.codegen.driver import driver_functions
from rabbet.backends.tvm.cpu.codegen.vector_math import SHORT_FORMS
from rabbet.backends.tvm.cpu.codegen.writer import Packing, Writer
from rabbet.backends.tvm.cpu.kernel_cache import KernelCache, Template, zero_points
from rabbet.backends.tvm.cpu.machine import Machine
from rabbet.backends.tvm.cpu.native.code import CpuCode
from rabbet.backends.tvm.cpu.native.thread_pool import Driver, load_driver
from rabbet.backends.tvm.cpu.permission import AMX_FEATURES
from rabbet.backends.tvm.cpu.schedules.sparse import is_sparse
from rabbet.backends.tvm.cpu.schedules.table import write_kernel
from rabbet.backends.tvm.fusing import updated_in_place
from rabbet.backends.tvm.search import TRIALS
from rabbet.backends.tvm.symbols import generalized
from rabbet.graph import dims, fingerprint
from rabbet.graph.ir import Sizes
from rabbet.lowering.backend import Choice, Kernel, Trials
from rabbet.lowering.sketches import Sketch
from rabbet.lowering.transform import expand_layers


class KernelCompiler:
    def __init__(self, resources: Resources, machine: Machine) -> None:
        self._resources, self._machine, self._threads = resources, machine, resources.options.threads
        self.driver = _driver(machine, resources.cache)
        self._cache = KernelCache(self._write)

    def kernels(self, sketches: Sequence[Sketch]) -> list[Kernel]:
        tuned, general = self._resources.tuned, [self._generalized(sketch) for sketch in sketches]
        templates = [
            self._cache.find(x, tuned.get(self._key(x), {}) if tuned else {}, self._machine) for x, _ in general
        ]
        self._compile(templates)
        # The largest weights are packed first, so that their temporary copies do not come on top of all the others.
        order = sorted(range(len(sketches)), key=lambda i: -sum(x.type.nbytes for x in sketches[i].weights))
        kernels = {i: self._kernel(sketches[i], templates[i], *general[i]) for i in order}
        return [kernels[i] for i in range(len(sketches))]

    def variants(self, sketch: Sketch, trials: Trials) -> Iterator[tuple[Choice, Kernel]]:
        general, sizes = self._generalized(sketch)
        seen = {repr(self._write(general, trials.best).settings)}
        for choice in self._choices(general, trials):
            writer = self._write(general, choice)
            if (settings := repr(writer.settings)) not in seen:
                seen.add(settings)
                self._compile([template := Template(writer)])
                yield writer.settings, self._kernel(sketch, template, general, sizes)

    def _generalized(self, sketch: Sketch) -> tuple[Sketch, Sizes]:
        """With what is known of its operands from beyond it, which the general sketch no longer reaches."""
        general, sizes = generalized(sketch)
        return replace(general, is_sparse=is_sparse(sketch.anchor, self._machine)), sizes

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
        # A record serves whether or not the process may use AMX, and however an activation is computed.
        machine = replace(self._machine, features=self._machine.features - AMX_FEATURES)
        spelt_out = Sketch(expand_layers(sketch.graph, keep=lambda node: node.op not in SHORT_FORMS))
        return fingerprint("tvm-cpu", machine, self._threads, spelt_out.key, zero_points(sketch))

    def _write(self, sketch: Sketch, choice: Choice) -> Writer:
        return write_kernel(sketch, self._machine, self._threads, choice)

    def _compile(self, templates: Sequence[Template]) -> None:
        new = [x for x in dict.fromkeys(templates) if x.functions]
        functions = [function for x in new for function in x.functions]
        routines = iter(llvm.routines(functions, self._machine, self._resources.cache))
        for template in new:
            template.routines, template.functions = [next(routines) for _ in template.functions], []

    def _kernel(self, sketch: Sketch, template: Template, general: Sketch, sizes: Sizes) -> Kernel:
        weights = [self._weight(sketch, packing) for packing in template.packings]
        # The kernel takes it that its output has elements.
        wanted = dims.minimum(*sketch.output.shape, 1)
        invocations = [x._replace(items=x.items * wanted) for x in template.invocations(sizes)]
        code = CpuCode(invocations, weights, self.driver, self._threads)
        tuning_key = self._key(general) if template.has_knobs else None
        scratch = dims.maximum(dims.substitute(template.scratch, sizes), 0)
        return Kernel(sketch.name, sketch.graph, code, scratch, tuning_key, updated_in_place(sketch))

    def _weight(self, sketch: Sketch, packing: Packing) -> Weight:
        constants = [sketch.graph.nodes[node].inputs[position] for node, position in packing.sources]
        key = fingerprint(packing.layout, [x.key for x in constants]) if packing.layout else constants[0].key
        return self._resources.weights.get(HOST, key, lambda: packing.pack(*(x.data for x in constants)))


@cache
def _driver_functions(machine: Machine) -> tuple[str, dict[str, Any]]:
    functions = driver_functions(machine)
    return llvm.code_key(map(llvm.serialized, functions.values()), machine), functions


def _driver(machine: Machine, cache: CodeCache) -> Driver:
    code = llvm.cached_object_code(*_driver_functions(machine), machine, cache)
    return Driver(code) if machine.is_exported else load_driver(code)

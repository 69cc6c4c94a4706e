"""What `tvm-cuda` and `tvm-opencl` have in common: building a region's kernels, and their variants for tuning."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from rabbet.backends.bounded import Bounded
from rabbet.backends.commands.stack import DeviceStack
from rabbet.backends.threads import parallel_map, usable_cores
from rabbet.backends.tvm.fusing import FusingBackend, Schedule, updated_in_place
from rabbet.backends.tvm.gpu.code import GpuCode, Module, Version
from rabbet.backends.tvm.gpu.inlining import inline_cheap
from rabbet.backends.tvm.gpu.schedules import tensor_cores
from rabbet.backends.tvm.gpu.schedules.mma import packing as mma_packing
from rabbet.backends.tvm.gpu.schedules.table import (
    TUNED,
    choices,
    mma_tiling,
    on_tensor_cores,
    schedules,
    search_nest,
    write_function,
)
from rabbet.backends.tvm.gpu.schedules.versions import write_versions
from rabbet.backends.tvm.gpu.separable import join_separable
from rabbet.backends.tvm.gpu.streaming import by_column, join_norms
from rabbet.backends.tvm.gpu.target import WIDEST_ACCESS, Function, Target
from rabbet.backends.tvm.search import TRIALS
from rabbet.backends.tvm.symbols import generalized
from rabbet.backends.tvm.transposes import split_transposes
from rabbet.frontend import composites as c
from rabbet.graph import Graph, Kind, Node, Op, fingerprint
from rabbet.graph.dims import estimate
from rabbet.lowering.backend import Choice, Kernel, Trials
from rabbet.lowering.sketches import Sketch

_MOST_CONCATENATED = 64
_FUNCTIONS_PER_MODULE = 4
_FEWEST_TRANSPOSED = 4096
_MOST_REMEMBERED = 4096
_VARIANTS = {"rapid": 6, "normal": 16, "exhaustive": 64}


class GpuBackend(FusingBackend, DeviceStack):
    """A backend that writes each sketch as a GPU kernel. A subclass names the device and compiles the source."""

    alignment = WIDEST_ACCESS
    leaves_control_flow = True
    fixed_plans = 4

    @property
    @abstractmethod
    def target(self) -> Target: ...

    @abstractmethod
    def build(self, functions: Sequence[Function]) -> Module:
        """Compile some functions together, or find them in the code cache. Several threads call it at once."""

    @property
    def schedules(self) -> Mapping[Op, Schedule[Any]]:
        return schedules()

    def refusal(self, node: Node) -> str | None:
        if len(node.inputs) > _MOST_CONCATENATED:
            return f"a kernel takes at most {_MOST_CONCATENATED} tensors"
        if node.op is c.attention and not self.target.tensor_cores:
            from rabbet.backends.tvm.gpu.schedules.attention.tokens import suits

            if not suits(node):
                return "it has attention of many queries only on tensor cores"
        if node.op.kind is Kind.ANCHOR and not all(x.size for x in node.inputs):
            return "an operand is empty"
        return super().refusal(node)

    def sketches(self, region: Graph) -> list[Sketch]:
        sketches = super().sketches(region)
        if not self.resources.options.fusion:
            return sketches
        sketches = join_norms(inline_cheap(sketches, region.outputs, self.target), region.outputs)
        return list(split_transposes(join_separable(sketches, region.outputs, self.target), self._has_many_rows))

    def _has_many_rows(self, anchor: Node) -> bool:
        """Whether its threads lie along one row each, and there are enough to pay for another launch."""
        is_by_rows = anchor.op in (c.layer_norm, c.rms_norm, c.softmax)
        return is_by_rows and estimate(anchor.output.size) >= _FEWEST_TRANSPOSED * self.target.units

    def kernels(self, sketches: Sequence[Sketch]) -> list[Kernel]:
        general = [generalized(sketch) for sketch in sketches]
        kinds = [(x.key, repr(self.resources.tuned.get(self._tuning_key(x) or ""))) for x, _ in general]
        built = {kind: self._built[kind] for kind in kinds if kind in self._built}
        new = {kind: sketch for kind, (sketch, _) in zip(kinds, general, strict=True) if kind not in built}
        written = [write_versions(x, self.target, self._tuned(x)) for x in new.values()]
        compiled = iter(self._compiled([x for functions in written for x in functions], _FUNCTIONS_PER_MODULE))
        for kind, functions in zip(new, written, strict=True):
            built[kind] = self._built.add(kind, [next(compiled) for _ in functions])
        return [
            self._kernel(sketch, [x.giving(sketch.output.shape, sizes) for x in built[kind]], own, self._tuned(own))
            for sketch, kind, (own, sizes) in zip(sketches, kinds, general, strict=True)
        ]

    def variants(self, kernel: Kernel, trials: Trials) -> Iterator[tuple[Choice, Kernel]]:
        sketch = Sketch(kernel.graph)
        ranked = list(choices(sketch, self.target))
        present = self._tuned(sketch) or ranked[0]
        others = [choice for choice in ranked if choice != present][: _VARIANTS[trials.level]]
        # One for each core at a time, so that a run that is out of time has compiled few in vain.
        for first in range(0, len(others), usable_cores()):
            some = others[first : first + usable_cores()]
            functions = [write_function(sketch, self.target, choice) for choice in some]
            for choice, built in zip(some, self._compiled(functions, 1), strict=True):
                yield choice, self._kernel(sketch, [built], sketch, choice)
        # MetaSchedule's loops are of plain sums, which are no match for tensor cores.
        if TRIALS[trials.level] and not mma_tiling(ranked[0]) and (nest := search_nest(sketch, self.target)):
            from rabbet.backends.tvm.search.space import search

            for decisions in search(nest, TRIALS[trials.level], lambda: trials.latest):
                (built,) = self._compiled([write_function(sketch, self.target, {"search": decisions})], 1)
                yield {"search": decisions}, self._kernel(sketch, [built], sketch, {"search": decisions})

    @cached_property
    def _built(self) -> Bounded[list[Version]]:
        """What was compiled lately, by the key of the sketch in symbols of its own, and what tuning chose for it."""
        return Bounded(_MOST_REMEMBERED)

    def _compiled(self, functions: Sequence[Function], together: int) -> list[Version]:
        """Each function with its module. A module has a fixed cost and takes one core, so holds `together` or more."""
        distinct = list({function.name: function for function in functions}.values())
        count = min(-(-len(distinct) // together), usable_cores())
        batches = [distinct[first::count] for first in range(count)]
        built = zip(batches, parallel_map(self.build, batches), strict=True)
        modules = {function.name: module for batch, module in built for function in batch}
        return [Version(modules[function.name], function) for function in functions]

    def _tuning_key(self, sketch: Sketch) -> str | None:
        """A kernel's key in tuning records. The epilogue hardly changes the best tiling, and is left out."""
        if sketch.anchor is None or sketch.anchor.op not in TUNED or sketch.graph.symbols:
            return None
        types = [x.type for x in sketch.anchor.inputs]
        inlined = [sketch.inlined.signature, sketch.inlined.inputs[1].type] if sketch.inlined else []
        return f"{self.name}:{fingerprint(sketch.anchor.signature, types, self.device_name, *inlined)}"

    @property
    @abstractmethod
    def device_name(self) -> str: ...

    def _tuned(self, sketch: Sketch) -> Choice | None:
        """The recorded choice, unless it is none that this release would make."""
        choice = self.resources.tuned.get(self._tuning_key(sketch) or "")
        if choice and "search" in choice and (nest := search_nest(sketch, self.target)):
            from rabbet.backends.tvm.search.space import scheduled

            return None if scheduled(nest, choice["search"]) is None else choice
        return next((x for x in choices(sketch, self.target) if x == choice), None) if choice else None

    def _kernel(self, sketch: Sketch, versions: Sequence[Version], written: Sketch, choice: Choice | None) -> Kernel:
        """`written` is the sketch as the versions were written for it, in symbols of its own."""
        packed = {x: self.plain_weight(y) for x, y in by_column(sketch.anchor).items()} if sketch.anchor else {}
        if (anchor := sketch.anchor) is not None and on_tensor_cores(written, self.target):
            constants = [x.key for x in anchor.inputs[1:]]
            key = fingerprint("tensor cores", constants, anchor.signature, anchor.inputs[0].dtype, self.target)
            packed[anchor.inputs[1]] = self.weight(key, lambda: tensor_cores.packed(anchor, self.target))
        elif anchor is not None and (tiling := mma_tiling(choice or next(choices(written, self.target), None))):
            key = fingerprint("mma", anchor.inputs[1].key, mma_packing.layout(anchor, tiling))
            packed[anchor.inputs[1]] = self.weight(key, lambda: mma_packing.packed(anchor, tiling))
        code = GpuCode(tuple(versions), tuple(packed.get(x) or self.plain_weight(x) for x in sketch.weights))
        return Kernel(
            sketch.name, sketch.graph, code, tuning_key=self._tuning_key(sketch), updates=updated_in_place(sketch)
        )

"""Compiling a program: lowering it, having each backend build its regions, and planning the result."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

from rabbet.backends import registry
from rabbet.backends.base import Resources, Stack
from rabbet.backends.threads import Batch, usable_cores
from rabbet.graph import Error, Graph, InputError, Program, fingerprint
from rabbet.graph import primitives as p
from rabbet.lowering.backend import Backend, Choice, Kernel, View
from rabbet.lowering.pipeline import lower
from rabbet.lowering.placement import Assignment
from rabbet.lowering.plan import Plan
from rabbet.lowering.planner import Planner
from rabbet.lowering.regions import Control, Partition, Region, partition
from rabbet.runtime.compiling.disk_cache import Cache
from rabbet.runtime.compiling.per_shape import PerShape
from rabbet.runtime.compiling.records import PlacementRecord, Records, stored_records
from rabbet.runtime.compiling.settings import Settings
from rabbet.runtime.memory.arrays import Spaces
from rabbet.runtime.memory.workspace import Workspace

Items: TypeAlias = Sequence[Kernel | View]


@dataclass(frozen=True)
class Compiled:
    """A plan, with the graphs that it came from. Those hold folded weights, so a model keeps only the plan."""

    source: Program
    """As the network gave it."""
    program: Program
    """After the rewrites."""
    regions: Sequence[Region]
    """As the backends' claims formed them, before any measurement moved one."""
    plan: Plan
    kernels: Sequence[Kernel]
    """In the order of the plan's code."""


class Compiler:
    """One model's backends, and what they share."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.cache = settings, Cache()
        self._tuned: dict[str, Choice] = {}
        self.resources = Resources(settings.options, self.cache, tuned=self._tuned)
        self.backends: dict[str, Stack] = {x.name: x(self.resources) for x in registry.select(settings.backends)}
        self.missing = registry.missing_compilers() if settings.backends is None else []
        for problem in self.missing:
            warnings.warn(problem, RuntimeWarning, stacklevel=4)
        self.spaces = Spaces(self.resources.options.device)
        for backend in self.backends.values():
            if backend.space_name != "host":
                backend.start()
                self.spaces[backend.space_name] = backend.space
        if unknown := settings.allocators.keys() - {*self.spaces, "cuda", "opencl"}:
            raise InputError(f"allocators names {unknown.pop()!r}; the memory spaces are 'host', 'cuda' and 'opencl'")
        self.follow(stored_records())

    def follow(self, records: Records) -> None:
        """Build and place kernels as these records say, from now on."""
        self.records, self._records_key = records, records.fingerprint
        self._tuned.clear()
        self._tuned.update(records.choices)

    def key(self, *subject: object) -> str:
        """For a plan of `subject`: it covers everything else that changes the plan."""
        return fingerprint(subject, self._setup, self.settings.keep, self.settings.optimize, self._records_key)

    def region_key(self, region: Region) -> str:
        """XLA's threads are as many as the process's CPUs, so those decide which backend is faster."""
        return fingerprint(region.graph.key, self._setup, usable_cores())

    @cached_property
    def _setup(self) -> str:
        return fingerprint(self.resources.options, [(x.name, x.fingerprint) for x in self.backends.values()])

    def workspace(self) -> Workspace:
        return Workspace(self.spaces, self.backends, self.settings.allocators)

    @cached_property
    def keeps_sizes_open(self) -> bool:
        """Whether a plan for open sizes would run where one for fixed sizes does, on kernels of the same kind."""
        first = next(iter(self.backends.values()))
        return first.takes_open_sizes and (first.throughput > 0 or self.fixed_plans > 0)

    @cached_property
    def fixed_plans(self) -> int:
        """How many shapes get plans of their own before one is made for all others. Few callers ever bring more."""
        first = next(iter(self.backends.values()))
        return max(x.fixed_plans for x in self.backends.values() if x.space_name == first.space_name)

    def compile(self, source: Program) -> Compiled:
        backends, options = list(self.backends.values()), self.resources.options
        program, split = lower(source, backends, options, rewrite=self.settings.optimize)
        job = _Job(self, program, split)
        with job.start_early():
            job.add(split)
        plan = job.planner.finish(job.placement, job.problems)
        return Compiled(source, program, list(split.regions), plan, job.planner.kernels)


class _Job:
    """The building of one program's regions, some of which may end up on another backend."""

    def __init__(self, compiler: Compiler, program: Program, split: Partition) -> None:
        self._backends, self._may_fall_back = compiler.backends, compiler.settings.backends is None
        self._regions, placements = list(split.regions), compiler.records.placements
        self._records = {x: placements.get(compiler.region_key(x)) for x in self._regions} if placements else {}
        self.placement = dict(split.placement)
        self.planner = Planner(program, compiler.spaces, {x.backend for x in self.placement.values()})
        self.problems = list(compiler.missing)
        self._early: dict[Region, tuple[Future[Sequence[Items]], int]] = {}
        """What is being compiled on other threads, and which of those results is a region's."""

    def start_early(self) -> Batch:
        """Each region by itself where a backend gains by that, and else all of a backend's together."""
        batches: defaultdict[object, list[Region]] = defaultdict(list)
        for region in self._regions:
            backend = self._backends[region.backend.name]
            is_early = backend.compiles_in_parallel or type(backend).compile_all is not Backend.compile_all
            if is_early and self._records.get(region) is None and not self._is_deferred(region):
                backend.start()
                batches[region if backend.compiles_in_parallel else backend].append(region)
        batch = Batch(lambda regions: regions[0].backend.compile_all([x.graph for x in regions]), batches.values())
        for regions, future in zip(batches.values(), batch.futures, strict=True):
            self._early.update({region: (future, number) for number, region in enumerate(regions)})
        return batch

    def add(self, split: Partition) -> None:
        for part in split.parts:
            if isinstance(part, Control):
                self._add_control(part)
            elif (record := self._records.get(part)) is None:
                self.build(part)
            else:
                self.build_as_measured(part, record)

    def _add_control(self, control: Control) -> None:
        node, bodies = control.node, [(x.graph, partial(self.add, x)) for x in control.bodies]
        if node.op is p.bind:
            self.planner.add_bind(node)
        elif not bodies:
            self.planner.add_empty(node.output)
        elif node.op is p.loop:
            self.planner.add_loop(node, self.placement[node].backend, *bodies)
        else:
            self.planner.add_branch(node, self.placement[node].backend, *bodies)

    def build(self, region: Region) -> None:
        backend = self._backends[region.backend.name]
        backend.start()
        try:
            items = self._items(region, backend)
        except MemoryError:
            raise
        except Exception as error:
            self._recover(region, error)
        else:
            for item in items:
                self.planner.add(item, backend)

    def _is_deferred(self, region: Region) -> bool:
        return not region.backend.takes_open_sizes and any(node.has_open_sizes for node in region.graph.nodes)

    def _items(self, region: Region, backend: Stack) -> Items:
        if self._is_deferred(region):
            stacks = list(self._backends.values())
            near = [x for x in stacks[stacks.index(backend) :] if x.space_name == backend.space_name]
            near = [x for x in near if not x.leaves_control_flow]
            return [Kernel(f"{backend.name} for each size", region.graph, PerShape(region.graph, near))]
        future, number = self._early.pop(region, (None, 0))
        # Of several regions that failed together, each is tried alone, as only some may be to blame.
        if future is None or (future.exception() and not backend.compiles_in_parallel):
            return backend.compile(region.graph)
        return future.result()[number]

    def build_as_measured(self, region: Region, record: PlacementRecord) -> None:
        winner = self._backends.get(record.backend)
        if winner is None or record.backend not in record.seconds or any(map(winner.deep_refusal, region.graph.nodes)):
            self.build(region)
            return
        best = f"{record.seconds[winner.name] * 1e3:.3g} ms on {winner.name}"
        reasons = {
            name: f"measured: the model took {seconds * 1e3:.3g} ms with this region there, and {best}"
            for name, seconds in record.seconds.items()
            if name != winner.name
        }
        self._move(region, [winner], reasons)

    def _recover(self, region: Region, error: Exception) -> None:
        """Under the default backends, those after one that fails take its region."""
        name, names = region.backend.name, list(self._backends)
        reason = f"it failed to compile {_describe(region.graph)}: {type(error).__name__}: {error}"
        later = [self._backends[other] for other in names[names.index(name) + 1 :]]
        if not (self._may_fall_back and later):
            if isinstance(error, Error):
                raise error
            raise Error(f"backend {name!r} cannot be used for this model: {reason}") from error
        self.problems.append(f"backend {name!r} was passed over, as {reason}")
        warnings.warn(self.problems[-1], RuntimeWarning, stacklevel=2)
        self._move(region, later, {name: reason})

    def _move(self, region: Region, backends: Sequence[Stack], reasons: Mapping[str, str]) -> None:
        """Place and build a region anew, on these backends."""
        earlier = {name: why for node in region.graph.nodes for name, why in self.placement.pop(node).refused.items()}
        split = partition(region.graph, backends)
        for node, assignment in split.placement.items():
            refused = {**earlier, **reasons, **assignment.refused}
            refused.pop(assignment.backend.name, None)
            self.placement[node] = Assignment(assignment.backend, refused)
        self.add(split)
        graph = split.graph
        for old, new in zip(region.graph.outputs, graph.outputs, strict=True):
            if new is not old:
                writer = self.placement[new.node].backend if new.node in graph.nodes else backends[-1]
                self.planner.add(View(Graph((new,), (old,))), writer)


def _describe(graph: Graph) -> str:
    names = [repr(layer.name) for layer in graph.layers] or [graph.nodes[0].op.name]
    return f"layer {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")

"""Compiling a program: lowering it, having each backend build its regions, and planning the result."""

import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property

from rabbet.backends import registry
from rabbet.backends.base import Resources, Stack
from rabbet.backends.threads import Batch, usable_cores
from rabbet.graph import Error, Graph, InputError, Program, fingerprint
from rabbet.lowering.backend import Choice, Kernel, View
from rabbet.lowering.pipeline import Lowered, join, lower
from rabbet.lowering.placement import Assignment, place
from rabbet.lowering.plan import Launch, Plan
from rabbet.lowering.planner import Planner
from rabbet.lowering.regions import Region, expand_in_place, form_regions
from rabbet.runtime.arrays import Spaces
from rabbet.runtime.compiling.disk_cache import Cache
from rabbet.runtime.compiling.records import PlacementRecord, Records, stored_records
from rabbet.runtime.compiling.settings import Settings
from rabbet.runtime.running.workspace import Workspace


@dataclass(frozen=True)
class Compiled:
    """A plan, with the graphs that it came from. Those hold folded weights, so a model keeps only the plan."""

    parts: Sequence[Program]
    """As the network gave them: any stages, and the program that follows them."""
    program: Program
    """After the rewrites."""
    regions: Sequence[Region]
    """As the backends' claims formed them, before any measurement moved one."""
    plan: Plan
    kernels: Mapping[Launch, Kernel]

    @property
    def source(self) -> Program:
        """What the network computes, in one graph."""
        return self.parts[-1].whole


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

    def compile(self, *parts: Program) -> Compiled:
        """One plan: for a program, or for all of a call's stages and the program that follows them."""
        backends, options = list(self.backends.values()), self.resources.options
        each = [lower(part, backends, options, rewrite=self.settings.optimize) for part in parts]
        lowered = join(each) if len(each) > 1 else each[0]
        job, placements = _Job(self, lowered), self.records.placements
        records = [placements.get(self.region_key(region)) if placements else None for region in lowered.regions]
        with job.start_early([x for x, record in zip(lowered.regions, records, strict=True) if record is None]):
            for region, record in zip(lowered.regions, records, strict=True):
                if record is None:
                    job.build(region)
                else:
                    job.build_as_measured(region, record)
        plan = job.planner.finish(job.placement, job.problems)
        return Compiled(parts, lowered.program, lowered.regions, plan, job.planner.kernels)


class _Job:
    """The building of one program's regions, some of which may end up on another backend."""

    def __init__(self, compiler: Compiler, lowered: Lowered) -> None:
        self._backends, self._may_fall_back = compiler.backends, compiler.settings.backends is None
        self.placement = {node: lowered.placement[node] for x in lowered.regions for node in x.graph.nodes}
        self.planner = Planner(lowered.program, compiler.spaces, {region.backend for region in lowered.regions})
        self.problems = list(compiler.missing)
        self._early: dict[Graph, Future[Sequence[Kernel | View]]] = {}

    def start_early(self, regions: Sequence[Region]) -> Batch:
        early = [x for x in regions if self._backends[x.backend.name].compiles_in_parallel]
        for region in early:
            self._backends[region.backend.name].start()
        batch = Batch(lambda region: region.backend.compile(region.graph), early)
        self._early = {region.graph: future for region, future in zip(early, batch.futures, strict=True)}
        return batch

    def build(self, region: Region) -> None:
        backend = self._backends[region.backend.name]
        backend.start()
        try:
            early = self._early.pop(region.graph, None)
            items = backend.compile(region.graph) if early is None else early.result()
        except MemoryError:
            raise
        except Exception as error:
            self._recover(region, error)
        else:
            for item in items:
                self.planner.add(item, backend)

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
        graph, assignments = expand_in_place(region.graph, place(region.graph, backends))
        for node in graph.nodes:
            refused = {**earlier, **reasons, **assignments[node].refused}
            refused.pop(assignments[node].backend.name, None)
            self.placement[node] = Assignment(assignments[node].backend, refused)
        for part in form_regions(graph, assignments):
            self.build(part)
        for old, new in zip(region.graph.outputs, graph.outputs, strict=True):
            if new is not old:
                writer = self.placement[new.node].backend if new.node in graph.nodes else backends[-1]
                self.planner.add(View(Graph((new,), (old,))), writer)


def _describe(graph: Graph) -> str:
    names = [repr(layer.name) for layer in graph.layers] or [graph.nodes[0].op.name]
    return f"layer {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")

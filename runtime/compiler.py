"""Compiling a program: lowering it, having each backend build its regions, and planning the result."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from rabbet.backends import registry
from rabbet.backends.base import Resources, Stack
from rabbet.graph import Error, Graph, InputError, Program, UnsupportedError
from rabbet.lowering.backend import Kernel, View
from rabbet.lowering.pipeline import lower
from rabbet.lowering.placement import Placement, Seat, place
from rabbet.lowering.plan import Launch, Plan
from rabbet.lowering.planner import Planner
from rabbet.lowering.regions import Region, expand_in_place, form_regions
from rabbet.runtime.arrays import Spaces
from rabbet.runtime.cache import Cache
from rabbet.runtime.settings import Settings


@dataclass(frozen=True)
class Compiled:
    """A plan, with the graphs that it came from. Those hold folded weights, so a model keeps only the plan."""

    source: Program
    """As the network gave it."""
    program: Program
    """After the rewrites."""
    plan: Plan
    kernels: Mapping[Launch, Kernel]


class Compiler:
    """One model's backends, and what they share."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cache = Cache()
        self.resources = Resources(settings.options, self.cache)
        self.backends: dict[str, Stack] = {x.name: x(self.resources) for x in registry.select(settings.backends)}
        self.spaces = Spaces(self.resources.options.device)
        self.spaces.update({backend.space_name: backend.space for backend in self.backends.values()})
        if unknown := settings.allocators.keys() - {*self.spaces, "cuda", "opencl"}:
            raise InputError(f"allocators names {unknown.pop()!r}; the memory spaces are 'host', 'cuda' and 'opencl'")

    def compile(self, source: Program) -> Compiled:
        backends = list(self.backends.values())
        lowered = lower(source, backends, self.resources.options, rewrite=self.settings.optimize)
        placement = {node: lowered.placement[node] for node in lowered.program.graph.nodes}
        planner = Planner(lowered.program, self.spaces, (region.backend for region in lowered.regions))
        problems: list[str] = []
        for region in lowered.regions:
            self._build(region, planner, placement, problems)
        return Compiled(source, lowered.program, planner.finish(placement, problems), planner.kernels)

    def _build(self, region: Region, planner: Planner, placement: Placement, problems: list[str]) -> None:
        backend = region.backend
        try:
            items = backend.compile(region.graph)
        except MemoryError:
            raise
        except Exception as error:
            reason = f"it failed to compile {_describe(region.graph)}: {type(error).__name__}: {error}"
            if self.settings.backends is None and backend.name != list(self.backends)[-1]:
                self._hand_on(region, reason, planner, placement, problems)
                return
            if isinstance(error, Error):
                raise
            raise UnsupportedError(f"backend {backend.name!r} cannot be used for this model: {reason}") from error
        for item in items:
            planner.add(item, backend)

    def _hand_on(
        self, region: Region, reason: str, planner: Planner, placement: Placement, problems: list[str]
    ) -> None:
        """Give a region that failed to compile to the backends after its own."""
        failed = region.backend.name
        problems.append(f"backend {failed!r} was passed over, as {reason}")
        warnings.warn(problems[-1], RuntimeWarning, stacklevel=2)
        refused = {failed: reason}
        for node in region.graph.nodes:
            refused = {**placement.pop(node).refused, **refused}
        later = list(self.backends.values())[list(self.backends).index(failed) + 1 :]
        graph, seats = expand_in_place(region.graph, place(region.graph, later))
        placement.update({node: Seat(seats[node].backend, {**refused, **seats[node].refused}) for node in graph.nodes})
        for part in form_regions(graph, seats):
            self._build(part, planner, placement, problems)
        for old, new in zip(region.graph.outputs, graph.outputs, strict=True):
            if new is not old:
                planner.add(View(Graph((new,), (old,))), seats[new.node].backend if new.node in seats else later[-1])


def _describe(graph: Graph) -> str:
    names = [repr(layer.name) for layer in graph.layers] or [graph.nodes[0].op.name]
    return f"layer {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")

"""What `explain` gives: where each layer runs, in which kernel, and how tensors get from one to the next."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from rabbet.graph import dims
from rabbet.graph.ir import Sizes
from rabbet.lowering.plan import Bind, Branch, Copy, Edge, Launch, Loop, Plan, Step, Strategy, Tensor
from rabbet.runtime.inspecting.report.dot import to_dot
from rabbet.runtime.inspecting.report.flow import Flow
from rabbet.runtime.inspecting.report.page import to_html
from rabbet.runtime.inspecting.report.text import counted, listing, printable, printable_lines, size, table

_MOST_ROWS = 10


class Region(NamedTuple):
    """Kernels of one backend that run in a row."""

    backend: str
    kernels: int
    layers: list[str]


class OpenSize(NamedTuple):
    name: str
    value: int
    """In the call that is explained."""
    source: str


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a summary. `details` and `sources` say more, and the `to_` methods give it in other forms."""

    plan: Plan
    edges: tuple[Edge, ...]
    """The plan's, between those of the call's own inputs and outputs."""
    sizes: Sizes = field(default_factory=dict)
    """The values of the plan's symbols in the call."""

    @cached_property
    def _flow(self) -> Flow:
        return Flow(self.plan, self.sizes)

    @property
    def regions(self) -> list[Region]:
        runs = [(backend, list(run)) for backend, run in groupby(self.plan.launches, lambda kernel: kernel.backend)]
        return [Region(backend, len(run), _layer_names(*run)) for backend, run in runs]

    @property
    def symbols(self) -> list[OpenSize]:
        """The sizes that the plan leaves to each call."""
        axes = {x: f"axis {n} of {name}" for name, shape in self.plan.extents.items() for n, x in enumerate(shape)}
        return [
            OpenSize(x.name, self._flow.number(x.dim), axes.get(x.dim) or f"computed by {listing(_layer_names(bind))}")
            for bind in self.plan.binds
            for x in bind.symbols
        ]

    def to_dict(self) -> dict[str, Any]:
        return {
            "layers": [layer._asdict() | {"refused": dict(layer.refused)} for layer in self.plan.layers],
            "kernels": [
                {
                    "name": kernel.name,
                    "backend": kernel.backend,
                    "layers": _layer_names(kernel),
                    "inputs": list(map(self._tensor, kernel.inputs)),
                    "outputs": list(map(self._tensor, kernel.outputs)),
                }
                for kernel in self.plan.launches
            ],
            "edges": [edge._asdict() | {"strategy": edge.strategy.value} for edge in self.edges],
            "regions": [region._asdict() for region in self.regions],
            "memory": {
                space: dict(zip(("arena", "peak"), self._flow.arena(space), strict=True)) for space in self.plan.arenas
            },
            "symbols": [x._asdict() for x in self.symbols],
            "guards": [
                {"condition": dims.describe(x.condition), "layer": x.layer and x.layer.name}
                for x in self.plan.domain.guards
            ],
            "notes": list(self.plan.notes),
            "warnings": list(self.plan.warnings),
        }

    def to_dot(self) -> str:
        """The kernels and copies, as a graph for Graphviz."""
        return to_dot(self._flow)

    def to_html(self, title: str = "Model") -> str:
        """One self-contained page: the graph, the order of the kernels, and the arena's layout."""
        return to_html(self._flow, self.edges, title)

    def details(self) -> str:
        """The summary with nothing left out, then every region, kernel and layer."""
        regions = [(x.backend, x.kernels, len(x.layers), listing(x.layers)) for x in self.regions]
        numbers: dict[Step, int] = {launch: number for number, launch in enumerate(self.plan.launches)}
        kernels = [
            (
                numbers.get(x, "-"),
                "  " * depth + name,
                x.backend if isinstance(x, Launch) else "",
                ", ".join(str(y.type) for y in x.writes),
                listing(_layer_names(x), 12),
            )
            for depth, name, x in _nested(self.plan.steps, 0)
        ]
        layers = [
            (x.name, x.op, x.backend, "; ".join(f"not {name}: {reason}" for name, reason in x.refused.items()))
            for x in self.plan.layers
        ]
        return _sections(
            self._summary(most=None),
            table(["region", "kernels", "layers", "holding"], regions),
            table(["#", "kernel", "backend", "gives", "layers"], kernels),
            table(["layer", "op", "backend", "refused"], layers),
        )

    def kernels_of(self, layer: str | None) -> list[Launch]:
        """The kernels that hold a layer, or all of them."""
        return [x for x in self.plan.launches if layer is None or layer in _layer_names(x)]

    def sources(self, layer: str | None = None) -> str:
        """The generated source of each kernel, or of those that hold one layer."""

        def show(kernel: Launch) -> str:
            title = f"=== {printable(kernel.name)} on {kernel.backend}: {listing(_layer_names(kernel), 12)}"
            return f"{title}\n{printable_lines(self.plan.code[kernel.code].source() or '(no generated source)')}"

        return _sections(*map(show, self.kernels_of(layer)))

    def __str__(self) -> str:
        return self._summary(_MOST_ROWS)

    __repr__ = __str__

    def _summary(self, most: int | None) -> str:
        plan, regions = self.plan, self.regions
        layers, kernels = Counter(x.backend for x in plan.layers), Counter(x.backend for x in plan.launches)
        spans = Counter(x.backend for x in regions)
        totals = counted(len(plan.layers), "layer"), counted(len(plan.launches), "kernel")
        backends = [(name, layers[name], kernels[name], spans[name]) for name in kernels | layers]
        memory = [
            f"Working memory ({space}): {size(arena.size)}, for at most {size(arena.peak)} in use at once"
            for space, arena in zip(plan.arenas, map(self._flow.arena, plan.arenas), strict=True)
        ]
        return _sections(
            f"{totals[0]} in {totals[1]} and {counted(len(regions), 'region')}",
            *(f"warning: {printable(warning)}" for warning in plan.warnings),
            table(["backend", "layers", "kernels", "regions"], backends),
            self._open_sizes(most),
            self._refusals(most),
            self._edges(most),
            "\n".join(memory),
        )

    def _open_sizes(self, most: int | None) -> str:
        symbols = [f"  {x.name} = {x.value}: {x.source}" for x in self.symbols]
        guards = [
            f"  {dims.describe(condition)}: " + (f"for layer {layer.name} ({layer.op})" if layer else "for the network")
            for condition, layer in self.plan.domain.guards
        ]
        return _sections(
            _titled("Open sizes, with their values in this call", list(map(printable, symbols)), most),
            _titled("Guards: a call that fails one gets another plan", list(map(printable, guards)), most),
            *(f"note: {printable(note)}" for note in self.plan.notes),
        )

    def _tensor(self, tensor: Tensor) -> dict[str, Any]:
        shape = list(map(self._flow.number, tensor.type.shape))
        written = (
            {"open_shape": [str(n) if dims.is_open(n) else n for n in tensor.type.shape]} if tensor.type.is_open else {}
        )
        return {"name": tensor.name, "shape": shape, "dtype": tensor.type.dtype.name, **written}

    def _refusals(self, most: int | None) -> str:
        refused = defaultdict(list)
        for layer in self.plan.layers:
            for backend, reason in layer.refused.items():
                refused[backend, layer.backend, reason].append(layer.name)
        lines = [
            f"  {listing(names)}: on {taker}, not {backend}: {printable(reason)}"
            for (backend, taker, reason), names in sorted(refused.items(), key=lambda item: -len(item[1]))
        ]
        return _titled("Refusals", lines, most) or "No backend refused a layer."

    def _edges(self, most: int | None) -> str:
        edges = [edge for edge in self.edges if edge.strategy is not Strategy.DIRECT]
        lines = [
            f"  {x.strategy} {printable(x.tensor)} ({size(x.bytes)}), {x.source} -> {x.target}: {printable(x.reason)}"
            for x in sorted(edges, key=lambda edge: (edge.strategy is not Strategy.COPY, -edge.bytes))
        ]
        return _titled("Copies and imports", lines, most)


def _layer_names(*steps: Launch | Bind | Loop | Branch) -> list[str]:
    return list(dict.fromkeys(layer.name for step in steps for layer in step.layers))


def _nested(steps: Sequence[Step], depth: int) -> Iterator[tuple[int, str, Launch | Bind | Loop | Branch]]:
    """All steps but copies, each with its depth and its name. A branch is listed before each of its sides."""
    for step in steps:
        if isinstance(step, Launch | Bind):
            yield depth, step.name, step
        elif not isinstance(step, Copy):
            for name, body in zip(["loop"] if isinstance(step, Loop) else ["if", "else"], step.bodies, strict=True):
                yield depth, name, step
                yield from _nested(body, depth + 1)


def _titled(title: str, lines: list[str], most: int | None) -> str:
    if most is not None and len(lines) > most:
        lines = [*lines[:most], f"  and {len(lines) - most:,} more, in the details"]
    return "\n".join([title, *lines]) if lines else ""


def _sections(*sections: str) -> str:
    return "\n\n".join(filter(None, sections))

"""What `explain` gives: where each layer runs, in which kernel, and how tensors get from one to the next."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from rabbet.lowering.plan import Edge, Launch, Plan, Strategy, Tensor
from rabbet.runtime.inspecting.report.dot import to_dot
from rabbet.runtime.inspecting.report.page import to_html
from rabbet.runtime.inspecting.report.text import counted, listing, printable, printable_lines, size, table

_MOST_ROWS = 10


class Region(NamedTuple):
    """Kernels of one backend that run in a row."""

    backend: str
    kernels: int
    layers: list[str]


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a summary. `details` and `sources` say more, and the `to_` methods give it in other forms."""

    plan: Plan
    edges: tuple[Edge, ...]
    """The plan's, between those of the call's own inputs and outputs."""

    @property
    def regions(self) -> list[Region]:
        runs = [(backend, list(run)) for backend, run in groupby(self.plan.launches, lambda kernel: kernel.backend)]
        return [Region(backend, len(run), _layer_names(*run)) for backend, run in runs]

    def to_dict(self) -> dict[str, Any]:
        return {
            "layers": [layer._asdict() | {"refused": dict(layer.refused)} for layer in self.plan.layers],
            "kernels": [
                {
                    "name": kernel.name,
                    "backend": kernel.backend,
                    "layers": _layer_names(kernel),
                    "inputs": list(map(_tensor, kernel.inputs)),
                    "outputs": list(map(_tensor, kernel.outputs)),
                }
                for kernel in self.plan.launches
            ],
            "edges": [edge._asdict() | {"strategy": edge.strategy.value} for edge in self.edges],
            "regions": [region._asdict() for region in self.regions],
            "memory": {space: {"arena": x.size, "peak": x.peak} for space, x in self.plan.arenas.items()},
            "warnings": list(self.plan.warnings),
        }

    def to_dot(self) -> str:
        """The kernels and copies, as a graph for Graphviz."""
        return to_dot(self.plan)

    def to_html(self, title: str = "Model") -> str:
        """One self-contained page: the graph, the order of the kernels, and the arena's layout."""
        return to_html(self.plan, self.edges, title)

    def details(self) -> str:
        """The summary with nothing left out, then every region, kernel and layer."""
        regions = [(x.backend, x.kernels, len(x.layers), listing(x.layers)) for x in self.regions]
        kernels = [
            (number, x.name, x.backend, ", ".join(str(y.type) for y in x.outputs), listing(_layer_names(x), 12))
            for number, x in enumerate(self.plan.launches)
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
            return f"{title}\n{printable_lines(kernel.code.source() or '(no generated source)')}"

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
            for space, arena in plan.arenas.items()
        ]
        return _sections(
            f"{totals[0]} in {totals[1]} and {counted(len(regions), 'region')}",
            *(f"warning: {printable(warning)}" for warning in plan.warnings),
            table(["backend", "layers", "kernels", "regions"], backends),
            self._refusals(most),
            self._crossings(most),
            "\n".join(memory),
        )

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

    def _crossings(self, most: int | None) -> str:
        crossings = [edge for edge in self.edges if edge.strategy is not Strategy.DIRECT]
        lines = [
            f"  {x.strategy} {printable(x.tensor)} ({size(x.bytes)}), {x.source} -> {x.target}: {printable(x.reason)}"
            for x in sorted(crossings, key=lambda edge: (edge.strategy is not Strategy.COPY, -edge.bytes))
        ]
        return _titled("Copies and imports", lines, most)


def _layer_names(*kernels: Launch) -> list[str]:
    return list(dict.fromkeys(layer.name for kernel in kernels for layer in kernel.layers))


def _tensor(tensor: Tensor) -> dict[str, Any]:
    return {"name": tensor.name, "shape": list(tensor.type.shape), "dtype": tensor.type.dtype.name}


def _titled(title: str, lines: list[str], most: int | None) -> str:
    if most is not None and len(lines) > most:
        lines = [*lines[:most], f"  and {len(lines) - most:,} more, in the details"]
    return "\n".join([title, *lines]) if lines else ""


def _sections(*sections: str) -> str:
    return "\n\n".join(filter(None, sections))

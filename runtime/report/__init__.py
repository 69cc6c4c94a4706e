"""What `explain` gives: where each layer runs, in which kernel, and how tensors get from one to the next."""

from dataclasses import dataclass
from typing import Any

from rabbet.lowering.plan import Edge, Plan, Strategy


@dataclass(frozen=True)
class Report:
    plan: Plan
    edges: tuple[Edge, ...]
    """The plan's, between those of the call's own inputs and outputs."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "layers": [layer._asdict() | {"refused": dict(layer.refused)} for layer in self.plan.layers],
            "kernels": [
                {"name": kernel.name, "backend": kernel.backend, "layers": [layer.name for layer in kernel.layers]}
                for kernel in self.plan.launches
            ],
            "edges": [edge._asdict() | {"strategy": edge.strategy.value} for edge in self.edges],
            "warnings": list(self.plan.warnings),
        }

    def __str__(self) -> str:
        lines = [f"warning: {warning}" for warning in self.plan.warnings]
        for layer in self.plan.layers:
            lines.append(f"{layer.name} ({layer.op}): {layer.backend}")
            lines += [f"  not {backend}: {reason}" for backend, reason in layer.refused.items()]
        for edge in self.edges:
            if edge.strategy is not Strategy.DIRECT:
                lines.append(f"{edge.tensor}: {edge.source} -> {edge.target}, {edge.strategy}: {edge.reason}")
        return "\n".join(lines)

"""What quantising did: error, time and size before and after, and why each layer that stayed in float did."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rabbet.runtime.inspecting.report.text import counted, duration, size, table

FLOAT = "float"
_MOST_COSINES = 8


@dataclass(frozen=True)
class LayerReport:
    name: str
    kind: str
    scheme: str
    reason: str | None
    """Why it does not have the scheme that was tried first."""


@dataclass(frozen=True, repr=False)
class QuantizationReport:
    """Prints as tables. What takes samples to measure is None, or empty, if there were none."""

    layers: Sequence[LayerReport]
    bytes_before: int
    bytes_after: int
    samples: int = 0
    set_aside: int = 0
    budget: float | None = None
    score: float | None = None
    """The least cosine, or the mean of the user's metric."""
    float_score: float | None = None
    cosines: Mapping[str, float] | None = None
    seconds_before: float | None = None
    seconds_after: float | None = None
    backends: Sequence[str] = ()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        schemes = Counter(layer.scheme for layer in self.layers).most_common()
        lines = [f"{counted(len(self.layers), 'layer')}: {', '.join(f'{n} {name}' for name, n in schemes)}", ""]
        rows = [
            ("weights", size(self.bytes_before), size(self.bytes_after), _ratio(self.bytes_after, self.bytes_before))
        ]
        if (before := self.seconds_before) and (after := self.seconds_after):
            rows.append(("time", duration(before), duration(after), _ratio(after, before)))
        if self.cosines is not None:
            lowest = sorted(self.cosines.items(), key=lambda item: item[1])
            rows += [(f"cosine of {name}", "1", f"{x:.5f}", "-") for name, x in lowest[:_MOST_COSINES]]
            if rest := lowest[_MOST_COSINES:]:
                rows.append((f"least of {counted(len(rest), 'other cosine')}", "1", f"{rest[0][1]:.5f}", "-"))
            if self.score not in self.cosines.values():
                rows.append(("metric", f"{self.float_score:.5g}", f"{self.score:.5g}", "-"))
        lines += [table(["", "before", "after", "ratio"], rows), ""]
        if self.samples:
            budget = "There was no budget" if self.budget is None else f"The budget of {self.budget:g} holds"
            lines.append(f"{budget}. Measured on {self.set_aside} of {self.samples} samples, which were set aside.")
            lines.append(f"Timed on {', '.join(self.backends)}.")
        else:
            lines.append("There were no samples, so neither the error nor the time was measured.")
        if explained := [(x.name, x.kind, x.scheme, x.reason) for x in self.layers if x.reason]:
            lines += ["", table(["layer", "kind", "scheme", "reason"], explained)]
        return "\n".join(lines)

    __repr__ = __str__


def _ratio(after: float, before: float) -> str:
    return f"{after / before:.2f}"

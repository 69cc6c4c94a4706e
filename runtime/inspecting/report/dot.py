"""A plan in Graphviz's DOT language: a box for each kernel, coloured by backend, with the layers that it holds."""

from collections.abc import Mapping

from rabbet.lowering.plan import Copy, Launch, Port
from rabbet.runtime.inspecting.report.colours import COPY, colours
from rabbet.runtime.inspecting.report.flow import Flow, Station
from rabbet.runtime.inspecting.report.text import printable, size

_MOST_LAYERS = 12
_LONGEST_LINE = 200


def to_dot(flow: Flow) -> str:
    palette = colours(flow.plan)
    lines = [
        'node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled"]',
        'edge [fontname="Helvetica", fontsize=9, color="#868e96"]',
        *(f"n{position} [{_attributes(station, flow, palette)}]" for position, station in enumerate(flow.stations)),
        *(f"n{x.source} -> n{x.target} [label={_label(f' {x.tensor.type}')}]" for x in flow.arrows()),
    ]
    return "digraph plan {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _attributes(station: Station, flow: Flow, palette: Mapping[str, str]) -> str:
    if isinstance(station, Port):
        return f'label={_label(station.name)}, shape=ellipse, fillcolor="#f1f3f5"'
    if isinstance(station, Launch):
        layers = [f"{layer.name} ({layer.op})" for layer in station.layers]
        if len(layers) > _MOST_LAYERS:
            layers[_MOST_LAYERS:] = [f"and {len(layers) - _MOST_LAYERS} more"]
        label, colour = _label(f"{station.name} on {station.backend}", *layers), palette[station.backend]
        return f'label={label}, color="{colour}", fillcolor="{colour}30"'
    if not isinstance(station, Copy):
        return (
            f'label={_label(station.name, *(x.name for x in station.layers[:1]))}, shape=diamond, fillcolor="#f1f3f5"'
        )
    route = f"{size(flow.number(station.source.type.nbytes))}, {station.source.space} to {station.target.space}"
    return f'label={_label(station.name, route)}, style=dashed, color="{COPY}", fontcolor="{COPY}"'


def _label(*lines: str) -> str:
    """Graphviz reads backslash escapes and HTML entities even inside quotes."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line[:_LONGEST_LINE]).translate(escapes) for line in lines) + '"'

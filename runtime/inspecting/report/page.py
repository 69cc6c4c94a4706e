"""A plan as one self-contained HTML page. Text from the model reaches it only as JSON data, never as markup."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

from rabbet.lowering.plan import Bind, Branch, Copy, Edge, Launch, Loop, Port, Tensor, flattened
from rabbet.runtime.inspecting.report.colours import COPY, colours
from rabbet.runtime.inspecting.report.flow import Flow, Station
from rabbet.runtime.inspecting.report.text import counted, printable

_LONGEST_SOURCE = 20_000


class Measurement(NamedTuple):
    """What a profile adds to a step."""

    seconds: float
    facts: Mapping[str, str]


def to_html(
    flow: Flow, edges: Sequence[Edge], title: str, measured: Mapping[Station, Measurement] | None = None
) -> str:
    plan = flow.plan
    data = {
        "title": printable(title),
        "colours": colours(plan),
        "copyColour": COPY,
        "stations": [_station(flow, position, measured or {}) for position in range(len(flow.stations))],
        "arrows": [arrow[:2] for arrow in flow.arrows()],
        "slots": [slot._replace(tensor=printable(slot.tensor))._asdict() for slot in flow.slots()],
        "arenas": {space: flow.arena(space)._asdict() for space in plan.arenas},
        "layers": [layer._replace(name=printable(layer.name))._asdict() for layer in plan.layers],
        "edges": [edge._replace(tensor=printable(edge.tensor))._asdict() for edge in edges],
        "warnings": plan.warnings,
    }
    page, style, script = (files(__package__).joinpath(f"page.{x}").read_text("utf-8") for x in ("html", "css", "js"))
    # The page's policy lets this one script run, and lets nothing be fetched.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    inert = json.dumps(data).replace("<", "\\u003c")
    return Template(page).substitute(style=style, script=script, digest=digest, data=inert)


def _station(flow: Flow, position: int, measured: Mapping[Station, Measurement]) -> dict[str, Any]:
    station = flow.stations[position]
    common: dict[str, Any] = {
        "name": printable(station.name),
        "reads": [_tensor(flow, x) for x in flow.reads(position)],
        "writes": [_tensor(flow, x) for x in flow.writes(position)],
        "layers": [],
    }
    if station in measured:
        common |= measured[station]._asdict()
    if isinstance(station, Port):
        return common | {"kind": "input" if position < len(flow.plan.entries) else "output"}
    if not isinstance(station, Launch):
        return common | {"kind": "copy", "reason": station.reason if isinstance(station, Copy) else _purpose(station)}
    source = flow.plan.code[station.code].source() or ""
    if len(source) > _LONGEST_SOURCE:
        source = f"{source[:_LONGEST_SOURCE]}\n... (`rabbet explain --source` prints it all)"
    layers = [{"name": printable(layer.name), "op": printable(layer.op)} for layer in station.layers]
    return common | {"kind": "kernel", "backend": station.backend, "layers": layers, "source": source}


def _purpose(step: Bind | Loop | Branch) -> str:
    if isinstance(step, Bind):
        return "it reads sizes that were computed"
    return f"it holds the next {counted(sum(1 for body in step.bodies for _ in flattened(body)), 'step')}"


def _tensor(flow: Flow, tensor: Tensor) -> dict[str, Any]:
    return {
        "name": printable(tensor.name),
        "type": printable(str(tensor.type)),
        "bytes": flow.number(tensor.type.nbytes),
    }

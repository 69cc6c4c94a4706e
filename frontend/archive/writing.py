"""Writing a `.rabbet` file."""

import json
import math
import os
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any
from uuid import uuid4
from zipfile import ZipFile, ZipInfo

import numpy as np

from rabbet.frontend import composites as c
from rabbet.frontend.archive.fields import DTYPES
from rabbet.frontend.archive.schema import BANDED, FORMAT, MANIFEST, OPERATORS, TENSORS, VERSION, Json, oldest_form
from rabbet.frontend.archive.sizes import SizeWriter
from rabbet.frontend.archive.tracing import programs_of
from rabbet.frontend.network import Network
from rabbet.frontend.nn.attention import AttentionOperands
from rabbet.graph import (
    Composite,
    Graph,
    InputError,
    Layer,
    Node,
    Program,
    Role,
    Spec,
    UnsupportedError,
    Value,
    constant,
    dims,
)
from rabbet.graph.conditions import Guard

_ALIGNMENT = 64


def save(network: Network, path: Path, shapes: Mapping[str, Any]) -> None:
    network, programs = programs_of(network, shapes)
    writer = _Writer()
    manifest = json.dumps(writer.manifest(network, programs), allow_nan=False, separators=(",", ":"))
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"cannot write {path}: it is not a file")
    # The old file stays whole until the new one is.
    partial = target.with_name(f".{uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            # Bare `ZipInfo`s carry no date, so equal networks give equal files.
            with ZipFile(file, "w") as archive:
                archive.writestr(ZipInfo(MANIFEST), manifest)
                with archive.open(ZipInfo(TENSORS), "w", force_zip64=True) as member:
                    for chunk in writer.chunks:
                        member.write(chunk)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if partial.exists():
            partial.unlink()


class _Writer:
    def __init__(self) -> None:
        self.chunks: list[Any] = []
        """The contents of the tensors' file, in order."""
        self._length = 0
        self._offsets: dict[str, int] = {}
        self._layers: dict[Layer, int] = {}
        self._operators: set[str] = set()
        self._sizes = SizeWriter()

    def manifest(self, network: Network, programs: Sequence[Program]) -> Json:
        declared, first = {spec.name: spec for spec in network.outputs}, programs[0]
        entries = list(map(self._program, programs))
        defaults = {name: self._array(constant(x)) for name, x in network.defaults.items()}
        inputs = [_port(x) | {"shape": x.shape, "default": defaults.get(name)} for name, x in network.declared.items()]
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "inputs": inputs,
            "ranges": {name: [x.start, x.stop, x.step] for name, x in network.ranges.items()},
            "state": [{"name": x, "initial": self._array(constant(data))} for x, data in network.initial_state.items()],
            "outputs": [_port(declared.get(name, Spec(name))) for name, _ in first.results(Role.OUTPUT)],
            "structure": _structure(first.structure),
            "layers": list(self._layers),
            "metadata": {
                name: x if isinstance(x, str) else {"base64": b64encode(x).decode()}
                for name, x in network.metadata.items()
            },
            "sizes": self._sizes.rows,
            "programs": entries,
        }
        return oldest_form(manifest, self._operators)

    def _program(self, program: Program) -> Json:
        tensors = {name: x for name, x in program.tensors.items() if not x.is_constant}
        reads = zip(program.reads, program.graph.inputs, strict=True)
        state = {name: x for (role, name), x in reads if role is Role.STATE} | dict(program.results(Role.STATE))
        results = [*program.results(Role.SIZE), *program.results(Role.OUTPUT), *state.items(), *tensors.items()]
        return {
            "extents": self._attribute(tuple(program.extents.values())),
            "guards": self._attribute(program.guards),
            "tensors": list(tensors),
            "graph": self._graph(Graph(program.graph.inputs, tuple(x for _, x in results))),
        }

    def _graph(self, graph: Graph) -> Json:
        """Values are numbered as they appear: the inputs, then the constants, then each node's outputs."""
        graph = Graph(graph.inputs, tuple(graph.interpret(graph.inputs, _listed, lambda value: value)))
        nodes = _nodes(graph)
        self._operators.update(node.op.name for node in nodes)
        self._operators.update(BANDED for x in nodes if x.op is c.attention and not AttentionOperands.of(x).is_plain)
        operands = (*(x for node in nodes for x in node.inputs), *graph.outputs)
        constants = list(dict.fromkeys(x for x in operands if _is_stored(x)))
        values = (*graph.inputs, *constants, *(x for node in nodes for x in node.outputs))
        numbers = {value: number for number, value in enumerate(values)}
        return {
            "inputs": list(map(self._type, graph.inputs)),
            "constants": [self._array(x) | {"weight": x.is_weight} for x in constants],
            "nodes": [
                {
                    "op": node.op.name,
                    "inputs": [numbers[x] for x in node.inputs],
                    "attributes": {name: self._attribute(x) for name, x in node.attrs.items()},
                    "outputs": [self._type(x) | {"name": x.name} for x in node.outputs],
                    "layers": [self._layers.setdefault(layer, len(self._layers)) for layer in node.layers],
                }
                for node in nodes
            ],
            "outputs": [numbers[x] for x in graph.outputs],
        }

    def _attribute(self, x: Any) -> Any:
        if isinstance(x, Graph):
            return self._graph(x)
        if isinstance(x, Guard):
            return [self._attribute(x.condition.gap), x.condition.relation.value, x.layer]
        if isinstance(x, tuple):
            return list(map(self._attribute, x))
        if isinstance(x, dims.Dim | dims.Symbol):
            return self._sizes.reference(x.dim if isinstance(x, dims.Symbol) else dims.as_size(x))
        return x.name if isinstance(x, np.dtype) else _plain(x)

    def _type(self, value: Value) -> Json:
        if value.dtype.name not in DTYPES or not value.dtype.isnative:
            raise UnsupportedError(f"the network cannot be saved: a file cannot hold tensors of {value.dtype}")
        return {"dtype": value.dtype.name, "shape": self._attribute(value.shape)}

    def _array(self, value: Value) -> Json:
        """Equal tensors are stored once, and so is what a broadcast one repeats."""
        data = value.data
        stored = constant(data[(*(slice(None) if stride else slice(1) for stride in data.strides), ...)])
        if stored.key not in self._offsets:
            gap = -self._length % _ALIGNMENT
            self.chunks += [bytes(gap), np.ascontiguousarray(stored.data).reshape(-1).view(np.uint8).data]
            self._offsets[stored.key] = self._length + gap
            self._length += gap + stored.type.nbytes
        return self._type(value) | {"stored": list(stored.shape), "offset": self._offsets[stored.key]}


def _listed(node: Node, inputs: list[Value]) -> Sequence[Value]:
    """The node's outputs, from operators that the format lists."""
    if node.op.name in OPERATORS:
        return node.outputs if tuple(inputs) == node.inputs else node.rebuild(inputs)
    if not isinstance(node.op, Composite):
        raise UnsupportedError(f"the network cannot be saved: a file cannot hold the operator {node.op.name}")
    expansion = Graph(tuple(inputs), tuple(node.op.expand(node, inputs)))
    return expansion.interpret(inputs, _listed, lambda value: value)


def _nodes(graph: Graph) -> list[Node]:
    """With those behind deferred constants, so that weights are stored as small as they came."""
    inputs = set(graph.inputs)

    def makers(values: Sequence[Value]) -> list[Node]:
        return [x.node for x in values if x.node is not None and x not in inputs and not _is_stored(x)]

    sources: dict[Node, list[Node]] = {}
    pending = makers(graph.outputs)
    for node in pending:
        if node not in sources:
            sources[node] = makers(node.inputs)
            pending += sources[node]
    return list(TopologicalSorter(sources).static_order())


def _is_stored(value: Value) -> bool:
    return value.is_constant and (value.node is None or value.node.op.name not in OPERATORS)


def _port(spec: Spec) -> Json:
    quantization = spec.quantization and {name: _plain(x) for name, x in asdict(spec.quantization).items()}
    return {"name": spec.name, "quantization": quantization}


def _plain(x: Any) -> Any:
    if isinstance(x, tuple):
        return list(map(_plain, x))
    x = x.item() if isinstance(x, np.generic) else x
    return str(x) if isinstance(x, float) and not math.isfinite(x) else x


def _structure(part: Any) -> Any:
    if isinstance(part, dict):
        if strangers := [key for key in part if type(key) not in (str, int)]:
            raise UnsupportedError(f"the network cannot be saved: its results have the key {strangers[0]!r}")
        return {"dict": [[key, _structure(item)] for key, item in part.items()]}
    if isinstance(part, tuple | list):
        return {"tuple" if isinstance(part, tuple) else "list": list(map(_structure, part))}
    return part

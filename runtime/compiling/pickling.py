"""Pickling networks for other processes, and plans for the cache."""

import io
import pickle
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np

from rabbet.backends.base import Stack, Weight
from rabbet.backends.host import HOST
from rabbet.backends.space import Space
from rabbet.graph import Graph, NDArray, Node, TensorType, Value
from rabbet.lowering.backend import Handle
from rabbet.lowering.plan import Domain, Plan
from rabbet.lowering.plan_format import from_json, to_json
from rabbet.runtime.compiling.compiler import Compiler
from rabbet.runtime.memory.arrays import type_of
from rabbet.runtime.memory.workspace import Workspace

# Weights of up to this many bytes are stored inside each plan, and larger ones once, in entries of their own.
_INLINE = 16 * 1024
_PLAIN = frozenset({int, str, tuple, list, dict, bytes, bool, type, type(None)})


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes each node after those that it reads, so that a graph's depth never becomes the stack's."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._ordered: set[Node] = set()

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Graph:
            return Graph, (obj.inputs, obj.outputs)
        if isinstance(obj, Value) and obj.node is not None:
            # The node's state holds this value, so the value is reached through the node, and not the other way.
            return _output, (self._earlier(obj.node), obj.node, obj.node.outputs.index(obj))
        if type(obj) is Node:
            self._ordered.add(obj)
            outputs = [(x.type, x.name, x.is_constant, x.is_weight) for x in obj.outputs]
            return _node, (obj.op, obj.inputs, obj.attrs, obj.layers, outputs)
        return super().reducer_override(obj)

    def _earlier(self, last: Node) -> list[Node]:
        """The nodes behind one that have not been given their turn yet. A value is newer than those it comes from."""
        found, pending = [], [last]
        while pending:
            if (node := pending.pop()) not in self._ordered:
                self._ordered.add(node)
                found.append(node)
                pending += [x.node for x in node.inputs if x.node is not None]
        return sorted(found, key=lambda node: node.outputs[0].serial)


def _output(_earlier: list[Node], node: Node, position: int) -> Value:
    return node.outputs[position]


def _node(op: Any, inputs: Any, attrs: Any, layers: Any, outputs: list[tuple[TensorType, Any, bool, bool]]) -> Node:
    node = Node(op, inputs, attrs, [type for type, *_ in outputs])
    node.layers = layers
    for value, details in zip(node.outputs, outputs, strict=True):
        _, value.name, value.is_constant, value.is_weight = details
    return node


def dumps(obj: object) -> bytes:
    """A pickle that may hold graphs of any depth, and functions that cannot be imported."""
    _Pickler(file := io.BytesIO()).dump(obj)
    return file.getvalue()


class _PlanPickler(_Pickler):
    def __init__(self, file: io.BytesIO, compiler: Compiler, workspace: Workspace) -> None:
        super().__init__(file)
        self._cache, self._workspace = compiler.cache, workspace
        self._references: dict[Weight, object] = {}

    def persistent_id(self, obj: Any) -> object:
        if type(obj) in _PLAIN:
            return None
        if type(obj) is Weight:
            if obj not in self._references:
                self._references[obj] = self._save(obj)
            return self._references[obj]
        if isinstance(obj, Stack):
            return "backend", obj.name
        return ("space", obj.name) if isinstance(obj, Space) else None

    def _save(self, weight: Weight) -> object:
        type, inline = type_of(weight.handle), None
        if type.nbytes <= _INLINE:
            inline = self._bytes(weight).tobytes()
        elif not self._cache.touch("weights", weight.key):
            self._cache.write("weights", weight.key, self._bytes(weight).data)
        return "weight", weight.space.name, weight.key, type, inline

    def _bytes(self, weight: Weight) -> NDArray:
        data: NDArray = weight.handle if weight.space is HOST else self._workspace.to_host(weight.handle)
        return data.reshape(-1).view(np.uint8)


class _PlanUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, compiler: Compiler) -> None:
        super().__init__(file)
        self._compiler = compiler

    def persistent_load(self, reference: tuple[Any, ...]) -> object:
        kind, name, *details = reference
        if kind == "backend":
            return self._compiler.backends[name]
        space = self._compiler.spaces[name]
        return space if kind == "space" else self._weight(space, *details)

    def _weight(self, space: Space, key: str, type: TensorType, inline: bytes | None) -> Weight:
        def load() -> Handle:
            if inline is not None:
                return space.store(HOST.view(np.frombuffer(inline, np.uint8), 0, type))
            if (data := self._compiler.cache.read("weights", key)) is None:
                raise pickle.UnpicklingError("a weight is no longer in the cache")
            return HOST.view(data, 0, type) if space is HOST else space.store(HOST.view(data, 0, type))

        return self._compiler.resources.weights.share(space, key, load)


def save_plan(compiler: Compiler, key: str, plan: Plan) -> None:
    """Store a plan with its weights: its domain and then the rest as lines of JSON, and last its code."""
    file, workspace = io.BytesIO(), compiler.workspace()
    file.write(f"{to_json(plan.domain)}\n{to_json(plan)}\n".encode())
    try:
        _PlanPickler(file, compiler, workspace).dump(plan.code)
    finally:
        workspace.close()
    compiler.cache.write("plans", key, file.getbuffer())


class StoredPlan:
    """An entry of the cache, of which only the domain has been read."""

    def __init__(self, compiler: Compiler, data: NDArray) -> None:
        self._compiler, self._file = compiler, io.BytesIO(data.data)
        self.domain: Domain = from_json(self._file.readline().decode())

    def load(self) -> Plan | None:
        """None if anything that it needs is missing or damaged."""
        plan: Plan = from_json(self._file.readline().decode())
        for name in plan.backends:
            self._compiler.backends[name].start()
        try:
            return replace(plan, code=_PlanUnpickler(self._file, self._compiler).load())
        except Exception:
            return None


def stored_plan(compiler: Compiler, key: str) -> StoredPlan | None:
    return None if (data := compiler.cache.read("plans", key)) is None else StoredPlan(compiler, data)

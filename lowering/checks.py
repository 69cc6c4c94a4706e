"""Error flags for what shows only at run time: an index out of range, which is not used, and a loop without an end."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from rabbet.frontend import composites as c
from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.graph import Graph, Node, Op, Program, TensorType, Value, constant, dims, dtypes, limits
from rabbet.graph import primitives as p
from rabbet.graph.conditions import provably
from rabbet.graph.primitives import elementwise
from rabbet.graph.primitives.control import results_of
from rabbet.graph.program import Role
from rabbet.lowering.counted import Counted
from rabbet.lowering.transform import transform

Flags = list[tuple[str, Value]]
Checker = Callable[[Node, Flags], Sequence[Value]]


def add_checks(program: Program) -> Program:
    """The same program with every index in range and every loop bounded, and a check for each that might not be."""
    graph, flags = _checked(program.graph)
    return replace(program, graph=graph).with_results(Role.CHECK, flags)


def distinct_checks(program: Program) -> Program:
    """Without the checks that were found to be the same as an earlier one, or never to fail."""
    checks: dict[Value, str] = {}
    for problem, flag in program.results(Role.CHECK):
        if not flag.is_constant or flag.data:
            checks.setdefault(flag, problem)
    return program.with_results(Role.CHECK, [(problem, flag) for flag, problem in checks.items()])


def _checked(graph: Graph, counted: Counted | None = None) -> tuple[Graph, Flags]:
    flags: Flags = []
    access = partial(_check_access, counted=counted)
    checkers: dict[Op, Checker] = {p.gather: access, p.scatter: access, p.cond: _check_cond, p.loop: _check_loop}
    checkers[c.update_slice] = _check_slice
    return transform(graph, lambda node: checkers[node.op](node, flags) if node.op in checkers else None), flags


def _check_access(node: Node, flags: Flags, counted: Counted | None) -> Sequence[Value]:
    first = 2 if node.op is p.scatter else 1
    x, indices = node.inputs[0], list(node.inputs[first:])
    extents = x.shape[node.attrs.axis :][: len(indices)]
    for position, (index, extent) in enumerate(zip(map(Array, indices), extents, strict=True)):
        is_counter = counted and counted.covers(index.value) and provably(extent >= counted.passes)
        if is_counter or _is_in_range(index.value, extent):
            continue
        outside = xp.any((index < -extent) | (index >= extent)).value
        if not outside.is_constant or outside.data:
            flags.append((f"layer {_name(node)!r} has an index out of range for an axis of size {extent}", outside))
        indices[position] = xp.clip(xp.where(index < 0, index + extent, index), 0, dims.maximum(extent - 1, 0)).value
    if 0 in extents:
        # There is nothing to read, and the flag is set if anything was asked for.
        return [x if node.op is p.scatter else xp.zeros(node.output.shape, dtype=x.dtype).value]
    return node.rebuild([*node.inputs[:first], *indices])


def _check_slice(node: Node, flags: Flags) -> Sequence[Value]:
    (x, new, starts), axis = node.inputs, node.attrs.axis
    if _is_in_range(starts, last := x.shape[axis] - new.shape[axis] + 1):
        return node.outputs
    outside = xp.any((Array(starts) < 0) | (Array(starts) >= last))
    flags.append((f"layer {_name(node)!r} writes past the end of an axis of size {x.shape[axis]}", outside.value))
    return node.rebuild([x, new, xp.clip(Array(starts), 0, last - 1).value])


def _is_in_range(index: Value, extent: int) -> bool:
    """By its elements, or by what makes it: a range, a search, clamping, or widening from a narrow type."""
    if index.is_constant:
        return not index.size or provably(extent > int(index.data.view(np.uint64).max()))
    if (node := index.node) is None:
        return False
    if node.op in (p.reshape, p.transpose, p.broadcast, p.slice, p.gather):
        return _is_in_range(node.inputs[0], extent)
    if node.op is elementwise.minimum and (floor := node.inputs[0].made_by(elementwise.maximum)):
        return _is_in_range(floor.inputs[1], dims.LARGEST) and _is_in_range(node.inputs[1], extent)
    if node.op is p.sizes:
        return all(provably(n >= 0) and provably(n < extent) for n in node.attrs.sizes)
    if node.op is p.iota or (node.op is p.sort and index is node.outputs[1]):
        return provably(extent >= index.shape[node.attrs.axis])
    if node.op in (c.top_places, c.true_places):
        return provably(extent >= node.inputs[0].shape[-1])
    source = node.inputs[0].dtype if node.op is p.cast else dtypes.int64
    return source.kind == "u" and provably(extent > int(dtypes.extremes(source)[1]))


def _either(flags: Flags) -> Value:
    return reduce(elementwise.bitwise_or, (flag for _, flag in flags)) if flags else constant(False)


def _summary(flags: Flags) -> str:
    return ", or ".join(dict.fromkeys(problem for problem, _ in flags))


def _check_cond(node: Node, flags: Flags) -> Sequence[Value]:
    checked = {name: _checked(node.attrs[name]) for name in ("then", "otherwise")}
    if not (inner := [flag for _, found in checked.values() for flag in found]):
        return node.rebuild(node.inputs, **{name: graph for name, (graph, _) in checked.items()})
    branches = {name: Graph(graph.inputs, (*graph.outputs, _either(found))) for name, (graph, found) in checked.items()}
    *outputs, flag = node.rebuild(node.inputs, **branches)
    flags.append((_summary(inner), flag))
    return outputs


def _check_loop(node: Node, flags: Flags) -> Sequence[Value]:
    body, inner = _checked(node.attrs.body, counted := Counted.of(node))
    # One pass for each row of an operand comes to an end.
    if counted and not inner and any(x.shape[:1] == (counted.passes,) for x in node.inputs):
        return node.rebuild(node.inputs, body=body)
    (go_on, *results), passes = results_of(body), Array(Value(TensorType((), dtypes.int64)))
    count, binds = 1 + len(results), body.outputs[: -1 - len(results)]
    endless = (passes >= limits.MOST_PASSES - 1) & Array(go_on)
    failed = _either(inner)
    # The count and the flags are carried last, and the loop ends as soon as a flag is set.
    again = Array(go_on) & ~endless & ~Array(failed)
    starts = [constant(0, dtypes.int64), constant(False), constant(False)]
    inputs = (*body.inputs[:count], passes.value, *(Value(x.type) for x in starts[1:]), *body.inputs[count:])
    body = Graph(inputs, (*binds, again.value, *results, (passes + 1).value, endless.value, failed))
    *outputs, _, too_long, flag = node.rebuild((*node.inputs[:count], *starts, *node.inputs[count:]), body=body)
    flags.append((f"layer {_name(node)!r} has not ended after {limits.MOST_PASSES:,} passes", too_long))
    flags += [(_summary(inner), flag)] if inner else []
    return outputs


def _name(node: Node) -> str:
    return node.layers[0].name if node.layers else node.op.name

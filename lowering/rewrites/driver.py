"""What a rule is, and the loop that applies rules until none fires."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from rabbet.graph import Composite, Graph, Kind, Layer, Node, Op, Value, constant, origin
from rabbet.graph import primitives as p
from rabbet.graph.conditions import Undecided
from rabbet.lowering.rewrites.editor import Editor
from rabbet.lowering.views import is_void

Replacement: TypeAlias = Value | Sequence[Value] | Mapping[Value, Value]
"""What stands for a node's output, or for each of its outputs, or for any values of the graph."""
Rewrite: TypeAlias = Callable[[Node, Editor], Replacement | None]
Sweep: TypeAlias = Callable[[Editor], Iterator[Mapping[Value, Value]]]
"""A rewrite that walks the whole graph once. Each replacement that it yields is made before it goes on."""


@dataclass(frozen=True)
class Rule:
    rewrite: Rewrite
    triggers: tuple[Op | Kind, ...]


def rule(*triggers: Op | Kind) -> Callable[[Rewrite], Rule]:
    """Make a rule that is tried on nodes of these operators or kinds.

    The function builds a replacement with primitives, `xp` or `nn`, or gives None. It changes no node. Nodes made by
    `rebuild` keep their layers, and other new nodes get the layers of the nodes that they make needless.
    """
    return lambda rewrite: Rule(rewrite, triggers)


class Phase:
    """Rules, tried in order on each node until none fires; then sweeps, with the rules tidying after each step."""

    def __init__(self, *rules: Rule, sweeps: Sequence[Sweep] = ()) -> None:
        self.sweeps = sweeps
        self._rules = rules
        self._by_op: dict[Op, list[Rewrite]] = {}

    def rewrites(self, op: Op) -> list[Rewrite]:
        if op not in self._by_op:
            self._by_op[op] = [rule.rewrite for rule in self._rules if {op, op.kind} & set(rule.triggers)]
        return self._by_op[op]


@dataclass(frozen=True)
class Step:
    """One rewrite that was applied: the nodes that went and those that came, a line for each."""

    rule: str
    layers: tuple[Layer, ...]
    before: str
    after: str


@dataclass
class Log:
    """Collects the rewrites that are applied, and stops them at `limit`, so that a bad one is found by bisection."""

    limit: int | None = None
    steps: list[Step] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return self.limit is not None and len(self.steps) >= self.limit


def run(graph: Graph, phases: Sequence[Phase], log: Log | None = None) -> Graph:
    """A new graph that computes the same. The graphs of branches and loops are rewritten too."""
    editor = Editor(graph)
    for node in editor.graph().nodes:
        if inner := node.subgraphs:
            node.attrs = replace(node.attrs, **{name: run(body, phases, log) for name, body in inner.items()})
    with origin(()):
        for phase in phases:
            editor.pending = list(editor.graph().nodes)
            _settle(editor, phase, log)
            for sweep in phase.sweeps:
                for replacements in sweep(editor):
                    if _keeps_types(replacements):
                        _apply(editor, sweep.__name__, replacements, log)
                        _settle(editor, phase, log)
    return editor.graph()


def _settle(editor: Editor, phase: Phase, log: Log | None) -> None:
    """Look at each pending node, and at what that disturbs before going on, so that operands are settled first."""
    stack: list[Node] = []
    waiting: set[Node] = set()
    while (stack or editor.pending) and not (log and log.is_full):
        for node in reversed(dict.fromkeys(editor.pending)):
            if node not in waiting:
                waiting.add(node)
                stack.append(node)
        editor.pending.clear()
        waiting.remove(node := stack.pop())
        if node in editor and (found := _match(node, editor, phase)):
            name, result = found
            _apply(editor, name, _by_value(node, result), log)


def _match(node: Node, editor: Editor, phase: Phase) -> tuple[str, Replacement] | None:
    if node.is_foldable:
        return "fold_constants", node.rebuild(node.inputs)
    if is_void(node):
        return None
    if empty := [x for x in node.outputs if 0 in x.shape and editor.readers(x)]:
        return "drop_empty_results", {x: p.reshape(constant(np.empty(0, x.dtype)), shape=x.shape) for x in empty}
    if isinstance(node.op, Composite) and any(0 in x.shape for x in node.inputs):
        return "expand_on_nothing", node.op.expand(node)
    if (twin := editor.twin(node)) is not None:
        twin.layers = tuple(dict.fromkeys((*twin.layers, *node.layers)))
        return "merge_common_nodes", twin.outputs
    for rewrite in phase.rewrites(node.op):
        try:
            result = rewrite(node, editor)
        except Undecided:
            # The rule holds for some sizes only.
            continue
        if result is not None and _keeps_types(result := _by_value(node, result)):
            return rewrite.__name__, result
    return None


def _by_value(node: Node, result: Replacement) -> Mapping[Value, Value]:
    if isinstance(result, Mapping):
        return result
    return dict(zip(node.outputs, [result] if isinstance(result, Value) else result, strict=True))


def _keeps_types(replacements: Mapping[Value, Value]) -> bool:
    """Open sizes that only a guard makes equal may come out written another way, which readers would not expect."""
    return all(old.type == new.type or not old.type.matches(new.type) for old, new in replacements.items())


def _apply(editor: Editor, name: str, replacements: Mapping[Value, Value], log: Log | None) -> None:
    if log and log.is_full:
        return
    removed, added = editor.replace(replacements)
    layers = dict.fromkeys(layer for node in removed for layer in node.layers)
    kept = {layer for node in added for layer in node.layers}
    inherited = tuple(layer for layer in layers if layer not in kept) or tuple(layers)
    for node in added:
        node.layers = node.layers or inherited
    if log:
        log.steps.append(Step(name, tuple(layers), "\n".join(map(repr, removed)), "\n".join(map(repr, added))))

"""Running a graph in several ways, and shrinking one that fails."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from random import Random
from unittest import mock

import numpy as np

import rabbet as rb
from rabbet.backends import registry
from rabbet.frontend.array import Array
from rabbet.graph import Graph, Value
from rabbet.lowering.backend import Claim, Fit
from tests.fuzz.drawing import Case
from tests.fuzz.judging import disagreement
from tests.fuzz.steps import generate


@dataclass(frozen=True)
class Way:
    """How a graph is compiled. `reference` comes last, for what the backends decline."""

    backends: tuple[str, ...] = ()
    optimize: bool = True
    split: bool = False
    """Whether the backends also decline at random, so that tensors cross between them."""

    def __str__(self):
        name = "/".join([*self.backends, "reference"]) + " at random" if self.split else "/".join(self.backends)
        return ("" if self.optimize else "unoptimised ") + (name or "reference")

    def run(self, case, seed):
        network = rb.Network()
        inputs = [network.input(f"x{i}", x.shape, x.dtype).value for i, x in enumerate(case.inputs)]
        for i, value in enumerate(case.graph.inline(inputs)):
            network.output(f"y{i}", Array(value))
        with self.compiled(network, seed) as model:
            return list(model.run({f"x{i}": x for i, x in enumerate(case.inputs)}).values())

    @contextmanager
    def compiled(self, network, seed):
        rng = Random(seed)
        with ExitStack() as stack:
            for name in self.backends if self.split else ():
                stack.enter_context(_declining(registry.entry(name).stack, rng))
            backends = [*(rng.sample(self.backends, len(self.backends)) if self.split else self.backends), "reference"]
            yield stack.enter_context(rb.compile(network, backends, optimize=self.optimize))


def _declining(stack, rng):
    def claim(backend, group, real=stack.claim):
        return Claim(Fit.NO, "it declines at random") if rng.random() < 0.4 else real(backend, group)

    return mock.patch.object(stack, "claim", claim)


def ways(backends):
    """Unoptimised and optimised on `reference`, on each of the other backends, and split between them all."""
    others = tuple(name for name in backends if name != "reference")
    split = Way(others, split=True)
    return [Way(optimize=False), Way(), *(Way((name,)) for name in others), *[split] * bool(others)]


def problem(case, way, seed):
    """What goes wrong, or None."""
    try:
        outputs = way.run(case, seed)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return disagreement(case, outputs)


def _smaller(case):
    """The graph with a single output, which may be an inner value; and then with an inner value made an input."""
    graph, data = case.graph, dict(zip(case.graph.inputs, case.inputs, strict=True))
    inner = tuple(x for node in graph.nodes for x in node.outputs)
    data.update(zip(inner, map(np.array, Graph(graph.inputs, inner).interpret(case.inputs)), strict=True))
    views = [Graph(graph.inputs, (x,)) for x in inner if graph.outputs != (x,)]
    views += [Graph((*graph.inputs, x), graph.outputs) for x in reversed(inner) if x not in graph.outputs]
    for view in views:
        used = tuple(x for x in view.inputs if x in view.operands)
        inputs = tuple(Value(x.type) for x in used)
        yield Case(Graph(inputs, tuple(Graph(used, view.outputs).inline(inputs))), tuple(data[x] for x in used))


def shrink(case, fails):
    """A part of the graph that still fails, and has no smaller part that does."""
    while (smaller := next(filter(fails, _smaller(case)), None)) is not None:
        case = smaller
    return case


def failures(seed, chosen):
    """A report, with the shrunk graph, for each way in which this seed's graph fails."""
    case = generate(seed)
    for way in chosen:
        if found := problem(case, way, seed):
            small = shrink(case, partial(problem, way=way, seed=seed))
            yield f"seed {seed}, {way}: {problem(small, way, seed) or found}\n{small.graph}"

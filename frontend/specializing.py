"""From a network to its program for one call's types, with as many sizes left open as the recipe allows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import count

from rabbet.frontend import sizes
from rabbet.frontend.array import Array
from rabbet.frontend.guards import Findings, NeedsValues, Restart, Trace, Values
from rabbet.frontend.names import Names
from rabbet.frontend.network import Built, Network, labels_of
from rabbet.frontend.shapes import symbol_for
from rabbet.frontend.xp.operands import reshaped
from rabbet.graph import (
    Graph,
    InputError,
    Layer,
    ModelError,
    Node,
    Program,
    Shape,
    Spec,
    TensorType,
    Value,
    dims,
    dtypes,
    require,
)
from rabbet.graph.conditions import Condition, Guard, answered_by
from rabbet.graph.dims import Symbol
from rabbet.graph.program import Caution, Label, Role

_MOST_RUNS = 3


@dataclass(frozen=True)
class Request:
    """What is known of the call that a program is wanted for."""

    types: Mapping[str, TensorType]
    keeps_open: bool = False
    """Whether the inputs' open dimensions become symbols. Computed sizes always do."""
    values: Values | None = None
    known: Mapping[str, int] = field(default_factory=dict)
    """The values of computed symbols, by name, as a run of another plan found them."""
    caution: Caution = Caution.NONE
    keep: Sequence[str] = ()
    """Inner tensors and layers to give after the outputs."""


def specialize(network: Network, request: Request) -> Program:
    """Where the recipe fails on open sizes, it gets numbers: first for the inputs, and then for computed sizes too."""
    tracer = Tracer(network, request)
    try:
        return tracer.program()
    except (NeedsValues, MemoryError):
        raise
    except Exception as error:
        if tracer.hints and not isinstance(error, Restart):
            retry = replace(request, keeps_open=False)
        elif tracer.trace.has_computed_sizes and request.caution is not Caution.EXACT:
            retry = replace(request, caution=Caution.EXACT)
        elif isinstance(error, ModelError):
            raise network.blame(error, request.types) from error.__cause__
        else:
            raise
        why = str(error) or "an extent that is computed has to stretch"
    program = specialize(network, retry)
    note = f"sizes are fixed, as the network cannot be built on open ones: {why}"
    return replace(program, caution=request.caution, notes=(note, *program.notes))


def inferred(network: Network, shapes: Mapping[str, Sequence[int]]) -> dict[str, Spec]:
    """A network's outputs for inputs of some shapes. An input of fixed shape may be left out."""
    specs = {spec.name: spec for spec in (*network.inputs, *network.overridable)}
    types = {}
    for name, shape in ({x.name: x.shape or () for x in network.inputs if x.is_fixed} | dict(shapes)).items():
        dtype = specs.get(name, Spec(name)).dtype
        types[name] = TensorType(tuple(int(n or 0) for n in shape), dtypes.float32 if dtype is None else dtype)
    network.check_inputs(types)
    try:
        results = specialize(network.for_model(), Request(types)).results(Role.OUTPUT)
    except NeedsValues:
        return {spec.name: spec for spec in network.outputs}
    return {name: Spec(name, labels_of(x.shape, ()), x.dtype) for name, x in results}


class Tracer:
    """Runs a network's recipe for one request: again, for as long as a run finds more sizes to be the same."""

    trace: Trace

    def __init__(self, network: Network, request: Request) -> None:
        self._network, self._request = network, request
        self.hints: dict[Symbol, int] = {}
        self._found, self._wide = Findings(), dict[str, Symbol]()
        self._names, self._first = Names(), dict[str, Symbol]()
        self.extents = {name: self._symbols(name, type.shape) for name, type in request.types.items()}
        """By input name: for each axis, its fixed extent or a symbol of its own."""

    def program(self) -> Program:
        # Computed symbols are told by their names, which follow from the aliases, so those are settled first.
        if self.hints and self._request.known:
            with suppress(Exception):
                self._settled({})
            names = {symbol.name for symbol in self.hints}
            self._found.ranges = {name: x for name, x in self._found.ranges.items() if name in names}
        return self._settled(self._request.known)

    def _settled(self, known: Mapping[str, int]) -> Program:
        """The first run that finds nothing new. Ranges could go on narrowing for long, and are only a help."""
        for runs in count(1):
            aliases, ranges = len(self._found.aliases), dict(self._found.ranges)

            def is_last() -> bool:
                return len(self._found.aliases) == aliases and (self._found.ranges == ranges or runs >= _MOST_RUNS)  # noqa: B023

            try:
                program = self._run(known)
            except Exception:
                if is_last():
                    raise
            else:
                if is_last():
                    return program
        raise AssertionError

    def _narrow_inputs(self) -> None:
        """Put symbols with the ranges that were found in place of the inputs'."""
        found = self._found
        ranges = {x: found.ranges[x.name] for x in self.hints if x.name in found.ranges}
        narrowed = {x: allowed.narrow(x) for x, allowed in ranges.items()}
        sizes = {old: new.dim for old, new in narrowed.items() if new != old}
        guards = list(filter(None, (dims.substitute_guard(x, sizes) for x in found.guards.values())))
        self._wide = {x.name: x for x in ranges} | self._wide
        self.hints = {narrowed.get(x, x): n for x, n in self.hints.items()}
        self.extents = {name: dims.substitute(shape, sizes) for name, shape in self.extents.items()}
        found.aliases = {narrowed.get(x, x): dims.substitute(size, sizes) for x, size in found.aliases.items()}
        found.guards = {guard.condition: guard for guard in guards}

    def _symbols(self, name: str, shape: Shape) -> Shape:
        """An input's extents, with a symbol for each that is open, if the call is within the symbol's range."""
        declared = self._network.open_shape(name, len(shape)) if self._request.keeps_open else None
        extents = list(shape)
        for axis, (n, label) in enumerate(zip(shape, declared or (), strict=False)):
            if isinstance(label, int):
                continue
            allowed = None if label is None else self._network.ranges.get(label)
            symbol = symbol_for(Spec(name, declared), axis, allowed)
            if symbol.low <= n <= symbol.high:
                own = label if label is not None and label not in self._first else f"{name}.shape[{axis}]"
                symbol = replace(symbol, name=self._names.unique(own))
                extents[axis], self.hints[symbol] = symbol.dim, n
                self._declare(symbol, self._first.setdefault(label, symbol) if label else symbol, allowed)
        return tuple(extents)

    def _declare(self, symbol: Symbol, first: Symbol, allowed: range | None) -> None:
        """Dimensions of one name are one symbol where the call has them equal. A range's step is a known divisor."""
        if first is not symbol:
            is_equal = self.hints[first] == self.hints[symbol]
            self._guard(symbol.dim == first.dim if is_equal else symbol.dim != first.dim)
            self._found.aliases.update({symbol: first.dim} if is_equal else {})
        elif allowed is not None and allowed.step > 1:
            self._found.aliases[symbol] = (symbol.dim - allowed.start) // allowed.step * allowed.step + allowed.start
            self._guard(symbol.dim == self._found.aliases[symbol])

    def _guard(self, condition: object) -> None:
        if isinstance(condition, Condition):
            self._found.guards[condition] = Guard(condition, None)

    def _run(self, known: Mapping[str, int]) -> Program:
        network, request = self._network, self._request
        self._narrow_inputs()
        limits = [guard for name, x in self._wide.items() for guard in self._found.ranges[name].guards(x)]
        self.trace = trace = Trace(self.hints, self._found, known, request.values, request.caution)
        # An alias is made of earlier symbols, or of its own.
        resolved: dict[Symbol, int] = {}
        for symbol in filter(self._found.aliases.__contains__, self.hints):
            resolved[symbol] = dims.substitute(self._found.aliases[symbol], resolved)
        shapes = {name: dims.substitute(extents, resolved) for name, extents in self.extents.items()}
        inputs = {name: Value(type.with_shape(shapes[name]), name=name) for name, type in request.types.items()}
        state = {name: Value(TensorType(x.shape, x.dtype), name=name) for name, x in network.initial_state.items()}
        trace.reads = {x: name for name, x in (*inputs.items(), *state.items())}
        with closing(trace), answered_by(trace), sizes.within(trace.scope):
            given, variables = ({name: Array(x) for name, x in xs.items()} for xs in (inputs, state))
            built = network.build(given, variables, request.keep)
            changed = {name: reshaped(x.value, state[name].shape) for name, x in built.state.items()}
        reads = (*(Label(Role.INPUT, name) for name in inputs), *(Label(Role.STATE, name) for name in state))
        tensors = {name: x.value for name, x in built.tensors.items()}
        program = Program(
            Graph(tuple(trace.reads), ()),
            reads,
            (),
            self.extents,
            (*limits, *self._found.guards.values()),
            request.caution,
        )
        program = replace(program, structure=built.structure, tensors=tensors)
        program = program.with_results(Role.SIZE, [("size", x) for x in trace.scope.binds])
        program = program.with_results(Role.STATE, [(name, x) for name, x in changed.items() if x is not state[name]])
        program = _with_outputs(program, built, request.keep)
        require(not program.graph.unbound, "an output depends on an input of another network")
        # Lowering needs each tensor's size, so one that is too long an expression has to show now.
        for x in program.graph.operands:
            _ = x.size
        return replace(program, graph=network.settle(program.graph))


def _with_outputs(program: Program, built: Built, keep: Sequence[str]) -> Program:
    """With the network's outputs, and after them some inner tensors, or the results of some layers."""
    program = program.with_results(Role.OUTPUT, [(name, x.value) for name, x in built.outputs.items()])
    name_layers(program.graph.nodes)
    if not (extra := [name for name in keep if name not in built.outputs]):
        return program
    tensors = {x.name: node.outputs[0] for node in program.graph.nodes for x in node.layers} | {**program.tensors}
    if unknown := [name for name in extra if name not in tensors]:
        raise InputError(f"keep names {unknown[0]!r}, and the network has no such tensor or layer")
    if inside := [name for name in extra if Graph(program.graph.inputs, (tensors[name],)).unbound]:
        raise InputError(f"keep names {inside[0]!r}, which has another value in each pass of a loop")
    results = [*program.results(Role.OUTPUT), *((name, tensors[name]) for name in extra)]
    return replace(program.with_results(Role.OUTPUT, results), structure=None)


def name_layers(nodes: Sequence[Node], counts: Counter[str] | None = None) -> None:
    """Make each node that no file named a layer of its own: conv_1, conv_2 and so on."""
    counts = Counter() if counts is None else counts
    taken = {layer.name for node in nodes for layer in node.layers}
    for node in nodes:
        while not node.layers:
            counts[node.op.name] += 1
            if (name := f"{node.op.name}_{counts[node.op.name]}") not in taken:
                node.layers = (Layer(name, node.op.name),)
    for node in nodes:
        for body in node.subgraphs.values():
            name_layers(body.nodes, counts)

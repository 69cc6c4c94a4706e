"""Applying a finished graph to other arrays, whose sizes stand for its symbols."""

from collections.abc import Iterable, Sequence

from rabbet.frontend import sizes
from rabbet.frontend.array import Array
from rabbet.frontend.xp.operands import reshaped
from rabbet.graph import (
    Graph,
    InputError,
    Node,
    Shape,
    ShapeError,
    Value,
    attributes,
    dims,
    origin,
    require,
    require_fit,
)
from rabbet.graph import primitives as p
from rabbet.graph.conditions import Condition, Guard, Relation, assume, assume_equal, oracle
from rabbet.graph.dims import Symbol
from rabbet.graph.origin import current_layers


def replay(graph: Graph, inputs: Sequence[Value], known: dict[Symbol, int]) -> list[Value]:
    """The results of a copy of the graph that reads `inputs`. `known` has the sizes of its inputs' symbols.

    The graph may come from a file, so whatever its sizes are meant to satisfy is checked, now or by a guard.
    """

    def copy(node: Node, operands: list[Value]) -> Sequence[Value]:
        with origin(node.layers or current_layers()):
            require(node.symbols <= known.keys(), "a size is used before it is computed")
            if node.op is p.bind:
                _bind(node, operands[0], known)
                return operands
            if node.has_open_sizes:
                outputs = (_branch if node.op is p.cond else _apply)(node, operands, known)
            else:
                outputs = node.rebuild(operands)
        for old, new in zip(node.outputs, outputs, strict=True):
            new.name = new.name or old.name
        return outputs

    for declared, value in zip(graph.inputs, inputs, strict=True):
        wanted = declared.type.with_sizes(known)
        require_fit(assume_equal(value.shape, wanted.shape), f"it reads {wanted}, and is given {value.type}")
    results = graph.interpret(inputs, copy, lambda value: value)
    return [new for old, new in zip(graph.outputs, results, strict=True) if not old.made_by(p.bind)]


def sizes_from(extents: Sequence[Shape], inputs: Sequence[Value]) -> dict[Symbol, int]:
    """The size of each symbol among a graph's inputs' extents, from the arrays that it is applied to."""
    known: dict[Symbol, int] = {}
    for shape, value in zip(extents, inputs, strict=True):
        for extent, n in zip(shape, value.shape, strict=True):
            if isinstance(symbol := dims.sole_atom(extent), Symbol):
                first = known.setdefault(symbol, n)
                require_fit(first == n, f"the dimension {symbol.name!r} is both {first} and {n}")
                low, high = symbol.bounds
                allowed = f"{low} or more" if high == dims.LARGEST else f"from {low} to {high}"
                require_fit(
                    assume(n >= low, n <= high), f"the dimension {symbol.name!r} is {n}, and has to be {allowed}"
                )
            else:
                require_fit(n == extent, f"an axis of size {n} has to be of size {extent}")
    return known


def require_guards(guards: Iterable[Guard], known: dict[Symbol, int]) -> None:
    for condition, layer in guards:
        gap = dims.substitute(condition.gap, known)
        which = f"layer {layer.name!r} ({layer.op})" if layer else "the network"
        require_fit(dims.compared(gap, condition.relation), f"{which} needs {dims.describe(condition)}")


def _bind(node: Node[attributes.Bind], values: Value, known: dict[Symbol, int]) -> None:
    ranges = [(symbol.low, dims.substitute(symbol.high, known)) for symbol in node.attrs.symbols]
    found = values.data.tolist() if values.is_constant else sizes.bind(values, ranges)
    for size, (low, high) in zip(found, ranges, strict=True):
        # The new symbol takes its range for granted, so these must not be simplified away.
        gaps = [size - low, high - size] if (low, high) != sizes.ANY else []
        inside = [Condition(gap, Relation.NOT_NEGATIVE) if dims.is_open(gap) else gap >= 0 for gap in gaps]
        require_fit(assume(*inside), f"a computed size is not from {low} to {high}")
    known.update(zip(node.attrs.symbols, found, strict=True))
    require_guards(node.attrs.guards, known)


def _branch(node: Node[attributes.Cond], operands: Sequence[Value], known: dict[Symbol, int]) -> Sequence[Value]:
    """A branch that is meant for other sizes fails only the calls that take it."""
    if not operands[0].is_constant:
        try:
            return _apply(node, operands, known)
        except (ShapeError, InputError):
            if oracle() is None:
                raise
    taken = node.attrs.then if sizes.concrete(Array(operands[0])) else node.attrs.otherwise
    return _as_declared(node, replay(taken, operands[1:], dict(known)), known)


def _apply(node: Node, operands: Sequence[Value], known: dict[Symbol, int]) -> Sequence[Value]:
    attrs = {name: dims.substitute(x, known) for name, x in node.attrs.items()}
    sizes.require_exact(dims.open_sizes_in(attrs.values()))
    for name, body in node.subgraphs.items():
        with sizes.within(sizes.body_scope()) as scope:
            inputs = tuple(Value(x.type.with_sizes(known)) for x in body.inputs)
            results = _as_declared(node, replay(body, inputs, dict(known)), known)
            # Outside, a size has to be written without the body's own symbols.
            results = [reshaped(x, dims.substitute(y.shape, known)) for x, y in zip(results, node.outputs, strict=True)]
        attrs[name] = Graph(inputs, (*scope.binds, *results))
    if node.op is p.slice:
        for start, step, n, extent in zip(
            attrs["starts"], attrs["steps"], attrs["shape"], operands[0].shape, strict=True
        ):
            ends, some = (start, start + step * (n - 1)), dims.minimum(n, 1)
            inside = [some * gap >= 0 for end in ends for gap in (end, extent - 1 - end)]
            require_fit(assume(n >= 0, *inside), f"a slice of {n} from {start} leaves an axis of size {extent}")
    return _as_declared(node, node.op.apply(*operands, **attrs), known)


def _as_declared(node: Node, outputs: Sequence[Value], known: dict[Symbol, int]) -> Sequence[Value]:
    for old, new in zip(node.outputs, outputs, strict=True):
        wanted = old.type.with_sizes(known)
        fits = assume_equal(new.shape, wanted.shape) and assume(*[n >= 0 for n in new.shape])
        require_fit(fits, f"{node.op} gives {new.type} where {wanted} is needed")
    return outputs

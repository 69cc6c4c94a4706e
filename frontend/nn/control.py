"""Branches and loops whose conditions are known only at run time."""

from collections.abc import Callable, Sequence
from typing import Any

from rabbet.frontend import sizes, xp
from rabbet.frontend.array import Array, as_array
from rabbet.frontend.replay import replay
from rabbet.frontend.xp.operands import sliced
from rabbet.graph import Error, Graph, Value, constant, dims, dtypes, primitives, require, shape_arithmetic
from rabbet.graph.conditions import answered_by, assume_equal, oracle, possibly


def cond(condition: Any, then: Callable[..., Any], otherwise: Callable[..., Any], *operands: Any) -> Any:
    """`then(*operands) if condition else otherwise(*operands)`.

    Both give an array, or a tuple of arrays, of the same ranks and dtypes. They may use any array around them. Where
    their shapes differ, the result's size is a computed one.
    """
    flag = _flag(condition)
    if not flag.is_constant:
        try:
            return _both_branches(flag, then, otherwise, operands)
        except Error:
            # Where the condition is on sizes, the branch that is not taken may be meant for others than these.
            if not (flag.made_by(primitives.sizes) and oracle()):
                raise
    return (then if sizes.concrete(Array(flag)) else otherwise)(*map(as_array, operands))


def _both_branches(
    flag: Value, then: Callable[..., Any], otherwise: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    scopes, results = [sizes.body_scope(), sizes.body_scope()], []
    for scope, branch in zip(scopes, (then, otherwise), strict=True):
        with sizes.within(scope):
            results.append(branch(*[Array(as_array(x).value) for x in operands]))
    sides = [_values(result) for result in results]
    ragged = _pad_ragged(sides, {symbol for scope in scopes for symbol in scope.symbols})
    (first, second), captured = _close(
        [], [[*x.binds, *side] for x, side in zip(scopes, sides, strict=True)], scopes[0]
    )
    outputs = list(primitives.cond.apply(flag, *captured, then=first, otherwise=second))
    if ragged:
        found = sizes.bind(outputs.pop(), [(0, outputs[position].shape[axis]) for position, axis in ragged])
        for (position, axis), size in zip(ragged, found, strict=True):
            outputs[position] = sliced(outputs[position], axis, slice(size))
    return _like(results[0], outputs)


def _pad_ragged(sides: list[list[Value]], local: set[dims.Symbol]) -> list[tuple[int, int]]:
    """Pad the results of two branches to common shapes, and add one that holds their real extents. Gives those axes."""
    kinds = [[(x.dtype, x.ndim) for x in side] for side in sides]
    first, second = (f"({', '.join(str(x.type) for x in side)})" for side in sides)
    require(kinds[0] == kinds[1], f"one branch gives {first}, and the other {second}")
    room = {
        (position, axis): dims.maximum(dims.ceiling(m, local), dims.ceiling(n, local))
        for position, (x, y) in enumerate(zip(*sides, strict=True))
        for axis, (m, n) in enumerate(zip(x.shape, y.shape, strict=True))
        if not dims.same(m, n)
    }
    require(all(dims.estimate(n) < dims.LARGEST for n in room.values()), f"a branch gives {first}, and one {second}")
    for side in sides if room else ():
        extents = shape_arithmetic.from_sizes([side[position].shape[axis] for position, axis in room])
        for position, x in enumerate(side):
            padding = tuple((0, room.get((position, axis), n) - n) for axis, n in enumerate(x.shape))
            with answered_by(None):
                side[position] = primitives.pad(x, constant(0, x.dtype), padding=padding)
        side.append(extents)
    return list(room)


def while_loop(condition: Callable[..., Any], body: Callable[..., Any], initial: Any) -> Any:
    """`while condition(*state): state = body(*state)`, from `initial`: an array, or a tuple of arrays.

    The body keeps the state's shapes and dtypes. Both functions may use any array around them.
    """
    state = _values(initial)
    carried = [_flag(condition(*map(Array, state))), *state]
    with sizes.within(sizes.body_scope()) as scope:
        parameters = [Value(x.type) for x in carried]
        following = _values(body(*map(Array, parameters[1:])))
        require(len(following) == len(state), f"the loop's body takes {len(state)} arrays and gives {len(following)}")
        again = _flag(condition(*map(Array, following)))
    _require_outer_shapes(following, scope)
    (graph,), captured = _close(parameters, [[*scope.binds, again, *following]], scope)
    return _like(initial, primitives.loop.apply(*carried, *captured, body=graph)[1:])


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], initial: Any, xs: Any, *, reverse: bool = False
) -> tuple[Any, Any]:
    """`for x in xs: carry, y = step(carry, x)`, as one loop. Gives the last carry, and the `y`s stacked in place.

    The carry, `xs` and `y` are each an array, or a tuple of arrays. `xs` is walked along its first axis.
    """
    carry, sequences = _values(initial), _values(xs)
    fits = sequences and all(assume_equal(x.shape[:1], sequences[0].shape[:1]) and x.ndim for x in sequences)
    require(fits, f"scan walks arrays of one length, not {[x.shape for x in sequences]}")
    length = dims.simplest(*(x.shape[0] for x in sequences))

    # The step is traced once, on stand-ins: its results size the stacks, and the loop's body is a copy of it.
    with sizes.within(sizes.body_scope()) as scope:
        before, items = [Value(x.type) for x in carry], [Value(x.type.with_shape(x.shape[1:])) for x in sequences]
        after, y = step(_like(initial, before), _like(xs, items))
    _require_outer_shapes([*_values(after), *_values(y)], scope)
    (graph,), captured = _close([*before, *items], [[*scope.binds, *_values(after), *_values(y)]], scope)
    stacks = [xp.zeros((length, *x.shape), dtype=x.dtype) for x in _values(y)]

    def body(count: Array, *state: Array) -> list[Array]:
        position = (length - 1 - count if reverse else count).value
        current = [primitives.gather(x, position, axis=0) for x in sequences]
        results = replay(graph, [*_values(state[: len(carry)]), *current, *captured], {x: x.dim for x in graph.symbols})
        filled = [
            primitives.scatter(stack.value, item, position, axis=0, mode="update")
            for stack, item in zip(state[len(carry) :], results[len(carry) :], strict=True)
        ]
        return [count + 1, *map(Array, [*results[: len(carry)], *filled])]

    first = (Array(constant(0, dtypes.int64)), *map(Array, carry), *stacks)
    final = _values(while_loop(lambda count, *_: count < length, body, first) if possibly(length > 0) else first)
    return _like(initial, final[1 : 1 + len(carry)]), _like(y, final[1 + len(carry) :])


def _flag(condition: Any) -> Value:
    x = as_array(condition)
    require(x.value.size == 1, f"a condition has one element, not the shape {x.shape}")
    return xp.reshape(xp.astype(x, dtypes.bool_), ()).value


def _values(arrays: Any) -> list[Value]:
    return [as_array(x).value for x in (arrays if isinstance(arrays, tuple | list) else [arrays])]


def _like(pattern: Any, values: Sequence[Value]) -> Any:
    return tuple(map(Array, values)) if isinstance(pattern, tuple | list) else Array(values[0])


def _require_outer_shapes(results: Sequence[Value], scope: sizes.Scope) -> None:
    changing = [x for x in results if scope.symbols & dims.symbols_in(x.shape)]
    require(not changing, "a pass of the loop gives an array whose shape it computes itself")


def _close(parameters: list[Value], bodies: list[list[Value]], scope: sizes.Scope) -> tuple[list[Graph], list[Value]]:
    """Graphs that take the parameters and then every older value that any of the bodies reads, with those values."""
    captured: dict[Value, None] = {}
    seen: set[Value] = set()
    pending = [x for outputs in bodies for x in outputs]
    while pending:
        value = pending.pop()
        if value not in seen and not value.is_constant:
            seen.add(value)
            if value.serial < scope.start:
                captured[value] = None
            elif value.node is not None:
                pending += value.node.inputs
    graphs = []
    for outputs in bodies:
        inputs = tuple(Value(x.type) for x in (*parameters, *captured))
        graphs.append(Graph(inputs, tuple(Graph((*parameters, *captured), tuple(outputs)).inline(inputs))))
    return graphs, list(captured)

"""Branches and loops whose conditions are known only at run time."""

from collections.abc import Callable, Sequence
from typing import Any

from rabbet.frontend import xp
from rabbet.frontend.array import Array, as_array
from rabbet.graph import Graph, TensorType, Value, constant, dtypes, primitives, require


def cond(condition: Any, then: Callable[..., Any], otherwise: Callable[..., Any], *operands: Any) -> Any:
    """`then(*operands) if condition else otherwise(*operands)`.

    Both give an array, or a tuple of arrays, of the same shapes and dtypes. They may use any array around them.
    """
    flag = _flag(condition)
    if flag.is_constant:
        return (then if flag.data else otherwise)(*map(as_array, operands))
    start = _moment()
    results = [branch(*[Array(as_array(x).value) for x in operands]) for branch in (then, otherwise)]
    (first, second), captured = _close([], [_values(result) for result in results], start)
    return _like(results[0], primitives.cond.apply(flag, *captured, then=first, otherwise=second))


def while_loop(condition: Callable[..., Any], body: Callable[..., Any], initial: Any) -> Any:
    """`while condition(*state): state = body(*state)`, from `initial`: an array, or a tuple of arrays.

    The body keeps the state's shapes and dtypes. Both functions may use any array around them.
    """
    state = _values(initial)
    carried = [_flag(condition(*map(Array, state))), *state]
    start = _moment()
    parameters = [Value(x.type) for x in carried]
    following = _values(body(*map(Array, parameters[1:])))
    require(len(following) == len(state), f"the loop's body takes {len(state)} arrays and gives {len(following)}")
    (graph,), captured = _close(parameters, [[_flag(condition(*map(Array, following))), *following]], start)
    return _like(initial, primitives.loop.apply(*carried, *captured, body=graph)[1:])


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], initial: Any, xs: Any, *, reverse: bool = False
) -> tuple[Any, Any]:
    """`for x in xs: carry, y = step(carry, x)`, as one loop. Gives the last carry, and the `y`s stacked in place.

    The carry, `xs` and `y` are each an array, or a tuple of arrays. `xs` is walked along its first axis.
    """
    carry, sequences = _values(initial), _values(xs)
    lengths = {x.shape[:1] for x in sequences}
    require(
        len(lengths) == 1 and () not in lengths, f"scan walks arrays of one length, not {[x.shape for x in sequences]}"
    )
    (length,) = lengths.pop()

    # The step is traced once, on stand-ins: its results size the stacks, and the loop's body is a copy of it.
    start = _moment()
    before, items = [Value(x.type) for x in carry], [Value(x.type.with_shape(x.shape[1:])) for x in sequences]
    after, y = step(_like(initial, before), _like(xs, items))
    (graph,), captured = _close([*before, *items], [[*_values(after), *_values(y)]], start)
    stacks = [xp.zeros((length, *x.shape), dtype=x.dtype) for x in _values(y)]

    def body(count: Array, *state: Array) -> list[Array]:
        position = (length - 1 - count if reverse else count).value
        current = [primitives.gather(x, position, axis=0) for x in sequences]
        results = graph.inline([*_values(state[: len(carry)]), *current, *captured])
        filled = [
            primitives.scatter(stack.value, item, position, axis=0, mode="update")
            for stack, item in zip(state[len(carry) :], results[len(carry) :], strict=True)
        ]
        return [count + 1, *map(Array, [*results[: len(carry)], *filled])]

    first = (Array(constant(0, dtypes.int64)), *map(Array, carry), *stacks)
    final = _values(while_loop(lambda count, *_: count < length, body, first) if length else first)
    return _like(initial, final[1 : 1 + len(carry)]), _like(y, final[1 + len(carry) :])


def _flag(condition: Any) -> Value:
    x = as_array(condition)
    require(x.value.size == 1, f"a condition has one element, not the shape {x.shape}")
    return xp.reshape(xp.astype(x, dtypes.bool_), ()).value


def _values(arrays: Any) -> list[Value]:
    return [as_array(x).value for x in (arrays if isinstance(arrays, tuple | list) else [arrays])]


def _like(pattern: Any, values: Sequence[Value]) -> Any:
    return tuple(map(Array, values)) if isinstance(pattern, tuple | list) else Array(values[0])


def _moment() -> int:
    """A serial number that is above those of all existing values, and below those of all later ones."""
    return Value(TensorType((), dtypes.bool_)).serial


def _close(parameters: list[Value], bodies: list[list[Value]], start: int) -> tuple[list[Graph], list[Value]]:
    """Graphs that take the parameters and then every older value that any of the bodies reads, with those values."""
    captured: dict[Value, None] = {}
    seen: set[Value] = set()
    pending = [x for outputs in bodies for x in outputs]
    while pending:
        value = pending.pop()
        if value not in seen and not value.is_constant:
            seen.add(value)
            if value.serial < start:
                captured[value] = None
            elif value.node is not None:
                pending += value.node.inputs
    graphs = []
    for outputs in bodies:
        inputs = tuple(Value(x.type) for x in (*parameters, *captured))
        graphs.append(Graph(inputs, tuple(Graph((*parameters, *captured), tuple(outputs)).inline(inputs))))
    return graphs, list(captured)

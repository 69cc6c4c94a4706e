"""Variables, branches and loops.

A branch or a loop stays one, with the variables carried through it, unless its shapes change or depend on values
inside it. Then its condition is revealed, and only the path that is taken is built.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.sizes import concrete
from rabbet.frontend.tflite.table import Call, operator
from rabbet.frontend.tflite.variables import variable_name
from rabbet.graph import ModelError, UnsupportedError, dtypes, require

_MAX_UNROLLED = 4096


@operator("CALL_ONCE")
def call_once(call: Call) -> list[Array]:
    """It has run when the file was loaded, and given the initial state."""
    return []


@operator("VAR_HANDLE")
def var_handle(call: Call) -> Array:
    call.variables.handles.append(variable_name(call.options))
    return xp.asarray(len(call.variables.handles) - 1, dtype=dtypes.int32)


@operator("READ_VARIABLE", moves=True)
def read_variable(call: Call, handle: Array) -> Array:
    name = call.variables.handles[int(handle)]
    require(name in call.variables.state, f"nothing assigns to variable {name!r}")
    return call.variables.state[name]


@operator("ASSIGN_VARIABLE", moves=True)
def assign_variable(call: Call, handle: Array, x: Array) -> list[Array]:
    call.variables.assign(call.variables.handles[int(handle)], x)
    return []


@operator("STABLEHLO_COMPOSITE", moves=True)
def composite(call: Call, *operands: Array) -> list[Array]:
    return call.invoke(call.options.decomposition_subgraph_index, operands)


@operator("IF", moves=True)
def if_(call: Call, condition: Array, *operands: Array) -> Sequence[Array]:
    branches = call.options.then_subgraph_index, call.options.else_subgraph_index
    return _branch(call, branches, xp.astype(~xp.astype(condition, dtypes.bool_), dtypes.int32), operands)


@operator("STABLEHLO_CASE", moves=True)
def case(call: Call, index: Array, *operands: Array) -> Sequence[Array]:
    """An index that is out of range picks the last branch."""
    branches = call.options.branch_subgraph_indices
    return _branch(call, branches, xp.where(index < 0, len(branches), index), operands)


def _branch(call: Call, branches: Sequence[int], choice: Array, operands: Sequence[Array]) -> Sequence[Array]:
    """The outputs of the subgraph at the position `choice`, or of the last if there are not so many."""
    state = tuple(call.variables.state.values())
    arms = [partial(_with_state, call, index, operands, state) for index in branches]

    def among(first: int, last: int) -> Any:
        if first >= last:
            return arms[first]()
        middle = (first + last) // 2
        return nn.cond(choice <= middle, partial(among, first, middle), partial(among, middle + 1, last))

    try:
        return _keep_state(call, among(0, len(arms) - 1))
    except (ModelError, UnsupportedError):
        return _keep_state(call, arms[concrete(xp.minimum(choice, len(arms) - 1)).item()]())


@operator("WHILE", moves=True)
def while_(call: Call, *operands: Array) -> Sequence[Array]:
    start = (*operands, *call.variables.state.values())
    # A handle has to stay a constant, so it is not carried.
    handles = {position: x for position, x in enumerate(operands) if call.input(position).type == "RESOURCE"}

    def step(subgraph: int, *carried: Array) -> tuple[Array, ...]:
        values = [handles.get(position, x) for position, x in enumerate(carried[: len(operands)])]
        return _with_state(call, subgraph, values, carried[len(operands) :])

    def again(*carried: Array) -> Array:
        return step(call.options.cond_subgraph_index, *carried)[0]

    body = partial(step, call.options.body_subgraph_index)
    try:
        final = nn.while_loop(again, body, start)
    except (ModelError, UnsupportedError):
        final, rounds = start, 0
        while concrete(again(*final)).item():
            final, rounds = body(*final), rounds + 1
            if rounds > _MAX_UNROLLED:
                raise UnsupportedError(f"its shapes change, and it runs more than {_MAX_UNROLLED} times") from None
    return [handles.get(position, x) for position, x in enumerate(_keep_state(call, final))]


def _with_state(call: Call, subgraph: int, operands: Sequence[Array], state: Sequence[Array]) -> tuple[Array, ...]:
    """A subgraph as a pure function: it starts from this state, and gives the next after its outputs."""
    _keep_state(call, state)
    return (*call.invoke(subgraph, operands), *call.variables.state.values())


def _keep_state(call: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    """Take the last arrays as the state, and give those before them."""
    count = len(arrays) - len(call.variables.state)
    call.variables.state = dict(zip(call.variables.state, arrays[count:], strict=True))
    return arrays[:count]

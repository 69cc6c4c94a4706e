"""Variables, branches and loops.

A branch or a loop stays one, with the variables carried through it, unless its shapes change or depend on values
inside it. Then its condition is revealed, and only the path that is taken is built.
"""

from collections.abc import Sequence
from functools import partial

from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.stages import concrete, holding
from rabbet.frontend.tflite.model import Options
from rabbet.frontend.tflite.table import Call, operator
from rabbet.graph import ModelError, UnsupportedError, dtypes, require

_MAX_UNROLLED = 4096


def variable_name(options: Options) -> str:
    return "/".join(filter(None, (options.container, options.shared_name)))


@operator("CALL_ONCE")
def call_once(call: Call) -> list[Array]:
    """It has run when the file was loaded, and given the initial state."""
    return []


@operator("VAR_HANDLE")
def var_handle(call: Call) -> Array:
    call.builder.handles.append(variable_name(call.options))
    return xp.asarray(len(call.builder.handles) - 1, dtype=dtypes.int32)


@operator("READ_VARIABLE", moves=True)
def read_variable(call: Call, handle: Array) -> Array:
    name = call.builder.handles[int(handle)]
    require(name in call.builder.state, f"nothing assigns to variable {name!r}")
    return call.builder.state[name]


@operator("ASSIGN_VARIABLE", moves=True)
def assign_variable(call: Call, handle: Array, x: Array) -> list[Array]:
    call.builder.assign(call.builder.handles[int(handle)], x)
    return []


@operator("STABLEHLO_COMPOSITE", moves=True)
def composite(call: Call, *operands: Array) -> list[Array]:
    return call.builder.call(call.options.decomposition_subgraph_index, operands)


@operator("IF", moves=True)
def if_(call: Call, condition: Array, *operands: Array) -> Sequence[Array]:
    branches = call.options.then_subgraph_index, call.options.else_subgraph_index
    state = tuple(call.builder.state.values())
    try:
        results = nn.cond(condition, *(partial(_with_state, call, index, operands, state) for index in branches))
        return _keep_state(call, results)
    except (ModelError, UnsupportedError):
        return _keep_state(call, _with_state(call, branches[not concrete(condition).item()], operands, state))


@operator("WHILE", moves=True)
def while_(call: Call, *operands: Array) -> Sequence[Array]:
    start = (*operands, *call.builder.state.values())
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
        with holding(lambda: final):
            while concrete(again(*final)).item():
                final, rounds = body(*final), rounds + 1
                if rounds > _MAX_UNROLLED:
                    raise UnsupportedError(f"its shapes change, and it runs more than {_MAX_UNROLLED} times") from None
    return [handles.get(position, x) for position, x in enumerate(_keep_state(call, final))]


def _with_state(call: Call, subgraph: int, operands: Sequence[Array], state: Sequence[Array]) -> tuple[Array, ...]:
    """A subgraph as a pure function: it starts from this state, and gives the next after its outputs."""
    _keep_state(call, state)
    return (*call.builder.call(subgraph, operands), *call.builder.state.values())


def _keep_state(call: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    """Take the last arrays as the state, and give those before them."""
    count = len(arrays) - len(call.builder.state)
    call.builder.state = dict(zip(call.builder.state, arrays[count:], strict=True))
    return arrays[:count]

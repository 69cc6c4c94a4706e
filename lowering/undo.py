"""What lets a large state variable be updated in place: the rows that a call overwrites, to put back if it fails."""

from functools import reduce
from math import prod

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.graph import Program, Role, Value, dims, origin
from rabbet.graph import primitives as p

# Less is copied in about the time that saving takes.
_LEAST_BYTES, _SMALL_PART = 64 << 10, 8


def add_undo(program: Program) -> Program:
    """For each variable whose next value is a scatter of a few rows into it: those rows, and their places.

    With the variable seen as `[before, rows, after]`, they are `[before, count, after]` and `[count]`.
    """
    variables = {
        name: x for (role, name), x in zip(program.reads, program.graph.inputs, strict=True) if role is Role.STATE
    }
    saved: list[tuple[str, Value]] = []
    places: list[tuple[str, Value]] = []
    for name, value in program.results(Role.STATE):
        if (scatter := value.made_by(p.scatter)) is None or scatter.inputs[0] is not variables[name]:
            continue
        (x, updates, *indices), axis = scatter.inputs, scatter.attrs.axis
        if x.type.nbytes < _LEAST_BYTES or dims.estimate(updates.size) * _SMALL_PART > x.size:
            continue
        with origin(scatter.layers):
            extents = x.shape[axis:][: len(indices)]
            flat = reduce(
                lambda total, pair: total * pair[1] + Array(pair[0]), zip(indices, extents, strict=True), xp.asarray(0)
            )
            flat = xp.reshape(flat, flat.size)
            rows = xp.reshape(Array(x), (prod(x.shape[:axis]), prod(extents), prod(x.shape[axis + len(indices) :])))
            saved.append((name, p.gather(rows.value, flat.value, axis=1)))
            places.append((name, flat.value))
    return program.with_results(Role.SAVED, saved).with_results(Role.PLACES, places)

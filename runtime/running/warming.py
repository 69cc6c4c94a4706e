"""Compiling ahead of the calls, for shapes or for ranges of them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from math import prod
from typing import Any

import numpy as np

from rabbet.frontend.guards import NeedsValues
from rabbet.frontend.specializing import Request
from rabbet.graph import InputError
from rabbet.lowering.plan import HOST, Plan
from rabbet.runtime.compiling.plan_cache import MOST_PLANS, Types
from rabbet.runtime.memory.arrays import checked_type, type_of
from rabbet.runtime.running.context import Arrays, Context
from rabbet.runtime.running.frame import Frame


def warm(context: Context, entry: Arrays) -> None:
    if not isinstance(entry, Mapping):
        raise InputError(f"warm takes dicts of shapes by input name, not {type(entry).__name__}")
    network = context.plans.network
    labels = {n for spec in network.inputs for n in spec.shape or () if isinstance(n, str)}
    named = {name: x for name, x in entry.items() if name in labels and name not in context.plans.dtypes}
    shapes = {x.name: x.shape for x in network.inputs if named and x.shape is not None and x.name not in entry}
    shapes |= {name: tuple(x) for name, x in entry.items() if isinstance(x, tuple | list)}
    examples = context.adopt({name: x for name, x in entry.items() if name not in shapes and name not in named})
    # One range on one axis of several shapes is one dimension, as in the ids and the mask of a text.
    keys: dict[str, list[tuple[Any, Any]]] = {
        name: [(n, named[n]) if isinstance(n, str) and n in named else (axis, n) for axis, n in enumerate(shape)]
        for name, shape in shapes.items()
    }
    ranges = list(dict.fromkeys(key for shape in keys.values() for key in shape if isinstance(key[1], range)))
    if not all(allowed for _, allowed in ranges):
        raise InputError("warm was given an empty range")

    def plan_for(sizes: tuple[int, ...]) -> Plan | None:
        chosen = dict(zip(ranges, sizes, strict=True))
        types = {name: type_of(x) for name, x in examples.items()}
        for name, shape in keys.items():
            dtype = context.plans.dtypes.get(name)
            types[name] = checked_type(
                [chosen.get(key, key[1]) for key in shape], "float32" if dtype is None else dtype
            )
        return _prepare(context, types, examples, is_one_of_many)

    if is_one_of_many := any(len(allowed) > 1 for _, allowed in ranges):
        context.plans.fixed.expect_many()
    largest = plan_for(tuple(allowed[-1] for _, allowed in ranges))
    others = _others([allowed for _, allowed in ranges], largest is not None and largest.domain.is_open)
    for plan in dict.fromkeys([largest, *map(plan_for, others)]):
        if plan is not None and plan.domain.is_open and plan.arenas.keys() != {HOST}:
            # Assembling its steps has the device load every version of their kernels.
            with context.lock:
                Frame(plan, context.workspace, {}, ())


def _others(ranges: list[range], is_open: bool) -> Iterator[tuple[int, ...]]:
    """Guards mostly set apart the smallest sizes, so those and the largest stand for all where sizes are open."""
    if is_open:
        return product(*({*allowed[:2], allowed[-1]} for allowed in ranges))
    if (count := prod(map(len, ranges))) > MOST_PLANS:
        raise InputError(f"this model needs a plan for each of these {count:,} shapes, and keeps at most {MOST_PLANS}")
    return product(*ranges)


def _prepare(context: Context, types: Types, examples: Mapping[str, Any], is_one_of_many: bool) -> Plan | None:
    """None if the plan depends on the values of an input that has no example."""
    handles = {**context.handles, **examples}

    def values(name: str) -> np.ndarray:
        if name not in handles:
            raise NeedsValues(f"warm has no example of {name!r}")
        return context.workspace.to_host(handles[name])

    with context.lock, suppress(NeedsValues):
        if not is_one_of_many:
            context.plans.specialize(context.plans.checked(types))
        plan = context.plans.find(Request(context.plans.checked(types), is_one_of_many, values))
        for name in plan.backends:
            context.workspace.backends[name].start()
        return plan
    return None

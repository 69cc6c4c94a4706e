"""What a user may say of a network's open dimensions: that one has a fixed size, or stays within a range."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from numbers import Integral
from typing import Any

from rabbet.frontend.network import Network
from rabbet.graph import InputError, Spec, dims, fingerprint
from rabbet.graph.dims import Symbol

_LENGTHS = re.compile("seq|len|time|frame|token|step|sample", re.IGNORECASE)
_PAST = re.compile("past|cache", re.IGNORECASE)
"""A decoder's cache, which is empty in the first call."""


def with_shapes(network: Network, shapes: Mapping[str, Any]) -> Network:
    """A copy of a network, with what `shapes` says.

    Its keys name dimensions, each with a size or a range, or inputs, each with a shape. In such a shape, an extent is a
    size, a range, a dimension's name, or None for any size.
    """
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes takes a dict by the names of dimensions or inputs, not {type(shapes).__name__}")
    if not shapes:
        return network
    result = copy(network)
    ranges = {name: _range(name, x) for name, x in shapes.items() if not isinstance(x, tuple | list)}
    declared = {spec.name: spec for spec in (*network.inputs, *network.overridable)} | network.declared
    for name, shape in shapes.items():
        if name not in ranges:
            network.check_name(name)
            declared[name] = _narrowed(declared.get(name, Spec(name)), shape, ranges)
    named = {n for spec in declared.values() for n in spec.shape or () if isinstance(n, str)}
    if unknown := [name for name in ranges if name not in named]:
        listing = ", ".join(map(repr, sorted(named))) or "none; give an input's shape, as in {'x': ('batch', 3)}"
        raise InputError(f"shapes names {unknown[0]!r}, and the network has no such open dimension; it has {listing}")

    def fixed(spec: Spec) -> Spec:
        sizes = {name: allowed[0] for name, allowed in ranges.items() if len(allowed) == 1}
        return replace(
            spec, shape=spec.shape and tuple(sizes.get(n, n) if isinstance(n, str) else n for n in spec.shape)
        )

    result.declared = {name: fixed(spec) for name, spec in declared.items()}
    result.inputs = tuple(result.declared[spec.name] for spec in network.inputs)
    result.outputs = tuple(map(fixed, network.outputs))
    result.ranges = {**network.ranges, **ranges}
    result.key = network.key and fingerprint(network.key, result.declared, result.ranges)
    return result


def resized(network: Network, shapes: Mapping[str, Sequence[int | str | None] | None]) -> Network:
    """A copy of a network, some of whose inputs have other shapes. Those of its outputs are then unknown."""
    result, specs = copy(network), {spec.name: spec for spec in (*network.inputs, *network.overridable)}
    changed = {}
    for name, shape in shapes.items():
        network.check_name(name)
        extents = None if shape is None else tuple(_extent(name, n) for n in shape)
        changed[name] = replace(specs.get(name, Spec(name)), shape=extents)
    result.declared = network.declared | changed
    result.inputs = tuple(changed.get(spec.name, spec) for spec in network.inputs)
    result.outputs = tuple(replace(spec, shape=None) for spec in network.outputs)
    result.key = network.key and fingerprint(network.key, "resized", changed)
    return result


def _extent(name: str, given: Any) -> int | str | None:
    if given is None or isinstance(given, str):
        return given
    if not isinstance(given, Integral) or int(given) < 0:
        raise InputError(f"input {name!r} cannot have the extent {given!r}; it takes a size, a name or None")
    return int(given)


def symbol_for(spec: Spec, axis: int, allowed: range | None) -> Symbol:
    """The symbol of an input's extent. What is typical of it follows from names and its place, never from a call.

    A plan for extents from 1 is simpler, so 0 has a plan of its own, unless a range or a name says that it will come.
    """
    assert spec.shape is not None
    name, rank = str(spec.shape[axis] or ""), len(spec.shape)
    is_past = _PAST.search(name) or (axis > 0 and _PAST.search(spec.name))
    low, high = (0 if is_past else 1, dims.LARGEST) if allowed is None else (allowed[0], min(allowed[-1], dims.LARGEST))
    is_batch = "batch" in name.lower() or (axis == 0 and rank > 1 and not _LENGTHS.search(name))
    return Symbol(name, low, high, min(max(1 if is_batch else 128 if rank < 4 else 256, low), high))


def _range(name: str, given: Any) -> range:
    allowed = (
        range(int(given), int(given) + 1) if isinstance(given, Integral) and not isinstance(given, bool) else given
    )
    if not (isinstance(allowed, range) and allowed and allowed.start >= 0 and allowed.step > 0):
        raise InputError(
            f"shapes gives {name!r} {given!r}; it takes a size, a rising range of sizes, or an input's shape"
        )
    return allowed


def _narrowed(spec: Spec, shape: Any, ranges: dict[str, range]) -> Spec:
    """An input with a shape that the user gave. A range in it names a dimension of its own, which `ranges` gains."""
    before = (None,) * len(shape) if spec.shape is None else spec.shape
    if len(before) != len(shape):
        raise InputError(f"input {spec.name!r} cannot have the shape {shape}: the model takes {spec}")
    extents: list[int | str | None] = []
    for axis, (old, new) in enumerate(zip(before, shape, strict=True)):
        allowed = None if new is None or isinstance(new, str) else _range(spec.name, new)
        if isinstance(old, int) and allowed is not None and old not in allowed:
            raise InputError(f"input {spec.name!r} cannot have the shape {shape}: the model takes {spec}")
        if isinstance(old, int) or new is None:
            new = old
        elif allowed is not None and len(allowed) > 1:
            ranges[new := f"{spec.name}.shape[{axis}]"] = allowed
        elif allowed is not None:
            new = allowed[0]
        extents.append(new)
    return replace(spec, shape=tuple(extents))

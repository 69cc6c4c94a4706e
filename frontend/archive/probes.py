"""The calls that a network is traced for when it is saved. They are only sizes: no array is made."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from rabbet.frontend.network import Network
from rabbet.frontend.shapes import symbol_for
from rabbet.graph import Program, Shape, TensorType, dims
from rabbet.graph.conditions import Guard, Relation
from rabbet.graph.dims import Symbol

Place: TypeAlias = tuple[str, int] | str
"""An input and one of its axes, or the name of a computed size."""

# A recipe may take only some sizes. These are tried in turn, for batches and for other dimensions.
_GUESSES = (((2, 3, 5, 7), (64, 96, 128, 160, 192)), ((2,), (64,)), ((2,), (256,)), ((1,), (64,)), ((1,), (8,)))
_OFFSETS = sorted(range(-32, 33), key=abs)
_LARGEST = 2**17


@dataclass(frozen=True)
class Probe:
    """A size for each open axis of the inputs, and for the computed sizes that a recipe has asked about."""

    network: Network = field(compare=False)
    sizes: Mapping[Place, int]

    @property
    def types(self) -> dict[str, TensorType]:
        return {
            name: TensorType(
                tuple(n if isinstance(n, int) else self.sizes[name, axis] for axis, n in enumerate(spec.shape or ())),
                np.dtype(spec.dtype),
            )
            for name, spec in self.network.declared.items()
        }

    @property
    def known(self) -> dict[str, int]:
        return {place: n for place, n in self.sizes.items() if isinstance(place, str)}

    def moved(self, places: Sequence[Place], size: int) -> "Probe":
        return replace(self, sizes={**self.sizes, **dict.fromkeys(places, size)})

    def fits(self, extents: Mapping[str, Shape], guards: Sequence[Guard]) -> bool:
        """Whether it is one of the calls that a program is right for."""
        pairs = (pair for name, x in self.types.items() for pair in zip(extents[name], x.shape, strict=True))
        is_within = all(dims.lower_bound(extent) <= n <= dims.upper_bound(extent) for extent, n in pairs)
        return is_within and all(self._holds(guard, extents) is not False for guard in guards)

    def edges(self, program: Program) -> Iterator["Probe"]:
        """Like it, with a dimension at 1 or at 0, or with all at 1. The program shows which axes have to be equal."""
        shapes = {name: x.shape for name, x in zip(program.extents, program.graph.inputs, strict=False)}
        extents = {place: shapes[place[0]][place[1]] for place in self.sizes if not isinstance(place, str)}
        axes = list(extents)
        groups = [[x for x in axes if dims.same(extents[x], extents[place])] for place in axes]
        groups += _dimensions(self.network).values()
        unnamed = [[x] for label, group in _dimensions(self.network).items() for x in group if isinstance(label, int)]
        yield from (self.moved(places, size) for size in (1, 0) for places in groups)
        yield from (self.moved(places, 1) for places in (axes, *unnamed))

    def against(self, guard: Guard, extents: Mapping[str, Shape]) -> Iterator["Probe"]:
        """For each symbol of a guard that holds, a probe nearby in which that symbol makes it fail."""
        places, gap = self._places(guard, extents), guard.condition.gap
        values = {symbol: self.sizes[place] for symbol, place in places.items()}
        for symbol, place in reversed(places.items()) if len(places) == len(dims.symbols_in([gap])) else ():
            here, further = (dims.substitute(gap, values | {symbol: values[symbol] + step}) for step in (0, 64))
            root = values[symbol] - (here * 64 // (further - here) if further != here else 0)
            constants = [k + step for k in _numbers_in(gap) for step in (0, 1, -1)]
            # An extent that is unequal only because it is 1 or 0 is among the edges.
            least = 2 if guard.condition.relation is Relation.ZERO and not isinstance(place, str) else 0
            alike = [x for x, n in self.sizes.items() if n == values[symbol] and type(x) is type(place)]
            sizes = [n for n in (*(root + k for k in _OFFSETS), *constants, 1) if least <= n <= _LARGEST]
            tries = (self.moved(together, n) for together in (alike, [place]) for n in sizes)
            if found := next((x for x in tries if x._holds(guard, extents) is False), None):
                yield found

    def _places(self, guard: Guard, extents: Mapping[str, Shape]) -> dict[Symbol, Place]:
        """Those of a guard's symbols that have a size here."""
        symbols = dims.symbols_in([guard.condition.gap])
        axes = {dims.sole_atom(n): (name, axis) for name, shape in extents.items() for axis, n in enumerate(shape)}
        by_name: dict[str, Place] = {x.name: place for x, place in axes.items() if isinstance(x, Symbol)}
        found = {x: by_name.get(x.name, x.name) for x in sorted(symbols, key=lambda x: x.name)}
        return {symbol: place for symbol, place in found.items() if place in self.sizes}

    def _holds(self, guard: Guard, extents: Mapping[str, Shape]) -> bool | None:
        values = {symbol: self.sizes[place] for symbol, place in self._places(guard, extents).items()}
        return dims.holds(guard.condition, values) if dims.symbols_in([guard.condition.gap]) <= values.keys() else None


def guesses(network: Network) -> Iterator[Probe]:
    """Ordinary calls, in which the axes of one dimension are equal."""
    for batches, others in _GUESSES:
        probe = Probe(network, {})
        for number, (label, places) in enumerate(_dimensions(network).items()):
            name, axis = places[0]
            choices = batches if symbol_for(network.declared[name], axis, None).typical == 1 else others
            wanted, allowed = choices[number % len(choices)], network.ranges.get(str(label))
            if allowed:
                wanted = allowed[min(len(allowed) - 1, max(1, (wanted - allowed.start) // allowed.step))]
            probe = probe.moved(places, wanted)
        yield probe


def _dimensions(network: Network) -> dict[int | str, list[tuple[str, int]]]:
    """The open axes of the inputs, by their name; or for those without one, by their position."""
    found: dict[int | str, list[tuple[str, int]]] = {}
    for name, spec in network.declared.items():
        for axis, label in enumerate(spec.shape or ()):
            if not isinstance(label, int):
                found.setdefault(axis if label is None else label, []).append((name, axis))
    return found


def _numbers_in(size: int) -> Iterator[int]:
    """The magnitudes of the constants in a size, which is where a minimum or a maximum turns."""
    for monomial, factor in dims.terms_of(size):
        yield abs(factor)
        for atom in monomial:
            yield from () if isinstance(atom, Symbol) else (k for x in dims.operands(atom) for k in _numbers_in(x))

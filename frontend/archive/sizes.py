"""Open sizes in a manifest: a table of symbols and of arithmetic on them, to whose rows `{"size": n}` refers."""

from collections.abc import Callable
from math import prod
from typing import Any

from rabbet.frontend.archive import fields
from rabbet.graph import dims, require
from rabbet.graph.dims import Quotient, Symbol

_MOST_ROWS = 100_000


def _quotient(x: int, y: int) -> int:
    return dims.divide(x, dims.maximum(y, 0))


def _product(*sizes: int) -> int:
    return prod(sizes)


_ARITHMETIC: dict[str, Callable[..., int]] = {
    "add": lambda *sizes: dims.total(sizes),
    "multiply": _product,
    "divide": _quotient,
    "min": dims.minimum,
    "max": dims.maximum,
}


class SizeWriter:
    def __init__(self) -> None:
        self.rows: list[list[Any]] = []
        self._numbers: dict[int, int] = {}

    def reference(self, size: int) -> Any:
        if not dims.is_open(size):
            return int(size)
        if size not in self._numbers:
            self.rows.append(self._row(size))
            self._numbers[size] = len(self.rows) - 1
        return {"size": self._numbers[size]}

    def _row(self, size: int) -> list[Any]:
        atom, terms = dims.sole_atom(size), dims.terms_of(size)
        if isinstance(atom, Symbol):
            return ["symbol", atom.name, atom.low, self.reference(atom.high)]
        if atom is not None:
            name = "divide" if isinstance(atom, Quotient) else "max" if atom.is_max else "min"
            return [name, *map(self.reference, dims.operands(atom))]
        factors = [[factor, *(x.dim for x in atoms)] for atoms, factor in terms]
        if len(factors) == 1:
            return ["multiply", *map(self.reference, factors[0])]
        return ["add", *(self.reference(prod(term)) for term in factors)]


class SizeReader:
    def __init__(self, rows: list[list[Any]]) -> None:
        require(len(rows) <= _MOST_ROWS, f"it has over {_MOST_ROWS:,} open sizes")
        self._sizes: list[int] = []
        for name, *operands in map(self.resolved, rows):
            if name == "symbol":
                label, low, high = operands
                require(fields.integer(low) <= dims.upper_bound(fields.size(high)), "a symbol has an empty range")
                self._sizes.append(Symbol(fields.text(label), low, high).dim)
            else:
                self._sizes.append(_ARITHMETIC[fields.one_of(*_ARITHMETIC)(name)](*fields.sizes(operands)))

    def resolved(self, data: Any) -> Any:
        """A number or nested lists of them, with the sizes in place of the references."""
        if type(data) is list:
            return list(map(self.resolved, data))
        return self._sizes[fields.natural(data["size"])] if type(data) is dict and "size" in data else data

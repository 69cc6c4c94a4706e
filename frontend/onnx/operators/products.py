"""Matrix products and contractions."""

from collections import Counter
from math import prod
from typing import NamedTuple

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.nn.activations import widen
from rabbet.frontend.onnx.registry import operator
from rabbet.frontend.xp.operands import index_grid
from rabbet.graph import require
from rabbet.graph.conditions import assume_equal

operator("MatMul")(xp.matmul)


@operator("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Array:
    y = (a.mT if transA else a) @ (b.mT if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        y = y + (c if beta == 1 else c * beta)
    return xp.astype(y, a.dtype)


@operator("Det")
def determinant(x: Array) -> Array:
    return xp.astype(xp.linalg.det(widen(x)), x.dtype)


class _Term(NamedTuple):
    """An operand of Einsum, with a label for each axis. The axes under an ellipsis are labelled with numbers."""

    array: Array
    labels: list[str]

    def arranged(self, labels: list[str]) -> Array:
        return xp.permute_dims(self.array, [self.labels.index(label) for label in labels])

    def summed(self, kept: set[str]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Term(xp.sum(self.array, axis=axes, dtype=self.array.dtype), [x for x in self.labels if x in kept])


@operator("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    """Contracts from left to right, each pair by one matrix product."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_Term(x, _labels(text, x.ndim)) for x, text in zip(operands, left.split(","), strict=True)]
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    hidden = sum(label.isdigit() for label in counts) if "..." in right else 0
    wanted = _labels(right, len(right.replace("...", "")) + hidden)
    require(len(set(wanted)) == len(wanted) and counts.keys() >= set(wanted), f"{equation!r} has a bad result")
    result, *rest = map(_diagonal, terms)
    while rest:
        term, *rest = rest
        result = _contract(result, term, {*wanted, *(label for later in rest for label in later.labels)})
    return result.summed(set(wanted)).arranged(wanted)


def _labels(text: str, rank: int) -> list[str]:
    before, ellipsis, after = text.partition("...")
    hidden = rank - len(before + after)
    fits = all(map(str.isalpha, before + after)) and (hidden >= 0 if ellipsis else hidden == 0)
    require(fits, f"{text!r} does not label {rank} axes")
    return [*before, *map(str, reversed(range(hidden))), *after]


def _diagonal(term: _Term) -> _Term:
    """The term with each label once."""
    extents = dict(zip(term.labels, term.array.shape, strict=True))
    if len(extents) == len(term.labels):
        return term
    require(
        assume_equal(term.array.shape, tuple(extents[x] for x in term.labels)), "axes with one label differ in size"
    )
    grid = dict(zip(extents, index_grid(tuple(extents.values())), strict=True))
    return _Term(term.array[*map(grid.get, term.labels)], list(extents))


def _contract(x: _Term, y: _Term, kept: set[str]) -> _Term:
    x, y = x.summed(kept | set(y.labels)), y.summed(kept | set(x.labels))
    batch = [label for label in x.labels if label in y.labels and label in kept]
    inner = [label for label in x.labels if label not in kept]
    rows = [label for label in x.labels if label not in y.labels]
    columns = [label for label in y.labels if label not in x.labels]
    summed = xp.broadcast_shapes(*[[term.array.shape[term.labels.index(label)] for label in inner] for term in (x, y)])

    def matrices(term: _Term, free: list[str]) -> tuple[Array, tuple[int, ...]]:
        array = term.arranged(batch + free + inner)
        outer = array.shape[: len(batch) + len(free)]
        extents = outer[len(batch) :]
        array = xp.broadcast_to(array, outer + summed)
        return xp.reshape(array, (*outer[: len(batch)], prod(extents), prod(summed))), extents

    (a, heights), (b, widths) = matrices(x, rows), matrices(y, columns)
    product = a @ b.mT
    return _Term(xp.reshape(product, product.shape[:-2] + heights + widths), batch + rows + columns)

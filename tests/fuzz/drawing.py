"""Drawing the parts of a random graph: shapes, data, and operands from among the tensors made so far."""

from dataclasses import dataclass
from random import Random

import numpy as np

from rabbet import xp
from rabbet.frontend.array import Array
from rabbet.graph import Graph, Kind, TensorType, Value, constant, dims, dtypes

FLOATS = ("float32",) * 6 + ("float16", "float64")
INTEGERS = ("int8", "uint8", "int16", "int32", "int32", "int64", "uint32")
NUMBERS = FLOATS + INTEGERS[::2]
ANY = (*NUMBERS, "bool")

_EXTENTS = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 16, 17, 33)
_LARGEST = 6000
_NEVER_ROUND = {"abs", "negative", "maximum", "minimum", "where", "floor", "ceil", "round", "trunc", "sign", "relu"}


def rounds(node):
    """Whether backends may differ in the last bits of what this node gives."""
    is_exact = node.op.kind is Kind.INDEX or node.op.name in _NEVER_ROUND or node.attrs.get("reducer") in ("max", "min")
    return not is_exact and any(dtypes.is_float(x.dtype) for x in node.outputs)


@dataclass(frozen=True, eq=False)
class Case:
    graph: Graph
    inputs: tuple[np.ndarray, ...]


class Draw(Random):
    """A graph under construction, which is evaluated as it grows."""

    def __init__(self, seed):
        super().__init__(seed)
        self.numpy = np.random.default_rng(seed)
        self.has_empty, self.has_special = self.chance(0.15), self.chance(0.3)
        self.data, self.inexact, self.tensors = {}, set(), []

    def chance(self, share=0.5):
        return self.random() < share

    def now(self, size):
        """A size as a number."""
        return size

    def extent(self):
        return 0 if self.has_empty and self.chance(0.1) else self.choice(_EXTENTS)

    def shape(self, rank):
        while np.prod(shape := tuple(self.extent() for _ in range(rank))) > _LARGEST // 3:
            pass
        return shape

    def axis(self, x):
        return self.randrange(x.ndim)

    def axes(self, x):
        return tuple(self.sample(range(x.ndim), self.randint(1, x.ndim)))

    def elements(self, shape, dtype, special=False):
        dtype = np.dtype(dtype)
        if dtype.kind == "b":
            return np.asarray(self.numpy.random(shape) < 0.5)
        if dtype.kind in "iu":
            low, high = dtypes.extremes(dtype)
            low, high = (low, high) if self.chance(0.3) else (max(low, -9), 9)
            return np.asarray(self.numpy.integers(low, high, shape, dtype, endpoint=True))
        data = np.asarray(self.numpy.standard_normal(shape))
        data = np.round(data * 4) / 2 if self.chance(0.2) else data  # Ties, zeros and repeats.
        if special:
            odd = self.numpy.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], shape)
            data = np.where(self.numpy.random(shape) < 2 / max(np.size(data), 6), odd, data)
        return np.asarray(data, dtype)

    def input(self, data):
        value = Value(TensorType(data.shape, data.dtype))
        self.data[value] = data
        return Array(value)

    def constant(self, data):
        """Half of them are deferred, as a model file's weights are."""
        value = constant(data)
        value.is_weight = value.size > 1 and self.chance()
        return Array(value)

    def weights(self, shape, dtype):
        """Finite, and scaled so that sums keep their size."""
        data = self.elements(shape, dtype)
        data = np.asarray(data / max(np.prod(shape[:-1]), 1) ** 0.5, dtype) if data.dtype.kind == "f" else data
        return self.constant(data) if self.chance(0.85) else self.input(data)

    def fresh(self, shape, dtype):
        return self.input(self.elements(shape, dtype, self.has_special))

    def tensor(self, names=ANY, ranks=(1, 2, 3, 4), *, exact=False, filled=False):
        """Usually a recent tensor, cast and reshaped if need be. Only `exact` ones may feed a jump, such as `floor`."""
        pool = [x for x in self.tensors if not (exact and x in self.inexact) and (x.size or not filled)]
        if not pool or self.chance(0.1):
            while 0 in (shape := self.shape(self.choice(ranks))) and filled:
                pass
            self.tensors.append(self.fresh(shape, self.choice(names)).value)
            return Array(self.tensors[-1])
        x = Array(pool[-1] if self.chance(0.65) else self.choice(pool))
        if x.dtype.name not in names:
            dtype = np.dtype(self.choice(names))
            if x.value in self.inexact and dtype.kind != "f":
                return self.tensor(names, ranks, exact=True, filled=filled)
            x = xp.astype(x, dtype)
        return x if x.ndim in ranks else xp.reshape(x, self.factors(x.size, max(1, self.choice(ranks))))

    def factors(self, size, rank):
        shape = []
        for _ in range(rank - 1):
            shape.append(self.choice([n for n in _EXTENTS if size % n == 0]))
            size //= shape[-1]
        return tuple(self.sample([*shape, size], rank))

    def partner(self, x, *, exact=False):
        """A second operand that broadcasts to `x`: an earlier tensor, an input or a constant."""
        fitting = [
            y for y in self.tensors if y.dtype == x.dtype and y.ndim == x.ndim and not (exact and y in self.inexact)
        ]
        fitting = [y for y in fitting if all(m in (1, n) for m, n in zip(y.shape, x.shape, strict=True))]
        if fitting and self.chance():
            return Array(self.choice(fitting))
        shape = self.choice([(), x.shape[-1:], x.shape, tuple(n if self.chance() else 1 for n in x.shape)])
        if self.chance(0.3) or dims.is_open(*shape):
            return self.fresh(shape, x.dtype)
        return self.constant(self.elements(shape, x.dtype, self.has_special and self.chance(0.3)))

    def keep(self, result):
        """Evaluate a new tensor, and keep it unless it is huge, or nears the ends of its dtype's range."""
        made = Graph(tuple(self.data), (result.value,))
        if result.value.is_constant or self.now(result.size) > _LARGEST:
            return
        data = dict(self.data)
        for node in made.nodes:
            operands = [x.data if x.is_constant else data[x] for x in node.inputs]
            data.update(zip(node.outputs, node.evaluate(operands), strict=True))
            if not all(is_moderate(data[x]) for x in node.outputs):
                return
            if rounds(node) or self.inexact.intersection(node.inputs):
                self.inexact.update(x for x in node.outputs if dtypes.is_float(x.dtype))
        self.data = data
        self.tensors.append(result.value)

    def case(self):
        """The tensors that nothing reads are the outputs, and so are a few that something does."""
        read = Graph((), tuple(self.tensors)).readers
        outputs = tuple(x for x in self.tensors if x not in read or self.chance(0.1))
        inputs = tuple(Graph((), outputs).unbound)
        return Case(Graph(inputs, outputs), tuple(self.data[x] for x in inputs))


def is_moderate(data):
    if not dtypes.is_float(data.dtype):
        return True
    sizes = np.abs(data[np.isfinite(data) & (data != 0)].astype(np.float64))
    return sizes.max(initial=0) < (200 if data.dtype.itemsize == 2 else 1e12) and sizes.min(initial=1) > 1e-15

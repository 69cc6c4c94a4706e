"""One operator case, and how its results are compared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from rabbet.frontend.array import as_array
from rabbet.frontend.network import Network
from rabbet.graph import NDArray, UnsupportedError, dtypes

# Of the largest finite element that is wanted.
_TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2, "complex64": 1e-5}


def sample(*shape: int, dtype: Any = "float32", seed: int = 0) -> NDArray:
    """Seeded data: normal floats, integers that fill 8 bits, or bools."""
    rng, kind = np.random.default_rng([seed, *shape]), np.dtype(dtype).kind
    if kind in "iub":
        return np.asarray(rng.integers(*{"i": (-128, 128), "u": (0, 256), "b": (0, 2)}[kind], shape)).astype(dtype)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


@dataclass(frozen=True)
class Case:
    """A function over `xp` and `nn`, with the inputs that it is given at run time."""

    name: str
    function: Callable[..., Any]
    inputs: Sequence[NDArray]
    each_element: bool = False
    """Whether the tolerance is relative to each element, rather than to the largest."""

    def network(self) -> Network:
        network = Network()
        inputs = [network.input(f"x{number}", x.shape, x.dtype) for number, x in enumerate(self.inputs)]
        for number, result in enumerate(_as_list(self.function(*inputs))):
            network.output(f"y{number}", result)
        return network

    def expected(self) -> list[NDArray]:
        """The primitives' NumPy meanings, with no rewrite and no backend."""
        return [np.asarray(result) for result in _as_list(self.function(*map(as_array, self.inputs)))]

    def check(self, backend: str, **options: Any) -> bool:
        """Assert that the backend, by itself, gives the right answer. False if it refuses the case."""
        if any(x.dtype == dtypes.float16 for x in self.inputs) and all(x.dtype != dtypes.float32 for x in self.inputs):
            # Otherwise a CPU backend would be given float32.
            options = {"precision": "float16", **options}
        try:
            # The runtime lies above this package, and is wanted only when a case is run.
            model = import_module("rabbet").compile(self.network(), backends=[backend], **options)
        except UnsupportedError:
            return False
        for got, want in zip(_as_list(model(*self.inputs)), self.expected(), strict=True):
            self._compare(got, want)
        return True

    def _compare(self, got: NDArray, want: NDArray) -> None:
        assert (got.shape, got.dtype) == (want.shape, want.dtype), (
            f"{got.dtype}{got.shape} for {want.dtype}{want.shape}"
        )
        if (tolerance := _TOLERANCES.get(want.dtype.name)) is None:
            np.testing.assert_array_equal(got, want)
            return
        got, want = (x.astype(dtypes.accumulator(x.dtype)) for x in (got, want))
        # Subnormal numbers may be flushed.
        floor = 1e-37 if self.each_element else tolerance * np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=floor)

    def __str__(self) -> str:
        return self.name


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]

"""The user's layers, which nodes remember through every rewrite so that reports can use the user's names."""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import NamedTuple


class Layer(NamedTuple):
    """A layer as its author knows it: `op` is the file's operator, or the function that was called."""

    name: str
    op: str


_current: ContextVar[tuple[Layer, ...]] = ContextVar("layers", default=())
current_layers = _current.get


class origin:
    """Inside `with origin(layers):`, new nodes record that they came from these layers."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self._layers = tuple(dict.fromkeys(layers))

    def __enter__(self) -> None:
        self._token = _current.set(self._layers)

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)

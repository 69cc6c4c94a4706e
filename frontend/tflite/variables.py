"""The values of a model's variables, as its operators read and assign them."""

from collections.abc import Mapping

from rabbet.frontend import xp
from rabbet.frontend.array import Array
from rabbet.frontend.tflite.model import Operator, Options
from rabbet.graph import require


def variable_name(options: Options) -> str:
    """The name of the variable that a VAR_HANDLE stands for."""
    return "/".join(filter(None, (options.container, options.shared_name)))


def counter_name(operator: Operator) -> str:
    """The name of the variable that counts how often a random operator has run."""
    return f"{operator.name}/draws"


class Variables:
    """The variables during one trace. While they are being initialised, assigning to one creates it."""

    def __init__(self, state: Mapping[str, Array], *, initializing: bool = False) -> None:
        self.state, self._initializing = dict(state), initializing
        self.handles: list[str] = []
        """The variable that each resource number stands for."""

    def assign(self, name: str, x: Array) -> None:
        if not self._initializing:
            require(name in self.state, f"tensor {name!r} is not a variable")
            held = self.state[name]
            fits = x.dtype == held.dtype and x.size == held.size
            require(fits, f"variable {name!r} is {held.value.type}, and cannot become {x.value.type}")
            x = xp.reshape(x, held.shape)
        self.state[name] = x

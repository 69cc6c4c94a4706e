"""rabbet runs neural networks: it splits one over the backends that a machine has, and can say why."""

import sys
from typing import TYPE_CHECKING, Any

from rabbet.backends.registry import available_backends
from rabbet.frontend import nn, xp
from rabbet.frontend.array import Array
from rabbet.frontend.custom import custom_operator
from rabbet.frontend.loading import load
from rabbet.frontend.network import Network
from rabbet.frontend.tracing import trace
from rabbet.graph import (
    BackendUnavailableError,
    Error,
    InputError,
    MemoryImportError,
    ModelError,
    QueueFullError,
    Spec,
    UnsupportedError,
)
from rabbet.graph.interrupts import import_whole
from rabbet.runtime.compiling.records import export_records, import_records
from rabbet.runtime.memory.arrays import empty
from rabbet.runtime.model import Model, compile
from rabbet.runtime.running.context import Context

if TYPE_CHECKING:
    from rabbet.runtime.decoding.decoder import Decoder
    from rabbet.runtime.exporting import export
    from rabbet.runtime.quantizing.run import quantize
    from rabbet.runtime.tuning.run import tune
    from rabbet.runtime.verify import verify

# A process that only runs a model starts sooner without these.
_ON_FIRST_USE = {
    "Decoder": "decoding.decoder",
    "export": "exporting",
    "quantize": "quantizing.run",
    "tune": "tuning.run",
    "verify": "verify",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'rabbet' has no attribute {name!r}")
    return getattr(import_whole(f"rabbet.runtime.{_ON_FIRST_USE[name]}"), name)


def __dir__() -> list[str]:
    return __all__


# The namespaces live in the frontend. This lets `import rabbet.xp` and `from rabbet.nn import relu` find them.
sys.modules.update({module.__name__.replace(".frontend", ""): module for module in (nn, xp, xp.fft, xp.linalg)})

__all__ = [
    "Array",
    "BackendUnavailableError",
    "Context",
    "Decoder",
    "Error",
    "InputError",
    "MemoryImportError",
    "Model",
    "ModelError",
    "Network",
    "QueueFullError",
    "Spec",
    "UnsupportedError",
    "available_backends",
    "compile",
    "custom_operator",
    "empty",
    "export",
    "export_records",
    "import_records",
    "load",
    "nn",
    "quantize",
    "trace",
    "tune",
    "verify",
    "xp",
]

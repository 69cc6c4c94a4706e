"""rabbet runs neural networks: it splits one over the backends that a machine has, and can say why."""

import sys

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
from rabbet.runtime.compiling.records import export_records, import_records
from rabbet.runtime.decoding.decoder import Decoder
from rabbet.runtime.exporting import export
from rabbet.runtime.memory.arrays import empty
from rabbet.runtime.model import Model, compile
from rabbet.runtime.quantizing.run import quantize
from rabbet.runtime.running.context import Context
from rabbet.runtime.tuning.run import tune
from rabbet.runtime.verify import verify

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

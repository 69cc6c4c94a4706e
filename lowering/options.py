"""The choices, other than the backends, that change what a network compiles to."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Precision: TypeAlias = Literal["float32", "tf32", "float16", "bfloat16"]


@dataclass(frozen=True)
class Options:
    precision: Precision = "float32"
    float32_layers: tuple[str, ...] = ()
    """Layers that stay in float32 under a reduced precision."""
    threads: int = 1
    device: int | str | None = None
    """The GPU: a CUDA device's number, or for OpenCL "platform:device". None means the first."""
    fusion: bool = True
    """False gives each node a kernel of its own, to measure what fusion buys."""

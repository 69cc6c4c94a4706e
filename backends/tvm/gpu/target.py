"""What a schedule has to know about a GPU, and what it hands back. Nothing here needs TVM."""

from dataclasses import dataclass
from typing import Literal

WIDEST_ACCESS = 16
"""The most bytes that a thread loads or stores at once. Every tensor is aligned to it."""


@dataclass(frozen=True)
class Target:
    """A GPU's language and limits."""

    language: Literal["cuda", "opencl"]
    units: int
    """Multiprocessors, or compute units."""
    threads: int
    """The most threads in a block: a power of two."""
    shared_bytes: int
    """The most memory that the threads of a block share."""
    tensor_cores: bool = False
    """Whether the GPU has NVIDIA's tensor cores for bytes and halves, with asynchronous copies to feed them."""
    warp_groups: bool = False
    """Whether four warps can drive the tensor cores together, straight from shared memory, as Hopper's can."""

    @property
    def clusters(self) -> bool:
        """Whether a few blocks can write to each other's shared memory. That came with warp groups."""
        return self.warp_groups

    @property
    def launch_cycles(self) -> int:
        """Roughly what one more kernel costs. CUDA replays them as a graph, and OpenCL's host must queue each."""
        return 0 if self.language == "cuda" else 10_000

    @property
    def warp(self) -> int:
        """How many neighbouring threads can read each other's registers."""
        return 32 if self.language == "cuda" else 1

    @property
    def block(self) -> int:
        """The threads in a block, for kernels that have no reason to want another number."""
        return min(self.threads, 128)


@dataclass(frozen=True)
class Function:
    """One kernel as source. Its parameters are a sketch's inputs, its weights, its output, and then `sizes`."""

    name: str
    text: str
    blocks: int
    threads: int
    dynamic_bytes: int = 0
    """Shared memory that the launch has to provide, besides what the source declares."""
    sizes: tuple[int, ...] = ()
    """The open sizes that it takes, each as an int64."""
    conditions: tuple[int, ...] = ()
    """It is for the calls in which none of these sizes is negative."""

"""What the two CUDA backends share: the device's memory space, and a compiler and launcher of CUDA source.

Only `space` imports CuPy as it loads, so that kernels can be planned and generated on a machine without a GPU.
"""

from functools import cache, cached_property
from importlib import metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING

from rabbet.backends.base import Stack, Status
from rabbet.backends.cuda import driver
from rabbet.graph import BackendUnavailableError

if TYPE_CHECKING:
    from rabbet.backends.cuda.space import CudaSpace


@cache
def status() -> Status:
    """Whether there are a GPU and CuPy. It asks the driver, and makes no context on the device."""
    if not driver.devices():
        return Status(False, "no NVIDIA GPU with a driver was found")
    major = min(driver.version() // 1000, 13)
    if find_spec("cupy") is None:
        return Status(False, f"CuPy is missing: pip install 'rabbet[{'cuda' if major == 13 else 'cuda12'}]'")
    names = ("cupy-cuda13x", "cupy-cuda12x", "cupy")
    release = next((package.version for name in names for package in metadata.distributions(name=name)), "")
    return Status(True, f"CuPy {release}, {', '.join(device.name for device in driver.devices())}")


class CudaStack(Stack):
    """A backend whose tensors are in the memory of the CUDA device that `device=` names."""

    space_name = "cuda"

    @classmethod
    def status(cls) -> Status:
        return status()

    @cached_property
    def device(self) -> driver.Device:
        choice = self.resources.options.device
        devices = {str(device.number): device for device in driver.devices()}
        if (device := devices.get(str(choice or 0))) is None:
            known = ", ".join(f"{number} ({device.name})" for number, device in devices.items())
            raise BackendUnavailableError(f"there is no CUDA device {choice!r}; this machine has {known or 'none'}")
        return device

    @property
    def space(self) -> "CudaSpace":
        from rabbet.backends.cuda.space import cuda_space

        return cuda_space(self.device.number)

    @property
    def fingerprint(self) -> str:
        return f"{self.status().detail}; {self.device.name}, sm_{self.device.capability}, driver {driver.version()}"

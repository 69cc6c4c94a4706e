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

_OLDEST_FOR_13 = 75


def extra() -> str:
    """The extra that suits this machine. CUDA 13 needs a driver of its own, and has dropped the cards before Turing."""
    is_old = driver.version() < 13000 or all(device.capability < _OLDEST_FOR_13 for device in driver.devices())
    return "cuda12" if is_old else "cuda"


@cache
def status() -> Status:
    """Whether there are a GPU and CuPy. It asks the driver, and makes no context on the device."""
    if not driver.devices():
        return Status(False, "no NVIDIA GPU with a driver was found")
    if find_spec("cupy") is None:
        return Status(False, f"CuPy is missing: pip install 'rabbet[{extra()}]'")
    if extra() == "cuda12" and any(metadata.distributions(name="cupy-cuda13x")):
        fix = "pip uninstall cupy-cuda13x, and pip install 'rabbet[cuda12]'"
        return Status(False, f"CuPy is for CUDA 13, which this card or its driver cannot run: {fix}")
    names = ("cupy-cuda13x", "cupy-cuda12x", "cupy")
    release = next((package.version for name in names for package in metadata.distributions(name=name)), "")
    return Status(True, f"CuPy {release}, {', '.join(device.name for device in driver.devices())}")


class CudaStack(Stack):
    """A backend whose tensors are in the memory of the CUDA device that `device=` names."""

    space_name = "cuda"
    imports = ("rabbet.backends.cuda.space",)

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

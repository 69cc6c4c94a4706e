"""What the two CUDA backends share: the device's memory space, and a compiler and launcher of CUDA source.

Only `space` and `driver` import CUDA packages as they load, so that kernels can be generated on a machine without them.
"""

from functools import cache, cached_property
from importlib import metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING

from rabbet.backends.base import Status
from rabbet.backends.commands.stack import DeviceStack
from rabbet.backends.cuda import devices
from rabbet.graph import BackendUnavailableError

if TYPE_CHECKING:
    from rabbet.backends.cuda.space import CudaSpace

_OLDEST_FOR_13 = 75


def extra() -> str:
    """The extra that suits this machine. CUDA 13 needs a driver of its own, and has dropped the cards before Turing."""
    cards_are_old = all(device.capability < _OLDEST_FOR_13 for device in devices.devices())
    return "cuda12" if cards_are_old or devices.driver_version() < 13000 else "cuda"


@cache
def status() -> Status:
    """Whether there are a GPU, CuPy and cuda-bindings. Asking imports neither, and makes no context on the device."""
    if not devices.devices():
        return Status(False, "no NVIDIA GPU with a driver was found")
    if find_spec("cupy") is None:
        return Status(False, f"CuPy is missing: pip install 'rabbet[{extra()}]'")
    if find_spec("cuda") is None or find_spec("cuda.bindings") is None:
        return Status(False, f"cuda-bindings is missing: pip install 'rabbet[{extra()}]'")
    if extra() == "cuda12" and any(metadata.distributions(name="cupy-cuda13x")):
        fix = "pip uninstall cupy-cuda13x, and pip install 'rabbet[cuda12]'"
        return Status(False, f"CuPy is for CUDA 13, which this card or its driver cannot run: {fix}")
    names = ("cupy-cuda13x", "cupy-cuda12x", "cupy")
    release = next((package.version for name in names for package in metadata.distributions(name=name)), "")
    return Status(True, f"CuPy {release}, {', '.join(device.name for device in devices.devices())}")


class CudaStack(DeviceStack):
    """A backend whose tensors are in the memory of the CUDA device that `device=` names."""

    space_name = "cuda"
    imports = ("rabbet.backends.cuda.space",)

    @classmethod
    def status(cls) -> Status:
        return status()

    @cached_property
    def device(self) -> devices.Device:
        choice = self.resources.options.device
        found = {str(device.number): device for device in devices.devices()}
        if (device := found.get(str(choice or 0))) is None:
            known = ", ".join(f"{number} ({device.name})" for number, device in found.items())
            raise BackendUnavailableError(f"there is no CUDA device {choice!r}; this machine has {known or 'none'}")
        return device

    @property
    def space(self) -> "CudaSpace":
        from rabbet.backends.cuda.space import cuda_space

        return cuda_space(self.device.number)

    @property
    def fingerprint(self) -> str:
        card = f"{self.device.name}, sm_{self.device.capability}"
        return f"{self.status().detail}; {card}, driver {devices.driver_version()}"

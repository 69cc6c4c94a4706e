"""Finding OpenCL devices, and choosing one."""

import os
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

from rabbet.graph import BackendUnavailableError

ARM, NVIDIA = 0x13B5, 0x10DE


@dataclass(frozen=True)
class Device:
    """An OpenCL device, with the limits that kernels are fitted to."""

    address: str
    """The numbers of its platform and of the device there, as "0:1"."""
    name: str
    identity: str
    """All that changes what its compiler makes."""
    is_cpu: bool
    vendor: int
    """Its maker's PCI number."""
    is_unified: bool
    """Whether its memory is the host's."""
    rounds_division: bool
    """Whether it can round float32 quotients and square roots correctly."""
    extensions: frozenset[str]
    units: int
    threads: int
    memory_bytes: int
    buffer_bytes: int
    """The most that one allocation can have."""
    local_bytes: int
    parameter_bytes: int
    native: Any
    """pyopencl's device."""
    process: int
    """The process that listed it. That starts the driver's threads, which a forked one would wait for in vain."""

    @property
    def shares_host(self) -> bool:
        """Whether its kernels can work in the caller's own arrays. Mali's driver accepts them, and copies them."""
        return self.is_unified and self.vendor != ARM and "mali" not in self.name.lower()


@cache
def devices() -> tuple[Device, ...]:
    import pyopencl as cl

    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return ()
    return tuple(
        describe(f"{number}:{position}", device)
        for number, platform in enumerate(platforms)
        for position, device in enumerate(platform.get_devices())
        if device.available and device.compiler_available and device.endian_little
    )


def describe(address: str, device: Any) -> Device:
    import pyopencl as cl

    return Device(
        address,
        name=device.name.strip(),
        identity=f"{device.name}, {device.platform.version}, driver {device.driver_version}",
        is_cpu=bool(device.type & cl.device_type.CPU),
        vendor=device.vendor_id,
        is_unified=bool(device.host_unified_memory),
        rounds_division=bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        extensions=frozenset(device.extensions.split()),
        units=device.max_compute_units,
        threads=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        memory_bytes=device.global_mem_size,
        buffer_bytes=device.max_mem_alloc_size,
        local_bytes=device.local_mem_size,
        parameter_bytes=device.max_parameter_size,
        native=device,
        process=os.getpid(),
    )


def problem() -> str | None:
    """What keeps OpenCL from being used on this machine."""
    if find_spec("pyopencl") is None:
        return "pyopencl is missing: pip install 'rabbet[opencl]'"
    if not devices():
        return "no OpenCL device was found: install the GPU's OpenCL driver"
    if devices()[0].process != os.getpid():
        return (
            "this process was forked after OpenCL was loaded; start workers with multiprocessing.get_context('spawn')"
        )
    return None


def find(choice: int | str | None) -> Device:
    """The device at "platform:device". For a platform alone, or None, the first that is no CPU, or else the first."""
    if (reason := problem()) is not None:
        raise BackendUnavailableError(reason)
    matches = [x for x in devices() if choice is None or str(choice) in (x.address, x.address.partition(":")[0])]
    if not matches:
        known = ", ".join(f"{device.address!r} ({device.name})" for device in devices())
        raise BackendUnavailableError(f"there is no OpenCL device {choice!r}; this machine has {known}")
    return min(matches, key=lambda device: device.is_cpu)

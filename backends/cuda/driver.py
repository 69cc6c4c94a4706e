"""The calls of NVIDIA's driver that CuPy lacks: through cuda-bindings, and in command lists."""

from collections.abc import Sequence

from cuda.bindings import driver as cu

from rabbet.backends.commands.lists import Address, CommandList
from rabbet.backends.cuda import devices
from rabbet.graph import NDArray
from rabbet.lowering.registers import Opcode

_MEMSETS = {1: cu.cuMemsetD8Async, 2: cu.cuMemsetD16Async, 4: cu.cuMemsetD32Async}

_START_EARLY = cu.CUlaunchAttribute()
_START_EARLY.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_START_EARLY.value.programmaticStreamSerializationAllowed = 1


def fill(address: int, nbytes: int, element: NDArray, stream: int) -> None:
    """Queue the filling of device memory with an element of one, two or four bytes."""
    pattern = int.from_bytes(element.tobytes(), "little")
    (status,) = _MEMSETS[element.itemsize](address, pattern, nbytes // element.itemsize, stream)
    if status:
        raise devices.failure("cuMemsetAsync", int(status))


class CudaCommandList(CommandList):
    def pointer_to(self, address: Address) -> int:
        """A register that holds a device pointer."""
        return address[0] if address[1] == self.number(0) else self.compute(Opcode.ADD, *address)

    def launch(
        self, function: int, blocks: int, threads: int, shared_bytes: int, arguments: Sequence[int], *, early: bool
    ) -> None:
        """Queue a kernel on the words in some registers. An `early` kernel may overlap the one before."""
        one_high, number = 1 << 32, self.number
        # A CUlaunchConfig, which starts with the three extents of the grid and the three of a block, in 32 bits each.
        rest = shared_bytes, self.stream.pointer, _START_EARLY.getPtr(), int(early)
        config = self.struct(0, 1 + threads * one_high, 1 + one_high, *rest)
        self.compute(Opcode.ADD, number(blocks), number(one_high), config)
        # Registers that are made one after another are an array.
        first, *_ = [self.pointer(argument) for argument in arguments]
        launch = devices.function("cuLaunchKernelEx")
        self.call(launch, self.pointer(config), number(function), self.pointer(first), number(0))

    def copy(self, target: Address, source: Address, nbytes: int) -> None:
        ends = self.pointer_to(target), self.pointer_to(source)
        with self.unless_equal(*ends):
            self.call(devices.function("cuMemcpyDtoDAsync_v2"), *ends, nbytes, self.number(self.stream.pointer))

    def read_byte(self, source: Address, target: int) -> None:
        stream, ends = self.number(self.stream.pointer), (self.pointer(target), self.pointer_to(source))
        self.call(devices.function("cuMemcpyDtoHAsync_v2"), *ends, self.number(1), stream)
        self.call(devices.function("cuStreamSynchronize"), stream)

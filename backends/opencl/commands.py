"""Command lists for an OpenCL queue. A small model waits for the host, so each microsecond here counts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from rabbet.backends.commands.lists import Address, CFunction, CommandList
from rabbet.backends.opencl import driver
from rabbet.lowering.registers import Opcode

OFFSET_UNIT = 16
"""Kernels take a buffer and an offset for each tensor, in units of this many bytes, so that it fits 32 bits."""


class OpenClCommandList(CommandList):
    def launch(self, kernel: Any, groups: int, size: int, tensors: Sequence[Address], sizes: Sequence[int]) -> None:
        """Queue a kernel, whose arguments no other list may set, on `groups` work-groups of `size` items."""
        number, name = self.number, self.number(kernel.int_ptr)
        self.held.append(kernel)
        buffers, offsets = zip(*map(self._located, tensors), strict=True)
        units = [self.compute(Opcode.DIVIDE, offset, number(OFFSET_UNIT)) for offset in offsets]
        arguments = [*((x, 8) for x in buffers), *((x, 4) for x in units), *((number(x), 8) for x in sizes)]
        setter = self._function("clSetKernelArg")
        for position, (register, nbytes) in enumerate(arguments):
            self.prepare(setter, name, number(position), number(nbytes), self.pointer(register))
        grid = self.pointer(number(groups * size)), self.pointer(number(size))
        self._enqueue("clEnqueueNDRangeKernel", name, number(1), number(0), *grid)

    def copy(self, target: Address, source: Address, nbytes: int) -> None:
        buffers, offsets = zip(*map(self._located, (source, target)), strict=True)
        alike = self.compute(Opcode.ADD, self.compute(Opcode.EQUAL, *buffers), self.compute(Opcode.EQUAL, *offsets))
        with self.unless_equal(alike, self.number(2)):
            self._enqueue("clEnqueueCopyBuffer", *buffers, *offsets, nbytes)

    def read_byte(self, source: Address, target: int) -> None:
        buffer, offset = self._located(source)
        blocking = nbytes = self.number(1)
        self._enqueue("clEnqueueReadBuffer", buffer, blocking, offset, nbytes, self.pointer(target))

    def _enqueue(self, name: str, *arguments: int) -> None:
        """The command waits for no event, and gives none."""
        self.call(self._function(name), self.number(self.stream.queue.int_ptr), *arguments, *[self.number(0)] * 3)

    def _function(self, name: str) -> CFunction:
        return CFunction.of(driver.library(), name, partial(driver.failed_call, self.stream.space.device, name))

    def _located(self, address: Address) -> tuple[int, int]:
        """The buffer and the offset in it, from the table of `OpenClSpace.base`."""
        (table, offset), number, compute = address, self.number, self.compute
        largest = self.stream.space.largest_block
        block = compute(Opcode.DIVIDE, offset, number(largest))
        within = compute(Opcode.ADD, offset, compute(Opcode.MULTIPLY, block, number(-largest)))
        row = compute(Opcode.ADD, table, compute(Opcode.MULTIPLY, block, number(16)))
        return self.load(row), compute(Opcode.ADD, self.load(compute(Opcode.ADD, row, number(8))), within)

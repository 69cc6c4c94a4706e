"""Backends and a device that are simple enough to watch: they note every address that they touch, and every copy."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from rabbet.backends.base import Stack, Status
from rabbet.backends.host import HOST
from rabbet.backends.reference import Reference
from rabbet.backends.space import Space, Stream
from rabbet.graph import TensorType
from rabbet.graph import primitives as p
from rabbet.lowering.backend import Fills, View

events = Counter()
"""How often each thing has happened in this test."""
launches = []
"""For each launch: the backend's name, its inputs' addresses, and its outputs'."""


class DeviceArray(np.ndarray):
    """Host memory that rabbet takes for a device's."""


class DeviceStream(Stream):
    depth = 0

    def __enter__(self):
        self.depth += 1

    def __exit__(self, *exception):
        self.depth -= 1

    def _move(self, kind, classes, target, source):
        assert self.depth and (type(target), type(source)) == classes
        events[kind] += 1
        target[...] = source

    def upload(self, target, source):
        self._move("upload", (DeviceArray, np.ndarray), target, source)

    def download(self, target, source):
        self._move("download", (np.ndarray, DeviceArray), target, source)

    def copy(self, target, source):
        self._move("device copy", (DeviceArray, DeviceArray), target, source)

    def borrow(self, array):
        events["borrow"] += 1
        return array.view(DeviceArray)

    def settle(self, handle):
        events["settle"] += 1

    def follow_caller(self):
        events["follow"] += 1

    def lead_caller(self):
        events["lead"] += 1

    def synchronize(self):
        events["synchronize"] += 1

    def flag(self, number):
        byte = HOST.allocate(1)
        return DEVICE.view(byte, 0, TensorType((), np.dtype(bool))), byte.data

    def record(self, launches):
        events["record"] += 1
        return lambda: (events.update(["replay"]), launches())

    def time(self, launch):
        return HOST.stream().time(launch)


class DeviceSpace(Space):
    name, records = "device", True

    def allocate(self, nbytes):
        return HOST.allocate(nbytes).view(DeviceArray)

    def store(self, data):
        return HOST.store(data).view(DeviceArray)

    def adopt(self, array):
        return array if isinstance(array, DeviceArray) else None

    def unowned(self, handle):
        class Foreign:
            __array_interface__ = handle.__array_interface__

        return np.asarray(Foreign()).view(DeviceArray)

    def stream(self):
        return DeviceStream()

    def view(self, handle, offset, type):
        return HOST.view(handle, offset, type).view(DeviceArray)

    obstacle, address = HOST.obstacle, HOST.address


DEVICE = DeviceSpace()


@dataclass(frozen=True)
class Filler(Fills):
    backend: Stack
    compute: object
    choice: str = "plain"

    def bind(self, inputs, outputs, scratch, stream):
        events["bind"] += 1
        return partial(self.launch, inputs, outputs, scratch)

    def launch(self, inputs, outputs, scratch):
        launches.append((self.backend.name, *([HOST.address(x) for x in side] for side in (inputs, outputs))))
        assert all(HOST.address(x) % self.backend.alignment == 0 for x in (*inputs, *outputs))
        assert not any(np.shares_memory(x, y) for x in (*inputs, scratch) for y in outputs)
        scratch[...] = 255
        for output, result in zip(outputs, self.compute(inputs, None), strict=True):
            output[...] = result
        self.backend.after_launch(self.choice, outputs)


class Watched(Stack):
    """Runs the operators in `only`, or all, one to a kernel, in the handles that it is given."""

    name, survives_fork = "watched", True
    only: ClassVar = None

    @classmethod
    def status(cls):
        return Status(True, "for tests", default=False)

    def refusal(self, node):
        return None if self.only is None or node.op.name in self.only else "it is not in the table"

    def compile(self, region):
        events["compile"] += 1
        return [self.item(kernel) for kernel in Reference.compile(self, region)]

    _kernel = Reference._kernel

    def item(self, kernel):
        (node,) = kernel.graph.nodes
        if node.op is p.reshape:
            return View(kernel.graph)
        return replace(kernel, code=Filler(self, kernel.code), scratch=100)

    def after_launch(self, choice, outputs):
        pass


class Sines(Watched):
    name, only, alignment = "sines", ("sin",), 64


class OnDevice(Watched):
    name, space_name, space = "on-device", "device", DEVICE


class DeviceSines(OnDevice):
    name, only, compiles_in_parallel = "device-sines", ("sin",), True

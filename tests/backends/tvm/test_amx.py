"""Products on AMX. Where the processor has none, its registers and instructions are played by ordinary code."""

from dataclasses import replace

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.testing.case import Case, sample
from rabbet.backends.tvm import cpu
from rabbet.backends.tvm.cpu import machine
from rabbet.backends.tvm.cpu.codegen import llvm
from rabbet.backends.tvm.cpu.machine import Machine, host_machine
from rabbet.backends.tvm.cpu.permission import AMX_FEATURES
from rabbet.backends.tvm.cpu.schedules import amx
from rabbet.backends.tvm.cpu.schedules.table import write_kernel
from rabbet.backends.tvm.expr import bits, literal
from rabbet.backends.tvm.index import lane
from rabbet.graph.dtypes import bfloat16
from rabbet.lowering.sketches import Sketch
from rabbet.runtime.inspecting.stepper import Stepper
from tests.backends.tvm.test_cpu import AVX2
from tests.support import relative_error

AVX512 = {f"avx512{name}" for name in ("f", "bw", "dq", "vl", "vnni", "bf16")}
XEON = Machine("x86_64-unknown-linux-gnu", "sapphirerapids", AMX_FEATURES | AVX512 | AVX2)


class EmulatedRegisters:
    def __init__(self, phase, shapes):
        self.b, self.shapes = phase.builder, shapes
        with self.b.at_head():
            self.tiles = [self.b.allocate("int32", 16 * 16) for _ in shapes]

    def zero(self, tile):
        with self.b.loop(16) as row:
            self.b.store(self.tiles[tile], row * 16 + lane(16), literal(0, "int32"))

    def load(self, tile, buffer, start, pitch, streams=False):
        (rows, length), each = self.shapes[tile], 32 // bits(buffer.dtype)
        with self.b.loops((rows, length // 4)) as (row, word):
            elements = self.b.load(buffer, start + row * pitch + word * each + lane(each))
            self.b.store(self.tiles[tile], row * 16 + word, elements.view("int32"))

    def store(self, tile, buffer, start, pitch):
        with self.b.loop(self.shapes[tile][0]) as row:
            sums = self.b.load(self.tiles[tile], row * 16 + lane(16))
            self.b.store(buffer, start + row * pitch + lane(16), sums.view(buffer.dtype))

    def multiply_add(self, total, left, right, dtype):
        (rows, length), b = self.shapes[left], self.b
        assert self.shapes[total] == (rows, 64) and self.shapes[right] == (length // 4, 64)
        with b.loops((rows, length // 4)) as (row, step):
            x, w = b.load(self.tiles[left], row * 16 + step), b.load(self.tiles[right], step * 16 + lane(16))
            sums = b.load(self.tiles[total], slot := row * 16 + lane(16))
            if dtype == "uint16":
                halves = [[(v >> n << 16).view("float32") for v in (x, w)] for n in (0, 16)]
                sums = sum((u * v for u, v in halves), sums.view("float32")).view("int32")
            else:
                sums = sum(((x >> n).astype(dtype).astype("int32") * (w << 24 - n >> 24) for n in (0, 8, 16, 24)), sums)
            b.store(self.tiles[total], slot, sums)


@pytest.fixture
def with_amx(monkeypatch):
    if not (host := host_machine()).features >= AMX_FEATURES:
        # Only AMD's processors, which have no AMX, gain by the vector instruction for bfloat16.
        features = host.features - {"avx512bf16"} | AMX_FEATURES
        monkeypatch.setattr(cpu, "host_machine", lambda: replace(host, features=features))
        monkeypatch.setattr(llvm, "feature_flags", lambda _: machine.feature_flags(host))
        monkeypatch.setattr(amx, "TileRegisters", EmulatedRegisters)


def kernels_of(model, inputs):
    return Stepper(
        model.context(), {spec.name: x for spec, x in zip(model.inputs, inputs, strict=True)}
    ).compiled.kernels


def uses_amx(kernel):
    return write_kernel(Sketch(kernel.graph), XEON, 2, {}).settings.get("amx", False)


def whole_numbers(*shape, seed=0):
    """bfloat16 holds them, and float32 their sums, so that results are exact in any order."""
    return (sample(*shape, dtype="int8", seed=seed) // 32).astype(bfloat16)


def product(dtype, x_shape, w_shape, strides=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    if dtype == "bfloat16":
        x, w = whole_numbers(*x_shape), whole_numbers(*w_shape, seed=1)
        geometry = {"stride": strides, "padding": padding, "dilation": dilation, "groups": groups}
        return Case(dtype, lambda x: nn.conv(x, w, **geometry) if w.ndim == 4 else x @ w, [x], each_element=True)
    x, w, zeros = sample(*x_shape, dtype=dtype), sample(*w_shape, dtype="int8"), (np.array(9, dtype), np.int8(0))
    geometry = {"strides": strides, "padding": padding, "dilation": dilation, "groups": groups}
    if w.ndim == 4:
        return Case(dtype, lambda x: nn.integer_conv(x, w, *zeros, **geometry), [x])
    return Case(dtype, lambda x: nn.integer_matmul(x, w, *zeros), [x])


ONE = ((1, 1), (1, 1))
PRODUCTS = {
    "one row": ("bfloat16", (1, 64), (64, 50), {}),
    "odd rows": ("uint8", (197, 144), (144, 72), {}),
    "ragged depth": ("int8", (33, 70), (70, 16), {}),
    "batched": ("bfloat16", (3, 20, 24), (3, 24, 33), {}),
    "pointwise": ("int8", (2, 7, 7, 128), (1, 1, 128, 40), {}),
    "short lines": ("bfloat16", (1, 7, 7, 32), (3, 3, 32, 48), {"padding": ONE}),
    "strided": ("uint8", (2, 9, 37, 16), (3, 3, 16, 32), {"strides": (2, 2), "padding": ONE}),
    "one column": ("uint8", (2, 19, 1, 16), (1, 1, 16, 32), {"strides": (1, 2)}),
    "grouped": ("bfloat16", (1, 6, 20, 32), (2, 2, 16, 34), {"groups": 2, "dilation": (1, 2)}),
    "stem": ("bfloat16", (1, 12, 41, 3), (7, 7, 3, 32), {"strides": (2, 2), "padding": ((3, 3), (3, 3))}),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_exact(name, with_amx):
    *arguments, geometry = PRODUCTS[name]
    case = product(*arguments, **geometry)
    model = rb.compile(case.network(), ["tvm-cpu"], threads=2)
    assert any(map(uses_amx, kernels_of(model, case.inputs)))
    np.testing.assert_array_equal(model(*case.inputs), case.expected()[0])


def test_one_kernel_serves_all_sizes(with_amx):
    network, w, v = rb.Network(), whole_numbers(3, 3, 16, 32), whole_numbers(32, 48)

    def function(x):
        return xp.sign(nn.conv(x, w, padding=1)) @ v

    network.output("y", function(network.input("x", ("batch", "height", "width", 16), bfloat16)))
    model = rb.compile(network, ["tvm-cpu"], threads=2)
    for sizes in [(1, 1, 1), (2, 3, 17), (1, 5, 16), (3, 2, 49), (0, 4, 4)]:
        x = whole_numbers(*sizes, 16)
        np.testing.assert_array_equal(model(x), np.asarray(function(xp.asarray(x))))


@pytest.mark.parametrize(
    ("name", "instruction"), [("short lines", "tdpbf16ps"), ("strided", "tdpbusd"), ("pointwise", "tdpbssd")]
)
def test_a_kernel_configures_its_registers_and_releases_them(name, instruction):
    *arguments, geometry = PRODUCTS[name]
    case = product(*arguments, **geometry)
    (kernel,) = kernels_of(rb.compile(case.network(), ["tvm-cpu"]), case.inputs)
    function = write_kernel(Sketch(kernel.graph), XEON, 2, {}).phases[-1].function
    assembly = llvm.build_module({"kernel": function}, XEON).inspect_source("asm")
    assert all(word in assembly for word in ("ldtilecfg", instruction, "tilerelease"))


def test_amx_is_left_alone_if_the_system_refuses(monkeypatch):
    from llvmlite import binding

    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: dict.fromkeys(XEON.features, True))
    for answer in (True, False):
        monkeypatch.setattr(machine, "may_use_amx", lambda answer=answer: answer)
        assert (host_machine.__wrapped__().features >= AMX_FEATURES) is answer


def network_of_all_kinds(x):
    stem = nn.relu(nn.conv(x, sample(7, 7, 3, 32) / 12, stride=2, padding=3))
    wide = nn.relu(nn.conv(stem, sample(1, 1, 32, 64) / 6, sample(64)))
    tokens = xp.reshape(nn.conv(wide, sample(3, 3, 1, 64), groups=64), (1, 36, 64))
    heads = xp.reshape(tokens @ (sample(64, 128) / 24), (1, 36, 4, 32))
    attended = nn.attention(heads[:, :, :2], heads[:, :, 2:], heads[:, :, 2:])
    return xp.reshape(attended, (36, 64)) @ sample(64, 5)


def test_only_the_products_that_gain_are_narrowed_and_no_cast_is_a_kernel(with_amx):
    network, x = rb.trace(network_of_all_kinds), sample(1, 16, 16, 3)
    model = rb.compile(network, ["tvm-cpu"], precision="bfloat16")
    anchors = [Sketch(kernel.graph).anchor for kernel in kernels_of(model, [x])]
    assert [node.inputs[0].dtype == bfloat16 for node in anchors] == [True, True, False, True, False, False]
    assert 1e-4 < relative_error(model(x), rb.compile(network, ["reference"])(x)) < 3e-2


@pytest.mark.parametrize(
    ("backend", "precision"), [("tvm-cpu", "bfloat16"), ("tvm-cpu", "float16"), ("xla", "float16")]
)
def test_a_precision_that_gains_nothing_changes_nothing(backend, precision, monkeypatch):
    host = host_machine()
    monkeypatch.setattr(
        cpu, "host_machine", lambda: replace(host, features=host.features - AMX_FEATURES - {"avx512bf16"})
    )
    network, x = rb.trace(network_of_all_kinds), sample(1, 16, 16, 3)
    np.testing.assert_array_equal(*(rb.compile(network, [backend], precision=p)(x) for p in (precision, "float32")))

"""Threads keep their scratch memory apart from the arena, where it fits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.tvm.cpu.native.local_memory import LOCAL_BYTES
from tests.support import random


def sorter(shape):
    network = rb.Network()
    network.output("y", xp.sort(network.input("x", shape)))
    return rb.compile(network, ["tvm-cpu"], threads=2)


def test_sizes_on_both_sides_of_the_room():
    # A sort has two pieces of scratch, each with eight bytes for an element.
    model = sorter((4, "length"))
    for length in (900, LOCAL_BYTES // 17, LOCAL_BYTES // 15, LOCAL_BYTES // 7, 5000):
        x = random(4, length)
        np.testing.assert_array_equal(model(x), np.sort(x))
    x = random(4, LOCAL_BYTES // 15)
    np.testing.assert_array_equal(sorter(x.shape)(x), np.sort(x))


def test_calls_at_the_same_time_each_have_their_own():
    model = rb.compile(rb.trace(lambda x: nn.attention(x, x, x)), ["tvm-cpu"], threads=2)
    inputs = [random(1, 200, 4, 32) * n for n in range(1, 5)]
    wanted = [model(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        for got, want in zip(pool.map(model, inputs * 20), wanted * 20, strict=True):
            np.testing.assert_array_equal(got, want)

"""Overlaps among more arrays than are compared pair by pair."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import xp

COUNT, SIZE = 20, 20_000


@pytest.fixture(scope="module")
def model():
    network = rb.Network()
    for number in range(COUNT):
        network.output(f"y{number}", xp.flip(network.input(f"x{number}", (SIZE,))))
    return rb.compile(network, ["tvm-cpu"])


def arrays(letter):
    return {f"{letter}{number}": rb.empty(SIZE) for number in range(COUNT)}


def test_buffers_may_be_any_of_the_inputs(model):
    inputs, out = arrays("x"), arrays("y")
    for number, x in enumerate(inputs.values()):
        x[:] = np.arange(SIZE) + number
    wanted = [x[::-1].copy() for x in inputs.values()]
    out |= {"y0": inputs["x19"], "y5": inputs["x5"], "y19": inputs["x0"]}
    model.run(inputs, out=out)
    assert all((y == want).all() for y, want in zip(out.values(), wanted, strict=True))


def test_buffers_may_interleave_and_not_overlap(model):
    inputs, out, block = arrays("x"), arrays("y"), rb.empty(2 * SIZE)
    model.run(inputs, out=out | {"y3": block[::2], "y17": block[1::2]})
    with pytest.raises(rb.InputError, match="'y17' and 'y3' overlap"):
        model.run(inputs, out=out | {"y3": block[::-1][:SIZE], "y17": block[1 : SIZE + 1]})

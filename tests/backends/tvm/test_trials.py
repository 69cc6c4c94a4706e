"""A brief job that is repeated is tried with the workers and without them."""

import ctypes

import numpy as np
import pytest

import rabbet as rb
from rabbet import xp
from rabbet.backends.tvm.cpu.native import code
from rabbet.backends.tvm.cpu.native.thread_pool import TRIAL_RUNS, State, state_words
from tests.support import random


@pytest.fixture
def pool(monkeypatch):
    """A function that runs on so many numbers, and tells whether any work was shared; and the pool's words."""
    pools, pool_of, network = [], code.pool_of, rb.Network()
    monkeypatch.setattr(code, "pool_of", lambda *key: pools.append(pool_of(*key)) or pools[-1])
    network.output("y", xp.abs(network.input("x", ("length",))) + 1)
    with rb.compile(network, ["tvm-cpu"], threads=2) as model:
        model(random(100_000))
        words = (ctypes.c_int64 * state_words(2)).from_address(pools[-1].address)

        def shares(length):
            before, x = words[State.DONE], random(length)
            np.testing.assert_array_equal(model(x), abs(x) + 1)
            return words[State.DONE] > before

        yield shares, words


@pytest.mark.parametrize(("times", "is_shared"), [((1, 2), True), ((2, 1), False)])
def test_the_faster_way_is_kept_until_the_job_changes(pool, times, is_shared):
    shares, words = pool
    trials = [shares(200_000) for _ in range(2 * TRIAL_RUNS + 1)]
    assert trials == [True] * (TRIAL_RUNS + 2) + [False] * (TRIAL_RUNS - 1)
    words[State.TIMES : State.TIMES + 2] = times
    shares(200_000)
    assert [shares(200_000) for _ in range(50)] == [is_shared] * 50
    assert shares(300_000) and shares(200_000)


def test_a_long_job_is_always_shared(pool):
    shares, _ = pool
    assert all(shares(3_000_000) for _ in range(2 * TRIAL_RUNS))

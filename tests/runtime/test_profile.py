import json
from itertools import pairwise

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.host import HostStream
from tests.runtime.networks import named, sines
from tests.support import random


@pytest.fixture
def clock(monkeypatch):
    """Everything takes a millisecond, and is noted."""
    launches = []
    monkeypatch.setattr(HostStream, "time", lambda stream, launch: launches.append(launch()) or 1e-3)
    return launches


def two_layers():
    network = rb.Network()
    x = named("hidden", xp.matmul, network.input("x", (4, 16)), random(16, 32))
    network.output("y", named("head", xp.matmul, nn.relu(x), random(32, 8)))
    return network


def test_a_kernel_has_its_layers_and_its_rates(clock):
    steps = rb.compile(two_layers(), ["tvm-cpu"]).profile(runs=3).to_dict()["steps"]
    (head,) = (step for step in steps if step["layers"] == ["head"])
    assert (head["backend"], head["seconds"], head["whole"]) == ("tvm-cpu", 1e-3, False)
    assert head["flops"] == 2 * 4 * 32 * 8 / 1e-3
    assert head["bytes_per_second"] == 4 * (4 * 32 + 32 * 8 + 4 * 8) / 1e-3


def test_transfers_are_timed_with_those_of_inputs_and_outputs(clock):
    profile = rb.compile(sines(), ["device-sines", "watched"]).profile(runs=1)
    assert [x.name for x in profile.timings] == ["copy x", "sin", "copy first", "exp", "copy middle", "sin", "copy y"]
    assert profile.seconds == pytest.approx(7e-3)
    assert "The steps add up to 7 ms" in str(profile)


def test_a_region_that_is_compiled_whole_is_not_split(clock):
    profile = rb.compile(two_layers(), ["xla"]).profile(runs=1)
    (region,) = (x for x in profile.timings if x.backend == "xla")
    assert region.whole
    assert {"hidden", "head"} <= set(region.layers)
    assert "A region on xla is compiled whole" in str(profile)


def test_the_trace_has_a_track_for_each_backend(clock):
    events = json.loads(rb.compile(sines(), ["sines", "watched"]).profile(runs=1).to_chrome_trace())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    slices = [event for event in events if event["ph"] == "X"]
    kernels = [(x["name"], tracks[x["tid"]]) for x in slices if x["cat"] != "copy"]
    assert kernels == [("first", "sines"), ("middle", "watched"), ("last", "sines")]
    assert all(a["ts"] + a["dur"] == b["ts"] and b["dur"] == 1000 for a, b in pairwise(slices))


def test_ordinary_calls_are_not_timed_and_keep_their_state(clock):
    network = rb.Network()
    total = network.state("total", np.float32([0])) + network.input("x", (1,))
    network.update("total", total)
    network.output("y", total)
    model, x = rb.compile(network, ["watched"]), np.float32([1])
    model.profile({"x": x}, runs=2)
    clock.clear()
    assert model(x) == 1
    assert not clock


def test_runs_is_checked():
    with pytest.raises(rb.InputError, match="runs must be"):
        rb.compile(sines(), ["reference"]).profile(runs=0)


@pytest.mark.gpu
def test_a_gpu_profile_has_kernels_and_transfers():
    timings = rb.compile(two_layers(), ["cupy", "tvm-cuda"]).profile(runs=2).timings
    assert (timings[0].name, timings[-1].name) == ("copy x", "copy y")
    assert all(x.seconds > 0 for x in timings)

"""What the speed check makes of its timings. The times are scripted, as a shared machine's would not repeat."""

from dataclasses import replace

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.runtime.quantizing import run, speed
from rabbet.runtime.quantizing.converting import QuantizedNetwork
from tests.support import random

TABLE, FIRST, SECOND = random(200, 32), random(32, 64), random(64, 32)
SAMPLES = [{"x": np.random.default_rng(n).integers(0, 200, 50)} for n in range(8)]


@rb.trace
def network(x):
    return nn.relu(xp.take(TABLE, x, axis=0) @ FIRST) @ SECOND


@pytest.fixture
def quantize(monkeypatch):
    """Each product takes 10 ms in float, and else as long as is given. `joint` more if only one is quantised."""

    def quantize(first, second, joint=0):
        def by_site(model, sites):
            chosen = model.network._choices if isinstance(model.network, QuantizedNetwork) else {}
            times = {"matmul_1": first, "matmul_2": second}
            return {site: (times[site.name] if site in chosen else 10) / 1000 for site in sites if site.name in times}

        def whole(model):
            if not isinstance(model.network, QuantizedNetwork):
                return 0.02
            return sum(by_site(model, model.network._sites).values()) + joint / 1000 * (
                len(model.network._choices) == 1
            )

        monkeypatch.setattr(run, "site_seconds", lambda models, sample, sites: [by_site(x, sites) for x in models])
        monkeypatch.setattr(run, "call_seconds", lambda models, sample: list(map(whole, models)))
        return rb.quantize(network, SAMPLES, scheme="static", backends=["reference"])

    return quantize


def test_a_layer_that_is_no_faster_stays_in_float(quantize):
    table, first, second = quantize(4, 12).report.layers
    assert [x.scheme for x in (table, first, second)] == ["float", "static", "float"]
    assert second.reason == "no faster as static: 12 ms against 10 ms in float"
    assert "ask for size" in table.reason


def test_it_stays_quantised_if_the_model_is_faster_with_it(quantize):
    assert [x.scheme for x in quantize(4, 12, joint=3).report.layers] == ["float", "static", "static"]


@pytest.mark.parametrize("times", [(11, 12, 0), (9, 12, 5)])
def test_the_result_is_never_slower_than_the_float_model(quantize, times):
    small = quantize(*times)
    assert {x.scheme for x in small.report.layers} == {"float"} and small.report.score == pytest.approx(1)
    got, want = (rb.compile(x, ["reference"])(SAMPLES[0]["x"]) for x in (small, network))
    np.testing.assert_array_equal(got, want)


def test_every_site_is_found_among_the_kernels(monkeypatch):
    monkeypatch.setattr(speed, "_SECONDS", 0)
    small = rb.quantize(network, SAMPLES, goal="size", backends=["reference"])
    models = [rb.compile(x, ["tvm-cpu"]) for x in (network, small)]
    for times in speed.site_seconds(models, SAMPLES[0], [x for x in small._sites if x.kind == "matmul"]):
        assert len(times) == 2 and min(times.values()) > 0


def test_a_disturbed_timing_is_not_believed(monkeypatch):
    small = rb.quantize(network, SAMPLES, goal="size", backends=["reference"])
    _, site, other = small._sites
    twin = replace(site, name="twin")
    slow_then_fast = iter([9, 9, 1, *[9] * 9])

    def by_site(model, *rest):
        return {site: 5, twin: 5, other: 5} if model == "float" else {site: 9, twin: 2, other: next(slow_then_fast)}

    monkeypatch.setattr(speed, "_by_site", by_site)
    monkeypatch.setattr(speed, "call_seconds", lambda models, sample: [1])
    assert speed.site_seconds(["float", "quantised"], {}, [site, twin, other])[1] == {site: 2, twin: 2, other: 1}

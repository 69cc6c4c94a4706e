import json
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.runtime.inspecting.report.flow import Flow
from rabbet.runtime.inspecting.report.text import duration, rate, size, table
from tests.runtime.networks import HOSTILE, chain, named, sines
from tests.support import random


def test_the_summary_says_what_fell_back_and_what_is_copied():
    text = str(rb.compile(sines(), ["device-sines", "watched"]).explain())
    assert text.startswith("3 layers in 3 kernels and 3 regions")
    assert "middle: on watched, not device-sines: it is not in the table" in text
    assert "copy first (32 B), device-sines -> watched" in text
    assert "Working memory (device)" in text


def test_the_summary_stays_short_and_the_details_leave_nothing_out():
    report = rb.compile(chain(200), ["device-sines", "watched"]).explain()
    assert len(str(report).splitlines()) < 30
    assert all(f"layer {number} " in report.details() for number in range(200))


def test_the_report_is_plain_data():
    data = json.loads(json.dumps(rb.compile(sines(), ["sines", "watched"]).explain().to_dict()))
    refused = {"sines": "it is not in the table"}
    assert data["layers"][1] == {"name": "middle", "op": "Exp", "backend": "watched", "refused": refused}
    assert [(x["backend"], x["layers"]) for x in data["regions"]] == [
        ("sines", ["first"]),
        ("watched", ["middle"]),
        ("sines", ["last"]),
    ]
    assert data["kernels"][0]["inputs"] == [{"name": "x", "shape": [8], "dtype": "float32"}]
    assert data["memory"]["host"]["arena"] >= data["memory"]["host"]["peak"] > 0


def test_a_fused_kernel_shows_its_layers_and_its_source():
    network = rb.Network()
    x = network.input("x", (4, 16))
    network.output("y", named("activation", nn.relu, named("dense", xp.matmul, x, random(16, 16))))
    report = rb.compile(network, ["tvm-cpu"]).explain()
    (kernel,) = report.kernels_of("activation")
    assert "dense, activation" in report.sources("dense")
    assert report.plan.code[kernel.code].source().splitlines()[0] in report.sources("dense")
    assert not report.sources("no such layer")


def test_arrows_pass_through_views():
    network = rb.Network()
    x = network.input("x", (16,))
    joined = xp.concat([xp.sin(x), xp.cos(x)])
    network.output("y", xp.tanh(xp.reshape(joined, (2, 16))))
    flow = Flow(rb.compile(network, ["watched"], optimize=False).explain().plan, {})
    arrows = {(flow.stations[a].name, flow.stations[b].name) for a, b, _ in flow.arrows()}
    assert arrows == {("x", "sin"), ("x", "cos"), ("sin", "tanh"), ("cos", "tanh"), ("tanh", "y")}


def test_names_cannot_disturb_a_terminal():
    report = rb.compile(sines(HOSTILE), ["device-sines", "watched"]).explain()
    for text in (str(report), report.details(), report.sources()):
        assert text.replace("\n", "").isprintable()
        assert "\\x1b[2J" in text


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_names_as_they_are():
    dot = rb.compile(sines(HOSTILE), ["device-sines", "watched"]).explain().to_dot()
    picture = ElementTree.fromstring(subprocess.run(["dot", "-Tsvg"], input=dot.encode(), capture_output=True).stdout)
    texts = [text.text for text in picture.iterfind(".//{*}text")]
    assert HOSTILE.replace("\x1b", "\\x1b").replace("\n", "\\n") + " (Exp)" in texts
    assert "copy first" in texts
    assert len(picture.findall(".//{*}g[@class='node']")) == 7


def test_a_model_that_computes_nothing_has_a_report():
    report = rb.compile(rb.trace(lambda x: x), ["reference"]).explain({"x": np.zeros(0, np.float32)})
    assert report.details().startswith("0 layers in 0 kernels and 0 regions")


def test_quantities_read_well():
    assert [size(n) for n in (0, 1000, 1536, 5 << 30)] == ["0 B", "1000 B", "1.5 KiB", "5 GiB"]
    assert [duration(t) for t in (2.5e-7, 0.0123, 61)] == ["0.25 us", "12.3 ms", "61 s"]
    assert rate(2.05e11, "FLOP") == "205 GFLOP/s"
    assert table(["name", "size"], [("a", "10 KiB"), ("bcdef", 7)]) == "name     size\na      10 KiB\nbcdef       7"

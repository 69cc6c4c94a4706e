import json
import os
import pty
import select
import subprocess
import sys

import numpy as np
import pytest

import rabbet as rb

COMMANDS = ["run", "bench", "explain", "profile", "verify", "tune", "backends", "cache"]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_text_and_json(rabbet, command):
    assert command in rabbet("--help").out
    assert "--json" in rabbet(f"{command} --help").out
    options = {"bench": "--runs 2", "profile": "--runs 1", "tune": "--budget 0.02m"}.get(command, "")
    line = command if command in ("backends", "cache") else f"{command} two.rabbet -b reference {options}"
    assert rabbet(line).out.strip()
    assert rabbet(f"{line} --json").data


def test_help_loads_no_stack():
    command = [sys.executable, "-X", "importtime", "-m", "rabbet", "run", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"jax", "tvm", "cupy", "onnx", "scipy", "rich", "PIL", "huggingface_hub"}


def test_a_terminal_sees_progress_and_the_output_stays_clean():
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "rabbet", "run", "two.rabbet", "-b", "reference", "--json"]
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as process:
        shown = b""
        while process.poll() is None or select.select([screen], [], [], 0)[0]:
            shown += os.read(screen, 4096) if select.select([screen], [], [], 0.1)[0] else b""
        assert json.load(process.stdout)["backends"] == ["reference"]
    os.close(screen)
    os.close(terminal)
    assert b"compiling two.rabbet" in shown


def test_a_reader_that_leaves_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([sys.executable, "-m", "rabbet", "cache"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize(
    "line", ["", "fly", "run", "bench two.rabbet --runs 0", "bench two.rabbet --seconds nan", "run two.rabbet -o no/x"]
)
def test_a_wrong_command_line_exits_with_2(rabbet, line):
    outcome = rabbet(line)
    assert outcome.status == 2
    assert "error: " in outcome.err


def test_bench_compares_backends_with_several_callers(rabbet):
    results = rabbet("bench two.rabbet --compare reference --compare xla --callers 3 --runs 4 --json").data["results"]
    assert [(x["backends"], x["calls"]) for x in results] == [(["reference"], 12), (["xla"], 12)]
    assert list(results[0]["latency"].values()) == sorted(results[0]["latency"].values())


@pytest.mark.parametrize(
    ("options", "lengths"),
    [("--dim length=4..12:4", {4, 8, 12}), ("--dim length=5 --fresh", {5}), ("--dim length=2..3", {2, 3})],
)
def test_bench_draws_new_sizes_and_values_for_each_call(rabbet, monkeypatch, options, lengths):
    seen, run = [], rb.Context.run
    monkeypatch.setattr(rb.Context, "run", lambda self, inputs: seen.append(inputs["ids"]) or run(self, inputs))
    (timing,) = rabbet(f"bench open.onnx {options} --dim batch=30 --runs 40 --json").data["results"]
    assert timing["latency"]["p50"] <= timing["latency"]["p99"]
    assert {x.shape for x in seen[-40:]} == {(30, n) for n in lengths}
    assert len({x.tobytes() for x in seen[-40:]}) == 40


def test_dim_bounds_what_a_command_takes(rabbet, folder):
    np.save("ids.npy", np.ones((1, 9), "int64"))
    assert rabbet("run open.onnx ids.npy rate=2 --dim length=4..9").status == 0
    assert "input 'ids'" in rabbet("run open.onnx ids.npy rate=2 --dim length=4..8").err
    assert rabbet("run open.onnx --dim length=9..4").status == 2


def test_explain_and_profile_write_their_files(rabbet, folder):
    outcome = rabbet("explain open.onnx --shape 1x8 -b xla --html a.html --dot a.dot --source scale --json")
    assert "multiply" in outcome.data["kernels"][0]["source"]
    assert rabbet("profile open.onnx --shape 1x8 -b xla --runs 1 --html b.html --trace b.json").status == 0
    assert all("scale" in (folder / name).read_text("utf-8") for name in ("a.html", "a.dot", "b.html", "b.json"))
    assert "no kernel holds a layer 'other'" in rabbet("explain two.rabbet -b reference --source other").err


def test_backends_says_what_is_usable_and_what_is_out_of_scope(rabbet):
    found = {x["name"]: x for x in rabbet("backends --json").data["backends"]}
    assert found["reference"]["default"]
    assert all(x["detail"] for x in found.values())
    assert "dma-buf" in rabbet("backends").out


def test_the_cache_is_cleared_and_records_move(rabbet, folder, monkeypatch):
    monkeypatch.setenv("RABBET_CACHE_DIR", str(folder / "cache"))

    def entries(action=""):
        return sum(kind["entries"] for kind in rabbet(f"cache {action} --json").data["kinds"].values())

    rabbet("run two.rabbet -b xla")
    assert entries() > 0
    assert entries("clear") == 0
    assert rabbet("cache export records.json").status == rabbet("cache import records.json").status == 0
    assert "two.rabbet" in rabbet("cache import two.rabbet").err
    assert "takes a file" in rabbet("cache export").err

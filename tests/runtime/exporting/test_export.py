"""`rb.export` for this machine, through the module and the header that it writes."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.cli import main
from tests.support import random, relative_error, shared_model
from tests.support.exported import build, module_of, run_example

TABLE, WEIGHTS = random(50, 64), random(64, 96)


def sampler():
    """With an open length, an index check, a computed size, a loop, and state."""
    network = rb.Network()
    ids, limit = network.input("ids", ("length",), "int64"), network.input("limit", (), "float32")
    hidden = xp.take(xp.asarray(TABLE), ids, axis=0) @ WEIGHTS
    total = network.state("total", np.ones(96, np.float32)) + xp.sum(hidden, axis=0)
    network.update("total", total)
    network.output("hidden", nn.softmax(hidden))
    network.output("large", hidden[hidden > limit])
    network.output("total", total)
    network.output("power", nn.while_loop(lambda x: x < limit, lambda x: x * 2, xp.asarray(np.float32(1))))
    return network


def call(length, limit=3.0):
    return {"ids": np.arange(length) % 50, "limit": np.array(limit, np.float32)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return rb.export(sampler(), tmp_path_factory.mktemp("sampler"), shapes={"length": range(1, 1000)})


@pytest.fixture(scope="module")
def module(exported):
    return module_of(exported)


@pytest.mark.parametrize("threads", [None, 1, 3, 200])
def test_it_gives_the_bits_that_the_model_gives_in_process(module, threads):
    model = rb.compile(sampler(), ["tvm-cpu"], shapes={"length": range(1, 1000)})
    with module.Context(threads) as context:
        for inputs in (call(5), call(1, 1e6), call(700, -1e6), call(33, 20)):
            np.testing.assert_equal(context.run(inputs), model.run(inputs))


def test_it_describes_itself(module):
    assert [x[:3] for x in module.inputs] == [("ids", ("length",), "int64"), ("limit", (), "float32")]
    assert [x.shape for x in module.outputs] == [("length", 96), (None,), (96,), ()]


def test_state_is_each_context_s_own_and_can_be_reset(module):
    module.reset()
    first, second = (module.run(call(4))["total"] for _ in range(2))
    np.testing.assert_array_equal(module.Context().run(call(4))["total"], first)
    assert relative_error(second - first, first - 1) < 1e-6
    module.reset()
    np.testing.assert_array_equal(module.run({"ids": [0, 1, 2, 3], "limit": 3})["total"], first)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": np.array([1, 50])}, "index out of range for an axis of size 50"),
        ({"ids": np.zeros((2, 2), np.int64)}, "'ids' has rank 2"),
        ({"ids": np.zeros((1,) * 9, np.int64)}, "'ids' has rank 9"),
        ({"ids": np.zeros(1000, np.int64)}, "axis 0 of input 'ids' to be from 1 to 999"),
        ({"ids": np.zeros(2, np.int32)}, "'ids' has dtype int32"),
        ({"ids": [0.5]}, "'ids' has dtype float64"),
        ({"ids": None}, "'ids' is missing"),
        ({"other": 1}, "no input 'other'"),
    ],
)
def test_a_bad_call_is_an_error_and_leaves_the_state(module, change, message):
    context = module.Context()
    with pytest.raises(module.InputError, match=message):
        context.run(call(2) | change)
    np.testing.assert_equal(context.run(call(2)), module.Context().run(call(2)))


def test_strided_misaligned_and_swapped_inputs(module):
    ids = np.arange(6)
    want = module.run(call(6))["hidden"]
    for x in (np.repeat(ids, 2)[::2], np.frombuffer(b"\0" + ids.tobytes(), np.int64, offset=1), ids.astype(">i8")):
        np.testing.assert_array_equal(module.run(call(6) | {"ids": x})["hidden"], want)


def test_calls_from_several_threads(module):
    want = {n: module.run(call(n))["hidden"] for n in range(1, 200, 9)}
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(lambda n: module.run(call(n))["hidden"], want)), list(want.values()))


def test_workers_start_and_end_with_their_context(module):
    before = set(os.listdir("/proc/self/task"))
    with module.Context(threads=3) as context:
        workers = set(os.listdir("/proc/self/task")) - before
    assert len(workers) == 2
    with pytest.raises(module.Error, match="closed"):
        context.run(call(1))
    with pytest.raises(module.InputError, match="threads"):
        module.Context(0)


def test_it_needs_only_numpy_and_the_c_library(exported):
    script = (
        "import sys, numpy; before = set(sys.modules)\n"
        "mapped = lambda: {x.split()[-1] for x in open('/proc/self/maps')}\n"
        "old = mapped(); import model; model.run({'ids': [1], 'limit': 2})\n"
        "print(*{x.partition('.')[0] for x in set(sys.modules) - before} - sys.stdlib_module_names)\n"
        "print(*(x.rpartition('/')[2] for x in mapped() - old if x.startswith('/') and 'lib-dynload' not in x))"
    )
    done = subprocess.run([sys.executable, "-Bc", script], cwd=exported.module.parent, capture_output=True, text=True)
    modules, libraries = done.stdout.splitlines()
    assert modules == "model"
    assert set(libraries.split()) - {"libpthread.so.0", "libm.so.6"} == {"libmodel.so"}


def test_the_c_example(exported, module):
    got = run_example(build(exported), list(call(9).values()))
    np.testing.assert_equal(got, list(module.Context().run(call(9)).values()))


def test_the_c_interface_refuses_bad_arguments(exported):
    subprocess.run([build(exported, Path(__file__).with_name("bad_arguments.c"))], check=True)


def test_state_that_is_updated_in_place_is_put_back_after_a_failed_call(tmp_path):
    network = rb.Network()
    row, place = network.input("row", (1, 64)), network.input("place", (1, 1), "int64")
    memory = nn.scatter_nd(network.state("memory", np.zeros((1024, 64), np.float32)), place, row)
    network.update("memory", memory)
    network.output("y", xp.take(memory, network.input("read", (2,), "int64"), axis=0))
    assert any(x.role == "saved" for x in rb.compile(network, ["tvm-cpu"]).explain().plan.exits)
    module, first = module_of(rb.export(network, tmp_path)), random(1, 64)
    module.run({"row": first, "place": [[5]], "read": [0, 0]})
    with pytest.raises(module.InputError, match="out of range"):
        module.run({"row": first + 1, "place": [[5]], "read": [0, 1024]})
    y = module.run({"row": first + 2, "place": [[6]], "read": [5, 6]})["y"]
    np.testing.assert_array_equal(y, np.concatenate([first, first + 2]))


def test_each_side_of_a_guard_gets_a_plan(tmp_path):
    def function(x):
        return {"y": x[:3] * 2 if x.shape[0] > 3 else xp.concat([x, x])}

    module = module_of(rb.export(rb.trace(function), tmp_path, shapes={"x": ("n",)}))
    for n in (1, 3, 4, 90):
        np.testing.assert_array_equal(module.run({"x": (x := random(n))})["y"], function(xp.asarray(x))["y"])


def test_an_example_gets_a_plan_that_the_search_would_miss(tmp_path):
    network = rb.trace(lambda x: {"y": x + 1 if x.shape[0] % 1000 == 777 else x * 2})
    module = module_of(rb.export(network, tmp_path, shapes={"x": ("n",)}, examples=[{"x": random(777)}]))
    np.testing.assert_array_equal(module.run({"x": random(1777)})["y"], random(1777) + 1)
    np.testing.assert_array_equal(module.run({"x": random(5)})["y"], random(5) * 2)


def test_names_stay_text(tmp_path):
    names = ['*/ #error "\n', "\\", "??/ %s%n", "a\0b é", '"""; raise SystemExit']
    network = rb.Network()
    for name in names:
        network.output(name, network.input(name, (names[0],)))
    exported = rb.export(network, tmp_path, name="Net_2")
    assert sorted(x.name for x in tmp_path.iterdir()) == ["Net_2.h", "Net_2.py", "libNet_2.so"]
    module, inputs = module_of(exported), {name: random(3, seed=n) for n, name in enumerate(names)}
    np.testing.assert_equal(module.run(inputs), inputs)
    with pytest.raises(module.InputError, match=re.escape("'??/ %s%n' has rank 2")):
        module.run(inputs | {names[2]: random(1, 1)})
    (tmp_path / "use.c").write_text(
        '#include <string.h>\n#include "Net_2.h"\n'
        "int main(void) { return NET_2_INPUTS != 5 || strcmp(Net_2_input(0)->name, NET_2_INPUT_0_NAME); }"
    )
    subprocess.run([build(exported, tmp_path / "use.c")], check=True)


def scaled(factor):
    network = rb.Network()
    network.output("y", network.input("x", (96,)) * (WEIGHTS[0] * factor))
    return network


def test_a_new_export_replaces_the_old_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    old, new = (module_of(rb.export(scaled(factor), tmp_path)) for factor in (1, 2))
    for module, factor in ((old, 1), (new, 2)):
        np.testing.assert_array_equal(module.run({"x": np.ones(96, np.float32)})["y"], WEIGHTS[0] * factor)
    assert {x.name for x in tmp_path.iterdir()} - {"__pycache__"} == {"libmodel.so", "model.h", "model.py", "notes.txt"}


@pytest.mark.parametrize("file", ["model.py", "model.h", "libmodel.so"])
def test_a_file_of_the_user_s_is_not_overwritten(file, tmp_path):
    (tmp_path / file).write_text("mine")
    with pytest.raises(rb.InputError, match=f"{file} is not from an export"):
        rb.export(scaled(1), tmp_path)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("name", ["", "../x", "a b", "2x", "class", "numpy", "os", "m", "é"])
def test_a_name_that_would_not_work_is_refused(name, tmp_path):
    with pytest.raises(rb.InputError, match="the name"):
        rb.export(scaled(1), tmp_path, name=name)


def test_a_layer_that_the_backend_lacks_is_refused_by_name(tmp_path):
    network = rb.Network()
    network.output("y", xp.abs(xp.fft.rfft(network.input("x", (8,)))))
    with pytest.raises(rb.UnsupportedError, match=r"(?s)only what tvm-cpu takes.*layer 'cast_1'.*complex64"):
        rb.export(network, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_traced_function_needs_shapes(tmp_path):
    with pytest.raises(rb.InputError, match=r"as in rb\.export\(network, folder, shapes="):
        rb.export(rb.trace(lambda x: x + 1), tmp_path)


def test_the_command_exports_a_streaming_model(tmp_path, capsys):
    path = shared_model("mww_vad_streaming")
    options = ["--name", "vad", "--example", str(path.with_name("input_0.npz")), "--json"]
    assert main(["export", str(path), "-o", str(tmp_path / "new" / "out"), *options]) == 0
    files = [*map(Path, json.loads(capsys.readouterr().out)["files"])]
    module = module_of(SimpleNamespace(module=files[-1]))
    with np.load(path.with_name("stream.npz")) as stream:
        inputs, expected = (stream[key] for key in sorted(stream))
    assert module.inputs[0].scale == rb.load(path).inputs[0].quantization.scale
    got = [module.run({module.inputs[0].name: step})[module.outputs[0].name] for step in inputs]
    np.testing.assert_array_equal(got, expected, strict=True)

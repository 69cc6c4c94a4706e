"""The OpenCL memory space, and what `tvm-opencl` does with its device."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.backends.base import Resources
from rabbet.backends.opencl import devices
from rabbet.backends.opencl.binaries import compile_binary
from rabbet.backends.opencl.commands import OpenClCommandList
from rabbet.backends.opencl.space import opencl_space
from rabbet.backends.tvm.gpu.opencl import TvmOpenCL
from rabbet.lowering.options import Options
from tests.support import need_backend, random, relative_error
from tests.support.rewriting import graph_of


@pytest.fixture(autouse=True)
def device():
    need_backend("tvm-opencl")
    return devices.find(None)


def doubler(**options):
    return rb.compile(rb.trace(lambda x: {"y": x + x}), backends=["tvm-opencl"], **options)


def on_device(x):
    array = rb.empty(x.shape, x.dtype, device="opencl")
    array.set(x)
    return array


class Cache(dict):
    put = dict.__setitem__


def test_a_cpu_device_is_used_only_when_asked_for(device):
    assert TvmOpenCL.status().default is not device.is_cpu


def test_asking_for_the_status_loads_no_tvm():
    script = "import sys, rabbet; assert 'tvm-opencl' in rabbet.available_backends(); assert 'tvm' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_device_is_chosen_by_platform_and_number(device):
    x = random(16)
    np.testing.assert_array_equal(doubler(device=device.address)(x)["y"], x + x)
    with pytest.raises(rb.BackendUnavailableError, match=f"no OpenCL device '9:9'.*'{device.address}'"):
        doubler(device="9:9")


def test_a_forked_process_gets_an_error_and_does_not_hang(monkeypatch):
    monkeypatch.setattr("os.getpid", lambda: -1)
    with pytest.raises(rb.BackendUnavailableError, match="forked"):
        doubler()


def test_float16_needs_no_extension_and_float64_does(device, monkeypatch):
    monkeypatch.setattr(devices, "devices", lambda: (replace(device, extensions=frozenset()),))
    model = rb.compile(rb.trace(lambda x: x @ random(7, 5)), backends=["tvm-opencl"], precision="float16")
    assert 1e-5 < relative_error(model(random(3, 7)), random(3, 7) @ random(7, 5)) < 2e-3
    with pytest.raises(rb.UnsupportedError, match="has no float64"):
        doubler()(random(3, dtype="float64"))


def test_sums_of_products_do_not_insist_on_fma():
    source = rb.compile(rb.trace(lambda x: x @ random(7, 5)), ["tvm-opencl"]).explain({"x": random(3, 7)}).sources()
    assert "multiply_add(" in source and "fma(" not in source


def test_mali_is_not_lent_arrays_that_its_driver_would_copy(device):
    assert replace(device, is_unified=True, vendor=0x8086, name="Iris").shares_host
    assert not replace(device, is_unified=True, vendor=devices.ARM, name="Mali-G610").shares_host


def test_a_mapped_array_is_the_host_s_memory_where_the_device_has_none_of_its_own(device):
    x, y = (rb.empty(16, "float32", device="opencl") for _ in range(2))
    assert bool(x.base_data.flags & cl.mem_flags.ALLOC_HOST_PTR) == device.is_unified
    with (view := x.map_to_host()).base:
        view[:] = random(16)
    doubler().run({"x": x}, out={"y": y}, memory="import")
    with (view := y.map_to_host()).base:
        np.testing.assert_array_equal(view, 2 * random(16))


def test_device_inputs_give_device_outputs():
    x = random(16)
    np.testing.assert_array_equal(doubler()(on_device(x))["y"].get(), x + x)


@pytest.mark.parametrize("part", [slice(4, 20), slice(1, 17), slice(None, None, -2)], ids=str)
def test_parts_of_device_arrays_are_read_and_written(part):
    x, before = random(32), random(32, seed=1)
    model, out = doubler(), on_device(before)
    model.run({"x": on_device(x)[part]}, out={"y": out[part]})
    before[part] = 2 * x[part]
    np.testing.assert_array_equal(out.get(), before)


def test_host_memory_is_imported_where_the_device_shares_it(device):
    model, x, out = doubler(), rb.empty(16), rb.empty(16)
    buffers = {"y": out}
    if not device.shares_host:
        with pytest.raises(rb.MemoryImportError):
            model.run({"x": x}, out=buffers, memory="import")
        return
    for seed in range(3):
        x[:] = random(16, seed=seed)
        model.run({"x": x}, out=buffers, memory="import")
        np.testing.assert_array_equal(out, x + x)


def test_contexts_in_several_threads_keep_their_arguments_apart():
    model = doubler()

    def work(seed):
        with model.context() as context:
            return all(np.array_equal(context(x := random(16, seed=seed + 4 * turn))["y"], x + x) for turn in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_a_launch_that_the_driver_refuses_is_an_error(monkeypatch):
    real = OpenClCommandList.launch
    monkeypatch.setattr(
        OpenClCommandList, "launch", lambda self, x, groups, size, *rest: real(self, x, 1, 2**30, *rest)
    )
    with pytest.raises(rb.Error, match="clEnqueueNDRangeKernel gave INVALID_WORK"):
        rb.compile(rb.trace(lambda x: x + 1), backends=["tvm-opencl"])(random(8))


def test_a_build_says_nothing_unless_it_fails(recwarn):
    space = TvmOpenCL(Resources(Options(), Cache())).space
    assert compile_binary('#pragma message "a remark"\n__kernel void nothing() {}', space, Cache()).image
    assert not recwarn.list
    with pytest.raises(rb.Error, match=r"(?s)did not build.*BUILD_PROGRAM_FAILURE.*undeclared_name"):
        compile_binary("__kernel void broken() { undeclared_name = 1; }", space, Cache())


def test_a_pickled_binary_runs():
    x = random(16)
    graph, backend = graph_of(lambda x: x + x, x), TvmOpenCL(Resources(Options(), Cache()))
    code = pickle.loads(pickle.dumps(backend.compile(graph)[0].code))
    result, stream = backend.space.empty(graph.outputs[0].type), backend.space.stream()
    code.bind([backend.space.store(x)], [result], None, stream)()
    stream.synchronize()
    np.testing.assert_array_equal(result.get(), x + x)


def test_too_large_an_array_is_a_clear_error():
    with pytest.raises(rb.Error, match="out of memory"):
        rb.empty(2**45, "uint8", device="opencl")


def test_equal_sketches_share_code_and_binaries_are_cached(monkeypatch):
    graph, cache = graph_of(lambda x: x @ random(8, 8) @ random(8, 8, seed=1), random(4, 8)), Cache()
    first, second = TvmOpenCL(Resources(Options(), cache)).compile(graph)
    assert first.code.versions[0] is second.code.versions[0]
    assert len(cache) == 1

    monkeypatch.setattr("rabbet.backends.opencl.driver.build", None)
    again, _ = TvmOpenCL(Resources(Options(), cache)).compile(graph)
    assert pickle.loads(pickle.dumps(again.code.versions)) == first.code.versions


def test_a_tuned_tiling_is_followed_and_an_impossible_one_is_not():
    x, weights = random(1, 6, 6, 8), random(3, 3, 8, 8)
    graph, cache = graph_of(lambda x: nn.conv2d(x, weights), x), Cache()

    def build(tuned):
        backend = TvmOpenCL(Resources(Options(), cache, tuned=tuned))
        return backend, *backend.compile(graph)

    backend, usual = build({})
    choice, other = next(backend.variants(usual, SimpleNamespace(level="rapid", best={})))
    assert other.code.source() != usual.code.source()
    assert build({usual.tuning_key: choice})[1].code.source() == other.code.source()
    backend.resources.tuned[usual.tuning_key] = choice
    assert backend.compile(graph)[0].code.source() == other.code.source()
    assert build({usual.tuning_key: {**choice, "slices": 4096}})[1].code.source() == usual.code.source()

    result, stream = backend.space.empty(graph.outputs[0].type), backend.space.stream()
    other.code.bind([backend.space.store(x)], [result], None, stream)()
    stream.synchronize()
    assert relative_error(result.get(), graph.interpret([x])[0]) < 1e-6


@pytest.fixture
def small_blocks(monkeypatch, tmp_path):
    """A device whose largest allocation is 4 KiB."""
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(opencl_space(), "largest_block", 4096)


def branching(x):
    parts = [nn.softmax(x * n) for n in range(1, 6)]
    return sum(part * xp.sum(parts[-1 - n], axis=0) for n, part in enumerate(parts))


@pytest.mark.parametrize("shapes", [{}, {"x": (range(1, 100), 24)}], ids=["fixed", "open"])
def test_an_arena_is_several_blocks_where_one_cannot_hold_it(shapes, small_blocks):
    model, reference = (rb.compile(rb.trace(branching), [name], shapes=shapes) for name in ("tvm-opencl", "reference"))
    for rows in (25, 3, 42, 11):
        x = random(rows, 24)
        assert relative_error(model(x), reference(x)) < 1e-6
        assert relative_error(model(on_device(x)).get(), reference(x)) < 1e-6
    assert model.memory["opencl"].allocated > 4 * 4096
    with pytest.raises(rb.UnsupportedError, match="allocates at most 4,096 bytes in one buffer"):
        model(random(43, 24))
    assert relative_error(model(x), reference(x)) < 1e-6

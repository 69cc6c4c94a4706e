"""Import and copy, shown by the addresses that kernels are given and by counting copies."""

import array
import weakref
from contextlib import nullcontext

import numpy as np
import pytest

import rabbet as rb
from rabbet import xp
from rabbet.backends.host import HOST
from tests.runtime.doubles import DEVICE, DeviceArray, launches
from tests.support import random

LARGE = (256, 128)


def aligned(data):
    buffer = rb.empty(data.shape, data.dtype)
    buffer[...] = data
    return buffer


def misaligned(data):
    buffer = rb.empty(data.nbytes + 4, "uint8")[4:].view(data.dtype).reshape(data.shape)
    buffer[...] = data
    return buffer


def sine(backend="sines"):
    return rb.compile(rb.trace(lambda x: {"y": xp.sin(x)}), [backend])


def strategies(report):
    return [(edge["source"], edge["target"], edge["strategy"]) for edge in report.to_dict()["edges"]]


@pytest.mark.parametrize(
    ("memory", "shape", "imported"),
    [("import", (4,), True), ("auto", LARGE, True), ("auto", (4,), False), ("copy", LARGE, False)],
)
def test_each_mode_does_what_explain_says(events, memory, shape, imported):
    model, x, y = sine(), aligned(random(*shape)), rb.empty(shape)
    assert model.run({"x": x}, out={"y": y}, memory=memory)["y"] is y
    np.testing.assert_array_equal(y, np.sin(x))
    assert (launches == [("sines", [HOST.address(x)], [HOST.address(y)])]) == imported
    assert events["host copy"] == (0 if imported else 2)
    strategy = "import" if imported else "copy"
    report = model.explain({"x": x}, out={"y": y}, memory=memory)
    assert strategies(report) == [("caller", "sines", strategy), ("sines", "caller", strategy)]
    assert {edge["bytes"] for edge in report.to_dict()["edges"]} == {x.nbytes}


def test_copy_keeps_stages_away_from_the_callers_memory_too():
    x = aligned(random(*LARGE))
    rb.compile(rb.trace(lambda x: x[x > 3]), ["watched"]).run({"x": x}, memory="copy")
    assert HOST.address(x) not in {address for _, inputs, _ in launches for address in inputs}


def test_a_large_output_is_written_where_the_caller_gets_it():
    y = sine().run({"x": random(*LARGE)})["y"]
    assert launches[0][2] == [HOST.address(y)]


AWKWARD = {
    "transposed": (lambda x: x.T, "dense"),
    "reversed": (lambda x: x[::-1], "dense"),
    "stepped": (lambda x: np.tile(x, 2)[:, ::2], "dense"),
    "broadcast": (lambda x: np.broadcast_to(x[0], x.shape), "dense"),
    "fortran": (np.asfortranarray, "dense"),
    "misaligned": (misaligned, "aligned to 64"),
    "big-endian": (lambda x: aligned(x).byteswap(inplace=True).view(">f4"), "byte order"),
}


@pytest.mark.parametrize(("make", "reason"), AWKWARD.values(), ids=AWKWARD)
@pytest.mark.parametrize("shape", [(4, 3), LARGE])
def test_awkward_inputs_are_copied_or_refused(make, reason, shape):
    model, x = sine(), make(random(*shape))
    np.testing.assert_array_equal(model(x)["y"], np.sin(np.array(x, "float32", order="C")))
    with pytest.raises(rb.MemoryImportError, match=f"input 'x'.*{reason}"):
        model.run({"x": x}, memory="import")


@pytest.mark.parametrize("kind", ["reversed", "stepped", "fortran", "misaligned"])
def test_awkward_output_buffers_are_copied_to_or_refused(kind):
    (make, reason), x = AWKWARD[kind], aligned(random(*LARGE))
    y = make(np.zeros(LARGE, "float32"))
    sine().run({"x": x}, out={"y": y})
    np.testing.assert_array_equal(y, np.sin(x))
    with pytest.raises(rb.MemoryImportError, match=f"output 'y'.*{reason}"):
        sine().run({"x": x}, out={"y": y}, memory="import")


@pytest.mark.parametrize("backend", ["watched", "reference"])
@pytest.mark.parametrize("size", [2, 200])
def test_an_output_may_go_into_its_own_input(backend, size):
    model, x = rb.compile(rb.trace(lambda x: x.T), [backend]), aligned(random(size, size))
    model.run({"x": x}, out={"output": x})
    model.context().bind({"x": x}, {"output": x}).run()
    np.testing.assert_array_equal(x, random(size, size))
    with pytest.raises(rb.MemoryImportError, match=r"overlaps an input|allocates its own outputs"):
        model.run({"x": x}, out={"output": x}, memory="import")


SHARED = np.empty(4, "float32")


@pytest.mark.parametrize(
    ("out", "problem"),
    [
        ({"c": np.empty(3, "float32")}, "no output 'c'"),
        ({"a": np.empty(4, "float32")}, r"is float32\[4\], and the output is float32\[3\]"),
        ({"a": np.empty(3)}, "is float64"),
        ({"a": np.frombuffer(bytes(12), "float32")}, "read-only"),
        ({"a": [0.0, 0.0, 0.0]}, "is a list"),
        ({"a": np.lib.stride_tricks.as_strided(SHARED, (3,), (0,))}, "broadcast"),
        ({"a": SHARED[:3], "b": SHARED[1:]}, "overlap"),
        (SHARED, "takes a dict"),
    ],
)
def test_wrong_output_buffers_are_named(out, problem):
    with pytest.raises(rb.InputError, match=problem):
        rb.compile(rb.trace(lambda x: {"a": x + 1, "b": x + 2}), ["watched"]).run({"x": random(3)}, out=out)


def test_import_through_a_reshape_leaves_earlier_outputs_intact():
    model, x = rb.compile(rb.trace(lambda x: xp.reshape(x, (-1,))), ["watched"]), aligned(random(2, 3))
    first = model.run({"x": x}, memory="import")["output"]
    x[...] = 0
    model.run({"x": x}, memory="import")
    np.testing.assert_array_equal(first, random(2, 3).ravel())


@pytest.mark.parametrize("memory", ["auto", "copy", "import"])
def test_no_call_keeps_the_callers_arrays(memory):
    model, x, y = sine(), aligned(random(*LARGE)), rb.empty(LARGE)
    model.run({"x": x}, out={"y": y}, memory=memory)
    references = weakref.ref(x.base), weakref.ref(y.base)
    del x, y
    assert [reference() for reference in references] == [None, None]


def test_buffers_come_through_dlpack_and_the_buffer_protocol():
    class OnlyDLPack:
        def __init__(self, data):
            self.__dlpack__, self.__dlpack_device__ = data.__dlpack__, data.__dlpack_device__

    x, y = random(3), array.array("f", [0, 0, 0])
    assert sine("watched").run({"x": OnlyDLPack(x)}, out={"y": y}, memory="import")["y"] is y
    assert launches == [("watched", [HOST.address(x)], [y.buffer_info()[0]])]
    np.testing.assert_array_equal(y, np.sin(x))


def test_bound_buffers_are_checked_and_bound_once(events):
    context = sine().context()
    for _ in range(2):
        x, y = rb.empty(4), rb.empty(4)
        bound = context.bind({"x": x}, {"y": y})
        events.clear()
        for seed in range(3):
            x[:] = random(4, seed=seed)
            assert bound.run()["y"] is y
            np.testing.assert_array_equal(y, np.sin(x))
        assert launches[-1] == ("sines", [HOST.address(x)], [HOST.address(y)])
        assert not events
    assert len(list(context.plans)) == 1


def test_a_binding_outlives_the_growth_of_the_arena():
    context, x = rb.compile(rb.trace(lambda x: xp.cos(xp.sin(x))), ["watched"]).context(), random(8)[::2]
    bound = context.bind({"x": x})
    first = bound.run()["output"]
    context(random(*LARGE))
    x += 1
    np.testing.assert_array_equal(bound.run()["output"], np.cos(np.sin(x.copy())))
    np.testing.assert_array_equal(first, np.cos(np.sin(random(8)[::2].copy())))


def test_backends_that_share_a_space_share_the_bytes(events):
    model = rb.compile(rb.trace(lambda x: xp.cos(xp.sin(xp.cos(x)))), ["sines", "watched"])
    x = aligned(random(4))
    model.run({"x": x}, memory="import")
    first, second, third = launches
    assert (first[2], second[2], events["host copy"]) == (second[1], third[1], 0)
    assert strategies(model.explain({"x": x}))[1:3] == [("watched", "sines", "import"), ("sines", "watched", "import")]


def test_a_concatenation_is_written_in_place():
    def function(x):
        pair = xp.concat([xp.sin(x), xp.cos(x)])
        return xp.concat([pair, xp.exp(pair)]), xp.concat([x, xp.tan(x)])

    model, x = rb.compile(rb.trace(function), ["watched"], optimize=False), random(2, 3)
    pair = np.concatenate([np.sin(x), np.cos(x)])
    for memory in ("auto", "import"):
        nested, with_input = model.run({"x": x}, memory=memory).values()
        np.testing.assert_array_equal(nested, np.concatenate([pair, np.exp(pair)]))
        np.testing.assert_array_equal(with_input, np.concatenate([x, np.tan(x)]))
    kernels = [kernel["name"] for kernel in model.explain({"x": x}).to_dict()["kernels"]]
    assert sorted(kernels) == ["concat", "cos", "exp", "sin", "tan"]


@pytest.mark.parametrize(
    ("index", "is_view"),
    [
        (np.s_[1:3], True),
        (np.s_[2, 1:], True),
        (np.s_[2, 1, 2:4], True),
        (np.s_[:, 1:], False),
        (np.s_[::2], False),
        (np.s_[1, 1, ::-1], False),
    ],
)
def test_a_contiguous_split_is_a_view(index, is_view):
    model = rb.compile(rb.trace(lambda x: xp.cos(xp.sin(x)[index])), ["watched"], optimize=False)
    x = random(4, 3, 5)
    np.testing.assert_array_equal(model(x), np.cos(np.sin(x)[index].copy()))
    assert ([kernel.name for kernel in model.explain({"x": x}).plan.launches] == ["sin", "cos"]) == is_view


def test_a_chain_needs_two_buffers_at_a_time():
    def chain(x):
        for _ in range(10):
            x = xp.sin(x)
        return x

    model = rb.compile(rb.trace(chain), ["watched"])
    model(random(1024))
    footprint = model.memory["host"]
    assert footprint.working == footprint.peak_live == footprint.allocated == 2 * 4096 + 128


def test_working_memory_comes_from_the_users_allocator():
    blocks = []

    def allocate(nbytes, alignment):
        blocks.append(rb.empty(nbytes, "uint8"))
        return memoryview(blocks[-1])

    rb.compile(rb.trace(xp.sin), ["watched"], allocators={"host": allocate})(random(4))
    (block,) = blocks
    assert 0 <= launches[0][1][0] - HOST.address(block) < block.nbytes
    for bad, problem in [(lambda n, _: rb.empty(1, "uint8"), "1 bytes"), (lambda n, _: rb.empty(n)[1:], "aligned")]:
        with pytest.raises(rb.InputError, match=f"allocator.*{problem}"):
            rb.compile(rb.trace(xp.sin), ["watched"], allocators={"host": bad})(random(4))


@pytest.mark.parametrize("arguments", [((-1,),), ((2,), "text"), ((2,), object), ((2,), "float32", "tpu")])
def test_empty_refuses_what_cannot_be(arguments):
    with pytest.raises(rb.InputError):
        rb.empty(*arguments)


def test_tensors_cross_to_a_device_and_back_once_each(events):
    model = rb.compile(rb.trace(lambda x: xp.cos(xp.sin(xp.sin(xp.cos(x))))), ["device-sines", "watched"])
    model(x := random(4))
    events.clear()
    np.testing.assert_array_equal(model(x), np.cos(np.sin(np.sin(np.cos(x)))))
    assert (events["upload"], events["replay"], events["download"], events["bind"]) == (1, 1, 1, 0)
    copies = [edge for edge in strategies(model.explain({"x": x}))[1:-1] if edge[2] == "copy"]
    assert copies == [("watched", "device-sines", "copy"), ("device-sines", "watched", "copy")]


@pytest.mark.parametrize("backends", [["on-device"], ["watched", "device-sines"]])
def test_device_inputs_give_device_outputs(backends):
    y = rb.compile(rb.trace(xp.sin), backends)(DEVICE.store(random(4, 3)).T)
    assert type(y) is DeviceArray
    np.testing.assert_array_equal(y, np.sin(random(4, 3).T.copy()))


@pytest.mark.parametrize("memory", ["auto", "import"])
def test_device_buffers_that_come_again_are_recorded_and_not_kept(events, memory):
    model, x, y = sine("on-device"), DEVICE.store(random(4)), DEVICE.store(random(4))
    for seed in range(4):
        events.clear()
        x[:] = random(4, seed=seed)
        model.run({"x": x}, out={"y": y}, memory=memory)
        np.testing.assert_array_equal(y, np.sin(x))
    assert events == {"follow": 1, "replay": 1, "lead": 1}
    assert launches[-1][1:] == ([HOST.address(x)], [HOST.address(y)])
    reference = weakref.ref(x)
    del x
    assert reference() is None


def test_import_cannot_cross_to_a_device_unless_it_shares_the_hosts_memory(events, monkeypatch):
    x = random(4)
    with pytest.raises(rb.MemoryImportError, match="in host memory, and on-device works in device memory"):
        sine("on-device").run({"x": x}, memory="import")
    monkeypatch.setattr(DEVICE, "shares_host", True)
    y = sine("on-device").run({"x": x}, memory="import")["y"]
    assert launches == [("on-device", [HOST.address(x)], [HOST.address(y)])]
    assert (events["borrow"], events["settle"], events["upload"], events["download"]) == (2, 2, 0, 0)


@pytest.mark.parametrize("backend", ["tvm-cpu", "reference"])
def test_an_input_that_is_updated_in_place_takes_no_working_memory(backend):
    network = rb.Network()
    cache, row = network.input("cache", (4096, 256)), network.input("row", (1, 256))
    network.output("next", rb.nn.update_slice(cache, row * 2, network.input("place", (), "int64"), axis=0))
    model, buffer = rb.compile(network, [backend]), rb.empty((4096, 256))
    buffer[...], inputs = 1, {"row": random(1, 256), "place": np.array(7)}
    want = np.ones_like(buffer)
    want[7] = inputs["row"] * 2
    # One that kernels cannot use where it lies is copied.
    np.testing.assert_array_equal(model.run({"cache": np.asfortranarray(buffer), **inputs})["next"], want)
    model.run({"cache": buffer, **inputs}, out={"next": buffer})
    np.testing.assert_array_equal(buffer, want)
    assert backend == "reference" or model.memory["host"].allocated < buffer.nbytes / 100


def test_a_device_reports_a_bad_index_without_a_copy(events):
    model = rb.compile(rb.trace(lambda x, places: xp.take(x, places)), ["on-device"])
    x = DEVICE.store(random(5))
    model(x, DEVICE.store(np.array([0])))
    events.clear()
    for place in (1, 5, 4, -6, 0):
        places = DEVICE.store(np.array([place]))
        with pytest.raises(rb.InputError, match="out of range") if place in (5, -6) else nullcontext():
            assert model(x, places) == x[place]
    assert not events["download"]

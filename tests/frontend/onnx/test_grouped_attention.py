"""GroupQueryAttention against ONNX Runtime, on calls whose lengths are inputs."""

import numpy as np
import pytest

import rabbet as rb
from rabbet.backends.testing.case import sample
from tests.support.onnx_models import MICROSOFT, compiled, judge, one_node

HEADS, SHARED, DEPTH = 4, 2, 16
ANGLES = sample(64, DEPTH // 2) * 3


def call(queries, capacity, lengths, keys=None, extras=(), **attributes):
    batch, keys = len(lengths), queries if keys is None else keys
    new = [
        sample(batch, n, heads * DEPTH, seed=seed)
        for seed, (n, heads) in enumerate([(queries, HEADS), (keys, SHARED), (keys, SHARED)])
    ]
    past = [sample(batch, SHARED, capacity, DEPTH, seed=seed) for seed in (3, 4)]
    operands = *new, *past, np.int32(lengths) - 1, np.int32(max(lengths)), np.cos(ANGLES), np.sin(ANGLES), None, *extras
    counts = {"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": 1}
    return one_node("GroupQueryAttention", *operands, outputs=3, fed=6, domain=MICROSOFT, **counts | attributes)


SLIDING = {"sliding_window_cache": 1, "local_window_size": 4}
CASES = {
    "a cache with room to spare": (call(1, 12, [9, 4]), 4),
    "a later chunk": (call(5, 6, [11], softcap=1.5), 11),
    "head sinks": (call(3, 8, [7], extras=[None, sample(HEADS)]), 7),
    "a smooth softmax": (call(1, 8, [7, 2], smooth_softmax=1), 2),
    "a bias": (call(2, 9, [6], extras=[sample(1, HEADS, 2, 6)], local_window_size=3), 6),
    "no new keys": (call(1, 7, [7], keys=0), 7),
    "both ways": (call(3, 2, [5], causal=0), 5),
    "a sliding cache with room": (call(1, 6, [5], **SLIDING), 5),
    "a sliding cache that is full": (call(1, 6, [7, 15], **SLIDING), 4),
    "a chunk that is longer than it": (call(9, 6, [20], extras=[sample(1, 1, 9, 20)], **SLIDING), 5),
}


@pytest.mark.parametrize("backend", ["reference", "tvm-cpu"])
@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_onnx_runtime(name, backend):
    (model, feeds), used = CASES[name]
    (y, *presents), (want, *wanted) = compiled(model, [backend]).run(feeds).values(), judge(model)(feeds)
    np.testing.assert_allclose(y, want, atol=2e-5, strict=True)
    for ours, theirs in zip(presents, wanted, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours[:, :, :used], theirs[:, :, :used], atol=2e-5)


def test_past_and_present_may_be_one_array():
    model, feeds = call(1, 3000, [9, 4])
    ours = compiled(model, ["tvm-cpu"])
    want, buffers = ours.run(feeds), {"out1": feeds["in3"], "out2": feeds["in4"]}
    got = ours.run(feeds, out=buffers, memory="import")
    np.testing.assert_equal(got, want)
    assert got["out1"] is feeds["in3"]
    with pytest.raises(rb.MemoryImportError, match="it overlaps an input"):
        ours.run(feeds, out={"out1": feeds["in4"]}, memory="import")


def test_a_length_beyond_the_cache_is_an_error():
    model, feeds = call(1, 12, [9])
    with pytest.raises(rb.InputError, match="writes past the end of an axis of size 12"):
        compiled(model, ["tvm-cpu"]).run(feeds | {"in5": np.int32([12])})

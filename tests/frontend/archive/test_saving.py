import os

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.frontend.archive import schema
from tests.support import random
from tests.support.onnx_models import parse


@pytest.fixture
def path(tmp_path):
    return tmp_path / "network.rabbet"


def run(path, *inputs):
    return rb.compile(rb.load(path), ["reference"])(*inputs)


def test_a_traced_function_is_saved_at_the_shapes_given(path):
    network = rb.trace(lambda x, n: {"sum": x + 1, "both": (n, [x * 2])})
    network.save(path, {"x": (2, 3), "n": np.zeros(4, np.int64)})
    assert [str(spec) for spec in rb.load(path).inputs] == ["float32[2, 3]", "int64[4]"]
    x, n = random(2, 3), np.arange(4)
    np.testing.assert_equal(run(path, x, n), {"sum": x + 1, "both": (n, [x * 2])})


def test_an_input_of_unknown_rank_needs_a_shape(path):
    with pytest.raises(rb.InputError, match=r"'x' is any\[...\]; give its shape or an example array"):
        rb.trace(lambda x: x).save(path)
    with pytest.raises(rb.InputError, match="no input 'y'"):
        rb.trace(lambda x: x).save(path, {"x": (1,), "y": (1,)})
    with pytest.raises(rb.InputError, match="gives 'x' -1; it takes a size"):
        rb.trace(lambda x: x).save(path, {"x": (-1, 2)})
    assert not path.exists()


def test_open_dimensions_and_computed_sizes_stay_open(path):
    rb.trace(lambda x, mask: x[mask > 0] * 2).save(path, {"x": ("n",), "mask": ("n",)})
    model = rb.compile(rb.load(path), ["reference"])
    for n in (5, 0, 1, 300):
        x, mask = random(n), random(n, seed=1)
        np.testing.assert_array_equal(model(x, mask), x[mask > 0] * 2, strict=True)


def test_an_onnx_model_is_saved_without_shapes(path):
    text = "g (float[N, M] x, float[N, M] z) => (float[N, M] y) { h = Softmax(x) y = Add(h, z) }"
    original = rb.load(parse(text))
    original.save(path)
    assert rb.load(path).inputs == original.inputs
    for shape in [(3, 7), (1, 1), (0, 4), (7, 7)]:
        x, z = random(*shape), random(*shape, seed=1)
        np.testing.assert_array_equal(run(path, x, z), rb.compile(original, ["reference"])(x, z), strict=True)


def test_both_sides_of_a_branch_on_a_size_are_saved(path):
    rb.trace(lambda x: x + 1 if x.shape[0] > 100 else x - 1).save(path, {"x": ("n",)})
    assert [run(path, np.zeros(n, np.float32))[0] for n in (1, 100, 101, 5000)] == [-1, -1, 1, 1]


def test_a_range_is_saved(path):
    rb.trace(lambda x: x + 1).save(path, {"x": (range(2, 9),)})
    assert run(path, np.zeros(8, np.float32)).shape == (8,)
    with pytest.raises(rb.InputError, match="'x'"):
        run(path, np.zeros(9, np.float32))


def test_a_network_that_needs_a_size_as_a_number_is_refused_with_the_reason(path):
    with pytest.raises(rb.InputError, match="cannot be saved with its dimensions open: it needs 'n' as a number"):
        rb.trace(lambda x: sum(x[i] for i in range(x.shape[0]))).save(path, {"x": ("n",)})


def test_a_layer_that_the_format_lacks_is_saved_as_its_expansion(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delitem(schema.OPERATORS, "sigmoid")
        rb.trace(lambda x: nn.silu(nn.sigmoid(x))).save(path, {"x": (1,)})
    assert b'"op":"sigmoid"' not in path.read_bytes()
    np.testing.assert_allclose(run(path, np.float32([0])), 0.5 / (1 + np.exp(-0.5)), 1e-6)


def test_repeated_data_is_stored_once(path):
    weights = random(100, 100)
    rb.trace(lambda x: x @ weights @ weights.copy() + xp.ones((1000, 100), dtype=x.dtype)).save(path, {"x": (1, 100)})
    assert path.stat().st_size < 1.1 * weights.nbytes


def test_equal_networks_give_equal_files_and_others_another_key(path):
    def saved(factor):
        rb.trace(lambda x: x * factor).save(path, {"x": (1,)})
        return path.read_bytes(), rb.load(path).key, run(path, np.float32([1]))

    first, again, other = saved(2), saved(2), saved(3)
    assert first == again
    assert first[1] != other[1]
    assert (first[2], other[2]) == (2, 3)


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(rb.InputError, match=r"cannot write .*network\.rabbet: No space left"):
        rb.trace(lambda x: x).save(path, {"x": (1,)})
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize("place", [".", "missing/network.rabbet"])
def test_a_path_that_cannot_be_written_is_named(tmp_path, place):
    with pytest.raises(rb.InputError, match="cannot write"):
        rb.trace(lambda x: x).save(tmp_path / place, {"x": (1,)})


def test_an_onnx_models_names_survive(path, tmp_path):
    source = tmp_path / "model.onnx"
    source.write_bytes(
        parse("g (float[N] x) => (float[N] y) { [first] h = Neg(x) [second] y = Exp(h) }").SerializeToString()
    )
    rb.load(source).save(path, {"x": (2,)})
    model = rb.compile(rb.load(path), ["reference"], keep=["h"])
    assert [(x["name"], x["op"]) for x in model.explain().to_dict()["layers"]] == [("first", "Neg"), ("second", "Exp")]
    np.testing.assert_array_equal(model.run({"x": np.float32([1, 2])})["h"], [-1, -2])

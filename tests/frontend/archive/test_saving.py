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


def test_open_dimensions_need_shapes(path):
    with pytest.raises(rb.InputError, match=r"'x' is any\[...\], and a file holds fixed shapes"):
        rb.trace(lambda x: x).save(path)
    with pytest.raises(rb.InputError, match="no input 'y'"):
        rb.trace(lambda x: x).save(path, {"x": (1,), "y": (1,)})
    with pytest.raises(rb.InputError, match="cannot have the shape"):
        rb.trace(lambda x: x).save(path, {"x": (-1, 2)})
    assert not path.exists()


def test_a_computed_size_is_refused_with_the_reason(path):
    with pytest.raises(rb.UnsupportedError, match="computes a size from the values of 'mask', in layer"):
        rb.trace(lambda x, mask: x[mask > 0]).save(path, {"x": (4,), "mask": (4,)})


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

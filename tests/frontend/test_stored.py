"""Weights that are left in a large file."""

import os
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest

import rabbet as rb
from rabbet.backends.testing.case import sample
from rabbet.runtime.compiling.pickling import dumps
from tests.support.onnx_models import parse

TABLE, NIBBLES = sample(4200, 1024), sample(301, 1001, dtype="int8").astype(ml_dtypes.int4)
GRAPH = """g (int64[1] row) => (float y, float z) {
    y = Gather(table, row)
    real = DequantizeLinear(nibbles, scale)
    z = Gather(real, row)
}"""


def saved(path, table=TABLE, external=False):
    model = parse(GRAPH, 21, table=table, nibbles=NIBBLES, scale=np.float32(2))
    onnx.save(model, path, save_as_external_data=external, location="weights")
    return path


def assert_whole(network):
    y, z = rb.compile(network, ["reference"])([300])
    np.testing.assert_array_equal(y, TABLE[300:301])
    np.testing.assert_array_equal(z, NIBBLES[300:301].astype(np.float32) * 2)


@pytest.mark.parametrize("external", [False, True])
def test_the_files_may_be_touched_or_deleted_and_a_pickle_needs_none(tmp_path, external):
    network = rb.load(saved(tmp_path / "model.onnx", external=external))
    for path in network.files:
        os.utime(path, (1, 1))
        path.unlink()
    assert_whole(network)
    assert_whole(pickle.loads(dumps(network)))


def test_a_file_that_was_written_over_is_an_error_and_never_other_weights(tmp_path):
    # These weights are in no cache, which would still have the right ones.
    network = rb.load(saved(tmp_path / "model.onnx", TABLE + 2))
    assert rb.load(saved(tmp_path / "model.onnx", TABLE + 1)).key != network.key
    with pytest.raises(rb.ModelError, match="has changed since it was loaded"):
        assert_whole(network)


def test_a_large_file_that_is_cut_short_is_refused(tmp_path):
    os.truncate(path := saved(tmp_path / "model.onnx"), TABLE.nbytes - 5)
    with pytest.raises(rb.ModelError, match="cut short"):
        rb.load(path)

"""`rb.load` of models in memory and on the hub, and what a network knows of its file."""

import gzip
import hashlib
import io
import mmap
import os
import pickle
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
import pytest

import rabbet as rb
from tests.support import random
from tests.support.onnx_models import parse
from tests.support.tflite import Layer, Subgraph, Tensor, fed, serialize

X, W = random(2, 3), random(2, 3, seed=1)
COMMIT = "c0" * 20


def proto():
    return parse("g (float[2, 3] x) => (y) { y = Add (x, w) }", w=W)


def split(location="model.onnx_data"):
    """The bytes of a model whose weights are in another file."""
    model = proto()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


def assert_adds(network):
    np.testing.assert_array_equal(rb.compile(network, ["reference"])(X), X + W)


@pytest.fixture(params=["onnx", "tflite", "rabbet"])
def path(request, tmp_path):
    path = tmp_path / f"model.{request.param}"
    if request.param == "rabbet":
        rb.trace(lambda x: x + W).save(path, {"x": X})
    elif request.param == "tflite":
        path.write_bytes(serialize(Subgraph([Layer("ADD", [fed(X), W], [Tensor()])])))
    else:
        onnx.save(proto(), path)
    return path


@pytest.mark.parametrize("hold", [bytes, bytearray, memoryview, io.BytesIO, lambda x: np.frombuffer(x, np.uint8)])
def test_a_model_loads_from_memory(path, hold):
    network = rb.load(hold(path.read_bytes()))
    assert_adds(network)
    assert (network.files, network.key) == ((), rb.load(path).key)


def test_a_buffer_may_change_or_close_after_loading(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        network = rb.load(mapped)
        mapped[:] = bytes(len(mapped))
    assert_adds(network)


def test_an_open_file_is_read_from_where_it_stands(path):
    path.write_bytes(b"prefix" + path.read_bytes())
    with path.open("rb") as file:
        file.read(6)
        network = rb.load(file)
        assert not file.closed
    assert_adds(network)
    assert network.files == (path,)


def test_a_stream_that_cannot_seek(path):
    source, sink = os.pipe()
    with open(sink, "wb") as file:
        file.write(gzip.compress(path.read_bytes()))
    with open(source, "rb") as file:
        assert_adds(rb.load(gzip.GzipFile(fileobj=file)))


def test_a_proto_is_neither_changed_nor_held():
    model = onnx.ModelProto.FromString(proto().SerializeToString().replace(b"\x01y", b"\x01\xff"))
    before = model.SerializeToString()
    network = rb.load(model)
    assert model.SerializeToString() == before
    model.Clear()
    assert_adds(network)
    assert_adds(pickle.loads(pickle.dumps(network)))


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        (b"", "the buffer is empty"),
        (b"PK and no more", "the buffer is cut short"),
        (b"\0\0\0\0TFL3", "the buffer: "),
        (io.BytesIO(b"<html>"), "the file object is a web page"),
        (io.StringIO("text"), "a file in binary mode.*not StringIO"),
        (None, "not NoneType"),
        (onnx.ModelProto(), "no graph with outputs"),
        (split(), "load the model by its path"),
        (onnx.ModelProto.FromString(split()), "load the model by its path"),
        ("hf://owner/repo/../file", "not of the form"),
    ],
    ids=lambda x: x if isinstance(x, str) else type(x).__name__,
)
def test_what_is_no_model_is_refused(given, problem):
    with pytest.raises(rb.ModelError, match=problem):
        rb.load(given)


def test_only_tflite_has_signatures():
    with pytest.raises(rb.ModelError, match="only TFLite"):
        rb.load(proto().SerializeToString(), signature="encode")


def test_a_network_lists_its_external_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(split())
    Path("model.onnx_data").write_bytes(W.tobytes())
    with open("model.onnx", "rb") as file:
        for network in (rb.load("model.onnx"), rb.load(file)):
            assert_adds(network)
            assert network.files == (tmp_path / "model.onnx", tmp_path / "model.onnx_data")


def test_metadata_is_as_onnx_runtime_has_it():
    model = proto()
    model.producer_name, model.producer_version, model.domain, model.model_version = "maker", "2.1", "org.example", 7
    model.doc_string, model.graph.doc_string = "What it is.", "What it does."
    onnx.helper.set_model_props(model, {"labels": "cat\ndog", "producer": "another", "version": ""})
    network = rb.load(model.SerializeToString())
    theirs, ours = onnxruntime.InferenceSession(model.SerializeToString()).get_modelmeta(), network.header
    assert rb.compile(network).metadata == network.metadata == theirs.custom_metadata_map != {}
    assert (ours.producer, ours.producer_version) == (theirs.producer_name, "2.1")
    for field in ("domain", "version", "description", "graph_name", "graph_description"):
        assert getattr(ours, field) == getattr(theirs, field)


def test_metadata_that_is_not_text_stays_bytes():
    model = proto()
    onnx.helper.set_model_props(model, {"keyAB": "AB"})
    assert rb.load(model.SerializeToString().replace(b"AB", b"\xff\xfe")).metadata == {r"key\xff\xfe": b"\xff\xfe"}


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def cached(cache, name, contents, *, shared, repository="models--owner--repo"):
    """Put a file into a cache as huggingface_hub does, and give its path in the snapshot."""
    digest = hashlib.sha256(contents).hexdigest()
    blob = cache / repository / "blobs" / digest[::-1]
    stored = cache / "blobs" / digest[:2] / digest if shared else blob
    stored.parent.mkdir(parents=True, exist_ok=True)
    stored.write_bytes(contents)
    if shared:
        (cache / "blobs" / ".huggingface-shared-blobs").write_text("1\n")
        link(blob, stored)
    return link(cache / repository / "snapshots" / COMMIT / name, blob)


@pytest.mark.parametrize("location", ["model.onnx_data", "weights/0.bin"])
@pytest.mark.parametrize(("model_shared", "data_shared"), [(False, True), (True, False), (True, True)])
def test_the_shared_blob_store_loads(tmp_path, location, model_shared, data_shared):
    model = cached(tmp_path / "hub", "onnx/model.onnx", split(location), shared=model_shared)
    data = cached(tmp_path / "hub", f"onnx/{location}", W.tobytes(), shared=data_shared)
    assert_adds(rb.load(model))
    assert_adds(rb.load(link(tmp_path / "linked folder", model.parent) / "model.onnx"))
    link(tmp_path / "linked files" / location, data)
    assert_adds(rb.load(link(tmp_path / "linked files" / "model.onnx", model)))


def _moved_out(path, outside):
    link(path, path.rename(outside))


ESCAPES = {
    "the snapshot's link": lambda data, blob, outside: _moved_out(data.resolve(), outside) or link(data, outside),
    "the repository's link": lambda data, blob, outside: link(blob, blob.resolve().rename(outside)),
    "the store's entry": lambda data, blob, outside: _moved_out(data.resolve(), outside),
    "a folder of the store": lambda data, blob, outside: _moved_out(data.resolve().parent, outside),
    "a file that is no entry": lambda data, blob, outside: link(
        blob, blob.resolve().rename(blob.resolve().parent / "x")
    ),
    "a store without its marker": lambda data, blob, outside: next(blob.resolve().parents[1].glob(".*")).unlink(),
    "an entry that the repository lacks": lambda data, blob, outside: link(data, data.resolve()),
    "another repository's blob": lambda data, blob, outside: link(
        data, cached(blob.parents[2], "secret", W.tobytes(), shared=True, repository="models--other--repo")
    ),
    "another cache's store": lambda data, blob, outside: link(
        blob, cached(outside, "secret", W.tobytes(), shared=True).resolve()
    ),
}


@pytest.mark.parametrize("escape", ESCAPES)
def test_no_link_leads_out_of_a_repositorys_blobs(tmp_path, escape):
    model = cached(tmp_path / "hub", "model.onnx", split(), shared=True)
    data = cached(tmp_path / "hub", "model.onnx_data", W.tobytes(), shared=True)
    ESCAPES[escape](data, Path(os.path.normpath(data.parent / data.readlink())), tmp_path / "outside")
    assert data.read_bytes() == W.tobytes()
    with pytest.raises(rb.ModelError, match="leaves the model's folder"):
        rb.load(model)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files of a repository that the test fills, and the requests that were made for them."""
    files, requests = {}, []

    def download(repository, name, revision):
        requests.append((repository, name, revision))
        if name not in files:
            raise OSError("404: no such file")
        return str(cached(tmp_path, name, files[name], shared=True))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return files, requests


@pytest.mark.parametrize(("suffix", "revision"), [("", None), ("@v1", "v1"), ("@refs/pr/3", "refs/pr/3")])
def test_a_model_on_the_hub_comes_with_its_data_from_the_same_commit(hub, suffix, revision):
    files, requests = hub
    files.update({"onnx/model.onnx": split(), "onnx/model.onnx_data": W.tobytes()})
    network = rb.load(f"hf://owner/repo{suffix}/onnx/model.onnx")
    assert_adds(network)
    assert requests == [("owner/repo", "onnx/model.onnx", revision), ("owner/repo", "onnx/model.onnx_data", COMMIT)]
    assert [path.name for path in network.files] == ["model.onnx", "model.onnx_data"]


@pytest.mark.parametrize(
    ("location", "problem", "count"),
    [("../data", "leaves the model's folder", 1), ("/data", "leaves the model's folder", 1), ("data", "404", 2)],
)
def test_data_on_the_hub_that_is_outside_or_missing(hub, location, problem, count):
    files, requests = hub
    files["onnx/model.onnx"] = split(location)
    with pytest.raises(rb.ModelError, match=f"hf://owner/repo/onnx/model.onnx: .*{problem}"):
        rb.load("hf://owner/repo/onnx/model.onnx")
    assert len(requests) == count

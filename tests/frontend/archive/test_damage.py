"""Whatever is wrong with a file, the result is a `ModelError` that names it."""

import copy
import json
from contextlib import suppress
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn
from tests.support import random


@pytest.fixture
def path(tmp_path):
    network = rb.Network()
    x, total = network.input("x", (2, 4)), network.state("total", np.zeros((2, 3), np.float32))
    y = nn.softmax(x @ random(4, 3)) + total
    network.update("total", y)
    network.output("y", nn.cond(y[0, 0] > 0, lambda: -y, lambda: y))
    network.save(tmp_path / "network.rabbet")
    return tmp_path / "network.rabbet"


@pytest.fixture
def open_path(tmp_path):
    rb.trace(lambda x: x[x > 0][1:]).save(tmp_path / "open.rabbet", {"x": (range(2, 100),)})
    return tmp_path / "open.rabbet"


def contents(path):
    with ZipFile(path) as archive:
        return json.loads(archive.read("network.json")), archive.read("tensors.bin")


def write(path, manifest, tensors, compression=ZIP_STORED):
    with ZipFile(path, "w", compression) as archive:
        archive.writestr("network.json", manifest if isinstance(manifest, str) else json.dumps(manifest))
        archive.writestr("tensors.bin", tensors)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda m: m.update(version=99), "version 99.*upgrade rabbet"),
        (lambda m: m.pop("graph"), "lacks 'graph'"),
        (lambda m: m["graph"]["nodes"][0].update(op="os.system"), "unknown operator, 'os.system'"),
        (lambda m: m["graph"]["nodes"][0]["inputs"].append(0), "matmul node has 3 operands"),
        (lambda m: m["graph"]["nodes"][0].update(inputs=[0, 50]), "value or a layer that it does not define"),
        (lambda m: m["graph"]["nodes"][0].update(inputs=[0, 0]), "inner extents differ"),
        (lambda m: m["graph"]["nodes"][1]["attributes"].update(axis="0); abort("), "where an integer belongs"),
        (lambda m: m["graph"]["nodes"][0]["outputs"][0].update(shape=[9]), "types that it declares"),
        (lambda m: m["graph"]["constants"][0].update(dtype="object"), "'object' where one of"),
        (lambda m: m["graph"]["constants"][0].update(offset=10**6), "beyond the end"),
        (lambda m: m["graph"]["inputs"][0].update(shape=[10**9, 10**9]), "over 1 TiB"),
        (lambda m: m["graph"]["outputs"].reverse() or m["graph"]["outputs"].__setitem__(1, 0), "changes its type"),
    ],
)
def test_a_manifest_that_lies_is_refused(path, change, problem):
    manifest, tensors = contents(path)
    change(manifest)
    write(path, manifest, tensors)
    with pytest.raises(rb.ModelError, match=f"network.rabbet.*{problem}"):
        rb.load(path)


def places(data, path=()):
    yield path
    for key, item in data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ():
        yield from places(item, (*path, key))


def test_a_size_that_nothing_computes_is_refused(open_path):
    manifest, tensors = contents(open_path)
    bind = next(node for node in manifest["programs"][0]["graph"]["nodes"] if node["op"] == "bind")
    manifest["sizes"].append(["symbol", "another", 0, 100])
    bind["attributes"]["symbols"] = [{"size": len(manifest["sizes"]) - 1}]
    write(open_path, manifest, tensors)
    with pytest.raises(rb.ModelError, match="a size is used before it is computed"):
        rb.load(open_path)


@pytest.mark.parametrize("fixture", ["path", "open_path"])
def test_no_field_can_cause_another_error(request, fixture):
    path = request.getfixturevalue(fixture)
    original, tensors = contents(path)
    strangers = [None, -1, 1.5, 10**30, "text", [], {}, [[]], True]
    for number, (*steps, last) in enumerate(list(places(original))[1:]):
        for stranger in strangers[number % 3 :: 3]:
            part = manifest = copy.deepcopy(original)
            for step in steps:
                part = part[step]
            part[last] = stranger
            write(path, manifest, tensors)
            with suppress(rb.ModelError):
                assert rb.load(path).inputs[0].name


def test_damaged_bytes_are_refused_or_change_nothing(path):
    whole, key = path.read_bytes(), rb.load(path).key
    ends = [*range(2, 60), *range(60, len(whole) - 250, 97), *range(len(whole) - 250, len(whole))]
    for position in ends:
        path.write_bytes(whole[:position])
        with pytest.raises(rb.ModelError, match=r"network\.rabbet"):
            rb.load(path)
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x41]) + whole[position + 1 :])
        with suppress(rb.ModelError):
            assert rb.load(path).key == key


def test_what_could_exhaust_memory_or_the_stack_is_refused(path):
    manifest, tensors = contents(path)
    write(path, manifest, tensors, ZIP_DEFLATED)
    with pytest.raises(rb.ModelError, match="compressed"):
        rb.load(path)
    write(path, "[" * 100_000, tensors)
    with pytest.raises(rb.ModelError, match="damaged"):
        rb.load(path)


def test_another_kind_of_zip_file_is_named(tmp_path):
    np.savez(tmp_path / "arrays.npz", x=np.zeros(1))
    with pytest.raises(rb.ModelError, match=r"arrays\.npz.*no \.rabbet file"):
        rb.load(tmp_path / "arrays.npz")

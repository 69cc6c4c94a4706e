"""The promise that every later release opens these files."""

import json
from zipfile import ZipFile

import numpy as np
import pytest

import rabbet as rb
from rabbet.frontend.archive import schema
from rabbet.graph import Quantization
from tests.frontend.archive import specimen
from tests.support import ROOT


@pytest.mark.parametrize("version", range(1, schema.VERSION + 1))
def test_a_file_of_each_version_gives_the_outputs_that_it_gave_then(version):
    network = rb.load(specimen.FOLDER / f"version_{version}.rabbet")
    got = specimen.outputs(network)
    with np.load(specimen.FOLDER / f"version_{version}.npz") as want:
        assert list(got) == list(want["names"])
        for position, (name, output) in enumerate(got.items()):
            np.testing.assert_allclose(output, want[str(position)], 1e-5, 1e-6, err_msg=name, strict=True)
    assert network.inputs[1] == rb.Spec("levels", (4,), np.dtype("int8"), Quantization(0.5, -3))
    assert network.outputs[0].quantization == Quantization((1.0, 2.0, 3.0, 4.0), (0, 1, 2, 3), 0)
    layers = rb.compile(network, ["reference"]).explain({}).to_dict()["layers"]
    assert ("the conv", "conv") in [(layer["name"], layer["op"]) for layer in layers]


def test_the_operators_change_only_with_the_version():
    with ZipFile(specimen.FOLDER / f"version_{schema.VERSION}.rabbet") as archive:
        nodes = json.loads(archive.read("network.json"))["programs"][0]["graph"]["nodes"]
    pinned = {node["op"]: set(node["attributes"]) for node in nodes}
    assert {name: set(signature.attributes) for name, signature in schema.OPERATORS.items()} == pinned


def test_the_manual_lists_every_operator_with_its_attributes():
    lines = (ROOT / "docs" / "file-format.md").read_text("utf-8").splitlines()
    for name, signature in schema.OPERATORS.items():
        assert any(all(f"`{word}`" in line for word in (name, *signature.attributes)) for line in lines), name


def test_todays_operators_fit_the_format(tmp_path):
    specimen.network().save(tmp_path / "x.rabbet")
    np.testing.assert_equal(specimen.outputs(rb.load(tmp_path / "x.rabbet")), specimen.outputs(specimen.network()))


def test_migrations_bring_an_old_file_up_to_date(tmp_path, monkeypatch):
    def rename(manifest):
        manifest["programs"][0]["graph"]["nodes"][0]["op"] = "cos"
        return manifest

    rb.trace(lambda x: rb.xp.sin(x)).save(tmp_path / "old.rabbet", {"x": ()})
    monkeypatch.setitem(schema.MIGRATIONS, schema.VERSION + 1, rename)
    monkeypatch.setattr(schema, "VERSION", schema.VERSION + 2)
    assert rb.compile(rb.load(tmp_path / "old.rabbet"), ["reference"])(np.float32(0)) == 1


@pytest.mark.parametrize(("shape", "version"), [((2, 3), 1), (("batch", 3), 2)])
def test_a_file_has_the_oldest_version_that_can_hold_it(tmp_path, shape, version):
    rb.trace(lambda x: rb.xp.sin(x)).save(tmp_path / "x.rabbet", {"x": shape})
    with ZipFile(tmp_path / "x.rabbet") as archive:
        assert json.loads(archive.read("network.json"))["version"] == version
    assert rb.load(tmp_path / "x.rabbet").inputs[0].shape == shape

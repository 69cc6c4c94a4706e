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
    layers = rb.compile(network, ["reference"]).explain().to_dict()["layers"]
    assert ("the conv", "conv") in [(layer["name"], layer["op"]) for layer in layers]


def test_the_operators_change_only_with_the_version():
    with ZipFile(specimen.FOLDER / f"version_{schema.VERSION}.rabbet") as archive:
        nodes = json.loads(archive.read("network.json"))["graph"]["nodes"]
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
        manifest["graph"]["nodes"][0]["op"] = "cos"
        return manifest

    rb.trace(lambda x: rb.xp.sin(x)).save(tmp_path / "old.rabbet", {"x": ()})
    monkeypatch.setitem(schema.MIGRATIONS, schema.VERSION + 1, rename)
    monkeypatch.setattr(schema, "VERSION", schema.VERSION + 2)
    assert rb.compile(rb.load(tmp_path / "old.rabbet"), ["reference"])(np.float32(0)) == 1

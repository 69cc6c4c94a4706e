import json
from dataclasses import dataclass

import numpy as np
import pytest

import rabbet as rb
from rabbet import xp
from rabbet.cli import main
from rabbet.frontend.network import Built
from rabbet.graph import Quantization
from tests.support.onnx_models import parse


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def data(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def rabbet(capsys):
    """Runs a command line."""

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def identity():
    """Saves a model that gives back its one input."""

    def save(shape, dtype="float32", quantization=None):
        specs = ([rb.Spec(name, shape, np.dtype(dtype), quantization)] for name in "xy")
        rb.Network.from_recipe(lambda inputs, state: Built({"y": inputs["x"]}), *specs).save("identity.rabbet")

    return save


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, identity):
    """An empty folder with a few models in it."""
    monkeypatch.chdir(tmp_path)
    rb.trace(lambda a, b: {"difference": a - b, "log": xp.log(a)}).save("two.rabbet", {"a": (3,), "b": (3,)})
    graph = "g (int64[batch, length] ids, int64 rate) => (int64[batch, length] y) { [scale] y = Mul(ids, rate) }"
    (tmp_path / "open.onnx").write_bytes(parse(graph).SerializeToString())
    identity((1, 4), "int8", Quantization(0.5, -10))
    return tmp_path

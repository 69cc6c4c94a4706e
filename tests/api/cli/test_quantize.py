"""`rabbet quantize`."""

import numpy as np
import pytest
from PIL import Image

import rabbet as rb
from rabbet import nn
from rabbet.runtime.quantizing import speed
from tests.support import random, relative_error

PICTURES = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
INPUTS = PICTURES.astype("float32") / 255
OPTIONS = "-o small.rabbet --goal size -b reference"


@pytest.fixture(autouse=True)
def model(folder, monkeypatch):
    monkeypatch.setattr(speed, "_SECONDS", 0)
    network = rb.trace(lambda x: nn.conv2d(nn.relu(nn.conv2d(x, random(3, 3, 3, 32))), random(1, 1, 32, 8)))
    network.save("net.rabbet", {"x": ("batch", 8, 8, 3)})
    (folder / "photos" / "cats").mkdir(parents=True)
    (folder / "photos" / "labels.txt").write_text("cat")
    for number, picture in enumerate(PICTURES):
        Image.fromarray(picture).save(f"photos/cats/{number}.png")
    np.savez("batch.npz", x=INPUTS)
    np.save("stack.npy", INPUTS[:, None])


@pytest.mark.parametrize("samples", ["photos", "batch.npz", "stack.npy"])
def test_samples_come_from_images_or_arrays(rabbet, samples):
    outcome = rabbet(f"quantize net.rabbet {samples} {OPTIONS} --json")
    assert (outcome.data["samples"], outcome.data["budget"]) == (12, 0.995) and outcome.data["score"] >= 0.995
    assert outcome.err.count("scaled from 0 to 1") == (samples == "photos")
    got, want = (rb.compile(rb.load(x), ["reference"])(INPUTS) for x in ("small.rabbet", "net.rabbet"))
    assert 1e-4 < relative_error(got, want) < 0.03


def test_the_report_is_printed(rabbet):
    out = rabbet(f"quantize net.rabbet batch.npz {OPTIONS} --float-layer conv_1 --budget none").out
    assert all(x in out for x in ("1 float", "weights", "time", "cosine of output", "no budget", "asked to stay"))


def test_weights_alone_need_no_samples(rabbet):
    assert "neither the error nor the time" in rabbet("quantize net.rabbet --scheme weights8 -o small.rabbet").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"net.rabbet {OPTIONS}", "needs samples"),
        (f"net.rabbet photos/cats/0.png {OPTIONS}", "at least 8 samples"),
        (f"net.rabbet batch.npz wrong.npy {OPTIONS}", "wrong.npy: input 'x' has shape (3,)"),
        (f"net.rabbet empty {OPTIONS}", "has no .npz or .npy file"),
        (f"net.rabbet absent.npz {OPTIONS}", "cannot read absent.npz"),
        ("net.rabbet batch.npz -o net.rabbet", "would destroy"),
        ("net.rabbet photos -o photos/cats/3.png", "would destroy"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(rabbet, folder, line, message):
    (folder / "empty").mkdir()
    np.save("wrong.npy", np.zeros(3, "float32"))
    outcome = rabbet(f"quantize {line}")
    assert outcome.status == 1 and message in outcome.err
    assert not (folder / "small.rabbet").exists()

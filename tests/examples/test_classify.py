import re
import runpy
import sys

import numpy as np
import pytest
import skimage.data
from PIL import Image

from tests.support import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "classify.py"))


def test_the_default_photo_is_a_cat(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["classify.py"])
    EXAMPLE["main"]()
    best, *_, backends, latency = capsys.readouterr().out.splitlines()
    assert "cat" in best
    assert backends.startswith("backends: ")
    assert "reference" not in backends
    assert re.fullmatch(r"latency: [\d.]+ ms", latency)


def test_a_photo_is_read_as_it_is_shown(tmp_path):
    orientation = Image.Exif()
    orientation[0x0112] = 6
    sideways = Image.fromarray(skimage.data.chelsea()).transpose(Image.Transpose.ROTATE_90).convert("RGBA")
    sideways.save(tmp_path / "cat.png", exif=orientation)
    np.testing.assert_array_equal(EXAMPLE["read_photo"](tmp_path / "cat.png"), EXAMPLE["read_photo"](None))


def test_a_missing_photo_is_named(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["classify.py", str(tmp_path / "dog.jpg")])
    with pytest.raises(SystemExit, match="1"):
        EXAMPLE["main"]()
    assert "dog.jpg" in capsys.readouterr().err

"""No command writes over a file that it reads."""

import os
from pathlib import Path

import numpy as np
import pytest

WRITERS = ["run -o", "explain --html", "explain --dot", "profile --trace", "profile --html", "tune --budget 0 --export"]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("target", ["two.rabbet", "./in.npz", "link", "twin"])
def test_the_model_and_the_inputs_are_kept(rabbet, writer, target):
    np.savez("in.npz", a=np.ones(3, "float32"), b=np.ones(3, "float32"))
    os.symlink("two.rabbet", "link")
    os.link("in.npz", "twin")
    before = Path(target).read_bytes()
    outcome = rabbet(f"{writer} {target} two.rabbet in.npz -b reference")
    assert outcome.status == 1 and "would destroy" in outcome.err and Path(target).read_bytes() == before


def test_so_are_the_labels_and_another_result(rabbet):
    Path("labels").write_text("a\nb\nc\n")
    assert "this command reads" in rabbet("run two.rabbet --labels labels -o labels").err
    assert "this command also writes" in rabbet("explain two.rabbet --html page --dot page").err

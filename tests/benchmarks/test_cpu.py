import json

import numpy as np
import pytest

from benchmarks import agreement, cpu, engines, harness, models
from tests.support import shared_model


def test_a_model_is_checked_and_measured_against_its_peer(tmp_path, capsys):
    shared_model("tiny_resnet8_f32")
    quickly = ["--backends", "reference", "--threads", "1", "--rounds", "2", "--seconds", "0"]
    assert cpu.main(["tiny_resnet8_f32", "no_such_model", *quickly, "--json", str(tmp_path / "results.json")]) == 1
    report = json.loads((tmp_path / "results.json").read_text())
    (row,) = report["results"]
    assert {name: len(result["rounds"]) for name, result in row["results"].items()} == {"rabbet": 2, "LiteRT": 2}
    assert list(report["failures"]) == ["no_such_model"]
    assert "geometric mean" in capsys.readouterr().out


def test_wrong_outputs_are_not_timed():
    shared_model("mnist_cntk")
    judge = engines.judge(models.load("mnist_cntk"))
    with pytest.raises(harness.Disagreement, match="wrong: output 0"):
        harness.compare({"wrong": judge}, lambda name, outputs: agreement.close(outputs, [x + 1 for x in outputs]))


def test_floats_may_be_rounded_and_integers_may_not():
    assert agreement.close([np.float32([1.00001])], [np.float32([1])]) is None
    assert agreement.close([np.float32([np.nan])], [np.float32([1])])
    assert agreement.close([np.int32([100001])], [np.int32([100000])])

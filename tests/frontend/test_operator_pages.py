"""The docs' tables follow the code."""

import re
import runpy
from operator import attrgetter

import onnx
import pytest

from rabbet import nn, xp
from rabbet.frontend.onnx.registry import NEWEST_OPSET
from tests.support import ROOT

DOCS = ROOT / "docs"


@pytest.mark.skipif(onnx.defs.onnx_opset_version() != NEWEST_OPSET, reason="this release of onnx has other operators")
def test_the_operator_page_is_current():
    page = runpy.run_path(str(DOCS / "write_operators.py"))["page"]()
    assert (DOCS / "operators.md").read_text() == page, "run python docs/write_operators.py"


def test_every_layer_is_listed():
    assert set(nn.__all__) <= set(re.findall(r"`(\w+)`", (DOCS / "graph-api.md").read_text()))


def test_the_counterparts_of_arm_nns_layers_exist():
    names = re.findall(r"`(nn|xp)\.([\w.]+)", (DOCS / "from-arm-nn.md").read_text())
    assert len(names) > 80
    for module, name in names:
        attrgetter(name)({"nn": nn, "xp": xp}[module])

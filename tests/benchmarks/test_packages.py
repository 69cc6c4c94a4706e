"""Published packages give the same results on rabbet as on their own engine, which `measure` checks."""

import pytest

from benchmarks import packages
from benchmarks.clients import CLIENTS

LIGHT = {"magika": 20, "fastembed": 2}
"""With how many requests each gets. The others need rabbet[clients]."""


@pytest.mark.parametrize("name", [x if x in LIGHT else pytest.param(x, marks=pytest.mark.large) for x in CLIENTS])
def test_a_package_gives_the_same_results(name):
    row = packages.measure(name, LIGHT.get(name, 2))
    assert all(0 < row.in_engine[engine] <= row.total[engine] for engine in ("rabbet", "own engine"))

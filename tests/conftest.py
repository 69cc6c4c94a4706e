import os
import tempfile

import pytest

import rabbet as rb


def pytest_configure(config):
    # One empty cache for the whole run, which the workers of pytest-xdist inherit.
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="rabbet-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["RABBET_CACHE_DIR"] = cache.name


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and "tvm-cuda" not in rb.available_backends():
        pytest.skip("needs an NVIDIA GPU and rabbet[cuda]")

"""Other people's array code compiles unchanged, and agrees with what it gives on NumPy."""

import os
import subprocess
import sys

import array_api_extra as extra
import numpy as np
import pytest
from einops import array_api as einops
from scipy import fft, integrate, special, stats

import rabbet as rb

SCIPY = {
    "special.softmax": lambda x: special.softmax(x, axis=-1),
    "special.log_softmax": lambda x: special.log_softmax(x, axis=0),
    "special.logsumexp": lambda x: special.logsumexp(x, axis=1),
    "stats.zscore": lambda x: stats.zscore(x, axis=1),
    "stats.gmean": lambda x: stats.gmean(x, axis=1),
    "stats.skew": lambda x: stats.skew(x, axis=1),
    "stats.kurtosis": lambda x: stats.kurtosis(x, axis=1),
    "integrate.trapezoid": lambda x: integrate.trapezoid(x, dx=0.5),
    "fft.rfft": lambda x: fft.rfft(x, n=8),
}

OTHERS = {
    "extra.cov": extra.cov,
    "extra.kron": lambda x: extra.kron(x, x[:2, :2]),
    "extra.pad": lambda x: extra.pad(x, (1, 2), constant_values=3.0),
    "extra.sinc": extra.sinc,
    "extra.at": lambda x: extra.at(x)[1:3, ::2].add(5, copy=True),
    "extra.create_diagonal": lambda x: extra.create_diagonal(x, offset=1),
    "einops.rearrange": lambda x: einops.rearrange(x, "(a b) (c d) -> c (b d) a", a=2, d=3),
    "einops.reduce": lambda x: einops.reduce(x, "a (b 2) -> b a", "max"),
    "einops.repeat": lambda x: einops.repeat(x, "a b -> (a 2) b c", c=3),
    "einops.pack": lambda x: einops.pack([x, x[:, 0]], "a *")[0],
}


def check(function):
    model = rb.compile(rb.trace(function))
    # The second call reuses the plan, so nothing of the first call's elements may have gone into it.
    for x in np.random.default_rng(0).uniform(0.5, 4, (2, 4, 6)):
        np.testing.assert_allclose(model(x), function(x), rtol=1e-10, atol=1e-12, strict=True)


@pytest.mark.parametrize("name", OTHERS)
def test_a_library_function_compiles(name):
    check(OTHERS[name])


@pytest.fixture(scope="module")
def scipy_log():
    """SciPy takes other arrays than NumPy's only if a variable is set before it is imported, hence a new process."""
    environment = {**os.environ, "SCIPY_ARRAY_API": "1"}
    return subprocess.run([sys.executable, "-P", __file__], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("name", SCIPY)
def test_a_scipy_function_compiles(name, scipy_log):
    assert f"{name} agrees" in scipy_log.stdout.splitlines(), scipy_log.stderr


if __name__ == "__main__":
    for name, function in SCIPY.items():
        check(function)
        print(name, "agrees")

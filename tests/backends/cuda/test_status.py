"""What a machine with an NVIDIA card is told to install. These need no GPU."""

import pytest

from rabbet.backends import cuda
from rabbet.backends.cuda import driver


@pytest.mark.parametrize(
    ("version", "capability", "extra"),
    [(13000, 90, "cuda"), (13000, 75, "cuda"), (13000, 61, "cuda12"), (12040, 90, "cuda12")],
)
def test_the_advice_suits_the_card_and_the_driver(version, capability, extra, monkeypatch):
    monkeypatch.setattr(driver, "version", lambda: version)
    monkeypatch.setattr(driver, "devices", lambda: (driver.Device(0, "a card", capability, 20, 49152),))
    monkeypatch.setattr(cuda, "find_spec", lambda name: None)
    assert f"rabbet[{extra}]" in cuda.status.__wrapped__().detail

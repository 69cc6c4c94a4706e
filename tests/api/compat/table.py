"""Comparing what one call does on two modules: its result, the types in that, or the class of its exception."""

import warnings
from enum import Enum
from typing import NamedTuple

import numpy as np


class Raised(NamedTuple):
    classes: list[str]
    """Its own class first."""
    message: str


def outcome(call, *arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return call(*arguments)
        except Exception as error:
            return Raised([kind.__name__ for kind in type(error).__mro__], str(error))


def assert_same(ours, theirs):
    assert type(ours) is type(theirs), (ours, theirs)
    if isinstance(theirs, Raised):
        assert theirs.classes[0] in ours.classes, (ours, theirs)
    elif isinstance(theirs, np.ndarray):
        assert (ours.dtype, ours.shape, ours.flags.writeable) == (theirs.dtype, theirs.shape, theirs.flags.writeable)
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    elif isinstance(theirs, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), (ours, theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert not isinstance(theirs, Enum)
        assert ours == theirs


def check(name, call, ours, theirs):
    """A call whose name starts with "refuses" must raise, and no other may, so that a slip in the table shows."""
    wanted = outcome(call, theirs)
    assert isinstance(wanted, Raised) == name.startswith("refuses"), wanted
    assert_same(outcome(call, ours), wanted)

"""Timing the libraries' algorithms on a card that others use too."""

from itertools import chain, count, repeat

from rabbet.backends.cupy.algorithms.benchmarks import least_times


def timer(first, rest):
    return chain(first, repeat(rest)).__next__


def test_an_algorithm_whose_first_times_are_disturbed_still_wins():
    assert least_times([timer([], 12), timer([900, 2100, 400], 10)]) == [12, 10]


def test_a_slow_algorithm_is_given_up_once_two_times_agree():
    assert least_times([timer([], 10), timer([50, 51], 1)]) == [10, 50]


def test_times_that_never_agree_end_with_the_least():
    assert least_times([(2**n for n in count()).__next__]) == [1]

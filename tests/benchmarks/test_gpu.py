from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import gpu_traffic
from benchmarks.gpu import _Turns


def test_no_case_is_timed_until_all_have_compiled_or_failed():
    turns, events = _Turns(3), []

    def measure(fails):
        with turns.case() as wait:
            events.append("compiled")
            if fails:
                raise ValueError
            wait()
            events.append("timed")

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(measure, fails) for fails in (False, True, False)]
    assert [future.exception() is not None for future in futures] == [False, True, False]
    assert events == ["compiled"] * 3 + ["timed"] * 2


@pytest.mark.parametrize("name", gpu_traffic.RANGES)
def test_every_timed_request_has_a_new_shape_within_the_warmed_range(name):
    requests = gpu_traffic.requests(name, 200, seed=0)
    assert len(set(requests) - set(gpu_traffic.corners(name))) == 200
    assert all(
        n in allowed for sizes in requests for n, allowed in zip(sizes, gpu_traffic.RANGES[name].values(), strict=True)
    )

import subprocess
import sys

import pytest

from benchmarks import gpu_traffic
from benchmarks.harness import alone


def test_other_cases_are_suspended_while_one_is_timed_and_go_on_after_it_fails():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:

        def time_and_fail():
            with alone():
                other.stdin.write(b"\n")
                other.stdin.flush()
                other.wait(0.3)

        with pytest.raises(subprocess.TimeoutExpired):
            time_and_fail()
        assert other.wait(60) == 0


@pytest.mark.parametrize("name", gpu_traffic.RANGES)
def test_every_timed_request_has_a_new_shape_within_the_warmed_range(name):
    requests = gpu_traffic.requests(name, 200, seed=0)
    assert len(set(requests) - set(gpu_traffic.corners(name))) == 200
    assert all(
        n in allowed for sizes in requests for n, allowed in zip(sizes, gpu_traffic.RANGES[name].values(), strict=True)
    )

import json
from itertools import islice

import numpy as np
import pytest

from benchmarks import traffic
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize("name", ["minilm", "piper", "kokoro", "lstm", "silero_vad", "nms"])
def test_no_request_comes_twice(name):
    workload = WORKLOADS[name]
    requests = list(islice(workload.requests(np.random.default_rng(0)), 1 + workload.count))
    assert len({b"".join(x.tobytes() for x in request.values()) for request in requests}) == 1 + workload.count


def test_a_workload_is_checked_and_measured_against_its_peers(tmp_path):
    path = tmp_path / "results.json"
    assert traffic.main(["nms", "--threads", "1", "--scale", "0.05", "--no-openvino", "--json", str(path)]) == 0
    (row,) = json.loads(path.read_text())["results"]
    assert (row["plans"], len(row["times"]["rabbet"]), len(row["times"]["ONNX Runtime"])) == (1, 5, 5)

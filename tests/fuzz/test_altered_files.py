from collections import Counter

from tests.fuzz.files import outcome
from tests.support import shared_model


def test_altered_files_run_or_give_one_of_our_errors(tmp_path):
    shared_model("mnist_cntk")
    outcomes = Counter(outcome(seed, tmp_path, ["reference"]) for seed in range(100))
    assert outcomes["ran"] > 10 and outcomes["ModelError"] > 10

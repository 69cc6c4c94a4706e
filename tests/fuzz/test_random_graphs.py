import numpy as np
import pytest

from rabbet.graph import dtypes
from rabbet.lowering.rewrites import arithmetic
from tests.fuzz import open_sizes
from tests.fuzz.judging import expect
from tests.fuzz.running import Way, failures, ways
from tests.fuzz.steps import generate
from tests.support import BACKENDS, need_backend


def assert_right(seeds, chosen):
    reports = [report for seed in seeds for report in failures(seed, chosen)]
    assert not reports, "\n\n".join(reports)


def test_rewrites_keep_the_results():
    assert_right(range(200), ways(["reference"]))


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "reference"])
def test_a_backend_agrees_with_reference(backend):
    need_backend(backend)
    assert_right(range(10), [Way((backend,))])


def test_graphs_that_are_split_between_backends_agree_with_reference():
    assert_right(range(10, 20), [Way(("xla", "tvm-cpu"), split=True)])


@pytest.mark.parametrize("backend", BACKENDS)
def test_graphs_with_open_sizes_agree_with_reference(backend):
    need_backend(backend)
    seeds, way = range(25 if backend == "tvm-cpu" else 5), Way((backend,) * (backend != "reference"))
    reports = [report for seed in seeds for report in open_sizes.failures(seed, [way])]
    assert not reports, "\n\n".join(reports)


def test_most_open_graphs_hold_at_several_sizes_and_many_compute_some():
    cases = {seed: open_sizes.generate(seed) for seed in range(60)}
    assert np.mean([len(list(open_sizes.trials(seed, case))) >= 3 for seed, case in cases.items()]) > 0.8
    assert np.mean([any(node.binds_sizes for node in case.graph.nodes) for case in cases.values()]) > 0.2


def test_a_wrong_rewrite_is_caught_and_shrunk_to_its_node(monkeypatch):
    monkeypatch.setitem(arithmetic._POWERS, 2, lambda x: x * x * 1.0001)
    seeds = (seed for seed in range(1000) if "= pow(" in str(generate(seed).graph))
    report = next(report for seed in seeds for report in failures(seed, [Way()]))
    assert report.count(" = ") == 1
    assert "= pow(" in report


def test_the_slack_is_tight_for_most_single_precision_results():
    outputs = [want for seed in range(30) for want in expect(generate(seed), 60) if want.values.dtype == dtypes.float32]
    finite = [(want.slack[kept], want.values[kept]) for want in outputs if (kept := np.isfinite(want.values)).any()]
    assert np.mean([np.mean(slack <= 1e-4 * np.abs(values).max()) for slack, values in finite]) > 0.9


@pytest.mark.gpu
@pytest.mark.parametrize(
    "seed", [20241, 20254, 20770], ids=["-inf from a convolution", "the far tail of GELU", "NaN beside a window"]
)
def test_special_numbers_on_cupy(seed):
    assert_right([seed], [Way(("cupy",))])

"""Tuning, on a backend whose variants take the time that they declare."""

import errno
import json
import os
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import rabbet as rb
from rabbet import xp
from rabbet.backends import host
from rabbet.runtime.compiling.disk_cache import Cache
from rabbet.runtime.compiling.records import KernelRecord, Records, records_path, store, stored_records
from rabbet.runtime.tuning import run
from tests.runtime import processes
from tests.runtime.doubles import Watched, events, launches
from tests.support import need_backend, random

INPUTS = {"x": random(8)}
SECONDS = {"plain": 0.010, "slow": 0.020, "fast": 0.005, "wrong": 0.001, "as fast": 0.00499}
clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now, monotonic=lambda: clock.now)


class Tunable(Watched):
    name, throughput = "tunable", 1e9

    def item(self, kernel):
        kernel = replace(super().item(kernel), tuning_key=kernel.name)
        return self._as(kernel, self.resources.tuned.get(kernel.name, {"way": "plain"})["way"])

    def variants(self, kernel, trials):
        for way in ["slow"] if trials.level == "rapid" else ["slow", "wrong", "fast", "as fast"]:
            yield {"way": way}, self._as(kernel, way)

    def _as(self, kernel, way):
        return replace(kernel, code=replace(kernel.code, choice=way))

    def after_launch(self, choice, outputs):
        events[choice] += 1
        clock.now += SECONDS[choice]
        if choice == "wrong":
            outputs[0][0] += 0.01


class Quick(Watched):
    name, throughput = "quick", 1e9

    def after_launch(self, choice, outputs):
        clock.now += 0.002


@pytest.fixture(autouse=True)
def _set_up(add_backends, cache_folder, monkeypatch):
    add_backends(Tunable, Quick)
    for module in (host, run):
        monkeypatch.setattr(module, "time", clock)


def model(*backends):
    return rb.compile(rb.trace(lambda x: xp.cos(xp.sin(xp.sin(x)))), backends or ["tunable"])


def ways(model):
    events.clear()
    np.testing.assert_array_equal(model(**INPUTS), np.cos(np.sin(np.sin(INPUTS["x"]))))
    return {way for way in SECONDS if events[way]}


def test_a_variant_is_kept_only_if_it_is_right_and_clearly_faster():
    tuned = model()
    assert ways(tuned) == {"plain"}
    result = rb.tune(tuned, INPUTS)
    assert ways(tuned) == ways(model()) == {"fast"}
    assert [(x.name, x.launches, x.tried, x.wrong) for x in result.kernels] == [("sin", 2, 4, 1), ("cos", 1, 4, 1)]
    assert (result.before, result.after) == pytest.approx((0.03, 0.015))
    assert str(result).splitlines()[-1].split() == ["whole", "model", "-", "-", "-", "30", "ms", "15", "ms"]
    json.dumps(result.to_dict())


def test_variants_that_win_alone_but_slow_the_model_are_dropped(monkeypatch):
    def after_launch(self, choice, outputs, usual=Tunable.after_launch):
        usual(self, choice, outputs)
        if choice == "fast" and launches[-1][1] == launches[-2][2]:
            clock.now += 0.02

    monkeypatch.setattr(Tunable, "after_launch", after_launch)
    result = rb.tune(model(), INPUTS)
    assert ways(model()) == {"plain"} and result.after == pytest.approx(result.before)
    assert sum(x.tried for x in result.kernels) == 8
    assert sum(x.tried for x in rb.tune(model(), INPUTS).kernels) == 0


def test_the_budget_goes_first_to_the_kernel_that_costs_most():
    result = rb.tune(model(), INPUTS, budget=0.78)
    assert [(x.name, x.tried) for x in result.kernels] == [("sin", 1), ("cos", 0)]


def test_ctrl_c_keeps_what_was_found_and_the_next_run_resumes():
    def interrupt(share, text):
        if events["fast"]:
            raise KeyboardInterrupt

    first = rb.tune(model(), INPUTS, progress=interrupt)
    assert first.interrupted and "interrupted" in str(first)
    assert ways(model()) == {"fast", "plain"}
    second = rb.tune(model(), INPUTS)
    assert sum(x.tried for x in (*first.kernels, *second.kernels)) == 8
    assert ways(model()) == {"fast"}


def test_a_region_moves_to_the_backend_that_was_measured_to_be_faster():
    (placement,) = rb.tune(model("tunable", "quick"), INPUTS, level="rapid").placements
    assert placement.backend == "quick"
    assert ways(model("tunable", "quick")) == set()
    for layer in model("tunable", "quick").explain(INPUTS).to_dict()["layers"]:
        assert layer["backend"] == "quick"
        assert "30 ms with this region there, and 6 ms on quick" in layer["refused"]["tunable"]


def test_a_region_that_stays_shows_the_times_too():
    rb.tune(model("quick", "tunable"), INPUTS)
    for layer in model("quick", "tunable").explain(INPUTS).to_dict()["layers"]:
        assert layer["backend"] == "quick" and "30 ms" in layer["refused"]["tunable"]


def test_records_outlast_the_cache_and_travel_in_one_file(tmp_path, monkeypatch):
    rb.tune(model(), INPUTS)
    Cache().clear()
    rb.export_records(tmp_path / "records.json")
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path / "another machine"))
    assert ways(model()) == {"plain"}
    rb.import_records(tmp_path / "records.json")
    assert ways(model()) == {"fast"}


def test_records_of_the_first_version_stay_readable(tmp_path):
    (tmp_path / "old.json").write_text(
        '{"format": "rabbet-tuning", "version": 1, "placements": {"k": {"backend": "xla", "seconds": {"xla": 1}}},'
        ' "kernels": {"sin": {"choice": {"way": "slow"}, "seconds": 0.5, "tried": ["f"]}}}'
    )
    rb.import_records(tmp_path / "old.json")
    assert ways(model()) == {"slow", "plain"}


@pytest.mark.parametrize("text", ["", "[]", '{"format": "rabbet-tuning", "version": 2}'])
def test_records_that_cannot_be_read_are_reported_and_never_overwritten(text):
    records_path().parent.mkdir()
    records_path().write_text(text)
    with pytest.raises(rb.InputError, match=r"tuning\.json"):
        rb.import_records(records_path())
    with pytest.warns(RuntimeWarning, match="compiling without them"):
        assert ways(model()) == {"plain"}
        with pytest.raises(rb.InputError, match=r"tuning\.json"):
            rb.tune(model(), INPUTS)
    assert records_path().read_text() == text


def test_a_process_that_is_killed_while_it_saves_loses_no_record():
    rb.tune(model(), INPUTS)
    before = stored_records()
    writer = processes.start("""
        import os, signal
        from rabbet.runtime.compiling.records import KernelRecord, Records, store
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
        store(Records({"other": KernelRecord({"way": "fast"}, 1.0)}))
    """)
    writer.communicate()
    assert writer.returncode < 0 and stored_records() == before
    store(Records({"later": KernelRecord()}))
    assert stored_records().kernels.keys() == {*before.kernels, "later"}


def test_processes_that_save_at_once_keep_each_others_records():
    code = """
        import sys
        from rabbet.runtime.compiling.records import KernelRecord, Records, store
        for number in range(20):
            store(Records({f"{sys.argv[1]} {number}": KernelRecord()}))
    """
    for writer in [processes.start(code, name) for name in "abc"]:
        processes.finish(writer)
    assert len(stored_records().kernels) == 60


def test_on_a_full_disk_tuning_says_so_and_keeps_the_old_records(monkeypatch):
    def fail(file):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    rb.tune(model(), INPUTS, level="rapid")
    before = records_path().read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(rb.Error, match="No space left"):
        rb.tune(model(), INPUTS)
    assert records_path().read_bytes() == before


@pytest.mark.parametrize("option", [{"level": "max"}, {"budget": 0}, {"budget": "long"}], ids=str)
def test_wrong_options_are_named(option):
    with pytest.raises(rb.InputError, match=next(iter(option))):
        rb.tune(model(), INPUTS, **option)


@pytest.mark.parametrize("backend", ["tvm-cpu", "tvm-opencl"])
def test_a_real_kernel_is_tuned_and_stays_right(backend, monkeypatch):
    monkeypatch.setattr(host, "time", time)
    need_backend(backend)
    weights, x = random(48, 64), random(24, 48)
    tuned = rb.compile(rb.trace(lambda x: x @ weights), [backend])

    calls = []

    def stop_after_two(share, text):
        calls.append(text)
        if len(calls) > 2:
            raise KeyboardInterrupt

    (row,) = rb.tune(tuned, {"x": x}, level="rapid", progress=stop_after_two).kernels
    assert row.tried > 0 and row.wrong == 0 and len(stored_records().kernels) == 1
    np.testing.assert_allclose(tuned(x), x @ weights, atol=1e-4)

"""rabbet inside somebody else's process: their imports, signals, threads and limits."""

import gc
import os
import threading
from importlib.util import find_spec

import numpy as np
import pytest

import rabbet as rb
from rabbet import xp
from rabbet.backends import registry
from rabbet.backends.base import Status
from rabbet.backends.tvm.cpu import TvmCpu
from tests.runtime import processes

COMPILE = "rb.compile(rb.trace(lambda x: xp.exp(x) * 0 + 3), [backend])(np.ones(5, 'f4')).sum()"


@pytest.mark.parametrize(("backend", "module"), [("tvm-cpu", "tvm.tirx"), ("xla", "jax._src.lax.lax")])
def test_ctrl_c_during_the_first_compile_can_be_retried(backend, module, cache_folder):
    code = f"""
        import signal, sys
        backend = {backend!r}
        signal.signal(signal.SIGINT, signal.default_int_handler)

        class Interrupter:
            def find_spec(self, name, *rest):
                if name == {module!r} and not pressed:
                    pressed.append(name)
                    signal.raise_signal(signal.SIGINT)

        pressed = []
        sys.meta_path.insert(0, Interrupter())
        try:
            {COMPILE}
        except KeyboardInterrupt:
            print("interrupted", {COMPILE})
    """
    assert processes.run(code) == "interrupted 15.0"


def test_compiling_does_not_import_torch(tmp_path, cache_folder):
    (tmp_path / "torch.py").write_text("print('imported')")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); backend = 'tvm-cpu'; print({COMPILE}); import torch"
    assert processes.run(code).split() == ["15.0", "imported"]


@pytest.mark.parametrize("backend", ["tvm-cpu", "xla"])
def test_a_thread_compiles_after_the_main_one_has_returned(backend, cache_folder):
    code = f"""
        import threading
        backend = {backend!r}

        def serve():
            threading.main_thread().join()
            print({COMPILE})

        threading.Thread(target=serve).start()
    """
    assert processes.run(code) == "15.0"


def test_the_default_threads_keep_to_the_cpu_quota(monkeypatch):
    assert find_spec("loky.backend.context")
    monkeypatch.setattr("loky.backend.context._cpu_count_cgroup", lambda count: 1)
    assert rb.compile(rb.trace(xp.exp)).settings.options.threads == 1


def test_a_burst_of_callers_leaves_few_contexts_and_threads(monkeypatch):
    w, x, callers = np.ones((256, 256), "float32"), np.ones((256, 256), "float32"), 40
    model = rb.compile(rb.trace(lambda x: x @ w @ w), ["tvm-cpu"], threads=2)
    model(x)
    threads, one = threading.active_count(), model.memory["host"].allocated
    barrier, adopt = threading.Barrier(callers), rb.Context.adopt
    monkeypatch.setattr(rb.Context, "adopt", lambda *args: (barrier.wait(60), adopt(*args))[1])
    burst = [threading.Thread(target=model, args=(x,)) for _ in range(callers)]
    for thread in burst:
        thread.start()
    for thread in burst:
        thread.join()
    most = max(4, os.cpu_count()) + 1
    assert model.memory["host"].allocated <= most * one and threading.active_count() <= threads + most


def test_a_missing_compiler_is_reported(monkeypatch):
    monkeypatch.setattr(TvmCpu, "status", classmethod(lambda cls: Status(False, "TVM is not installed")))
    registry._load.cache_clear()
    try:
        with pytest.warns(RuntimeWarning, match="'tvm-cpu' cannot be used.*slower: TVM is not installed"):
            model = rb.compile(rb.trace(xp.exp))
        assert "TVM is not installed" in str(model.explain({"x": np.ones(3)}))
    finally:
        registry._load.cache_clear()


def test_xla_unloads_executables_before_the_mappings_run_out(monkeypatch):
    from rabbet.backends.xla import mappings

    model = rb.compile(rb.trace(lambda x: xp.sort(xp.exp(x)) + xp.sum(x)), ["xla"])

    gc.collect()

    def run(length):
        np.testing.assert_array_equal(model(np.zeros(length)), np.ones(length))
        return mappings.in_use()

    start = [run(length) for length in range(2, 6)]
    each = (start[-1] - start[1]) / 2
    monkeypatch.setattr(mappings, "limit", lambda: 2 * (start[-1] + 4 * each))
    assert each > 0 and max(run(length) for length in [*range(6, 30), 2]) < start[-1] + 12 * each

import errno
import os
import stat
import time

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, xp
from rabbet.frontend.network import Built
from rabbet.runtime.compiling.disk_cache import Cache
from tests.runtime import processes
from tests.runtime.doubles import Watched
from tests.support import need_backend, random, shared_model

pytestmark = pytest.mark.usefixtures("cache_folder")

WEIGHTS, X = random(128, 64), random(2, 128)


def dense(backend="watched"):
    return rb.compile(rb.trace(lambda x: xp.sin(x @ WEIGHTS)), [backend])


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_the_cache_never_serves_another_model(events, monkeypatch):
    one = np.float32([1, -1])
    cases = [
        (lambda x: x * 2, {}, [2, -2]),
        (lambda x: x * 3, {}, [3, -3]),
        (lambda x: x * 3, {"optimize": False}, [3, -3]),
        (lambda x: x * 3, {"threads": 7}, [3, -3]),
        (lambda x: [x * 3], {}, [[3, -3]]),
        (lambda x: nn.leaky_relu(x, 0.5), {}, [1, -0.5]),
        (lambda x: nn.leaky_relu(x, 0.25), {}, [1, -0.25]),
    ]
    for _ in range(2):
        for function, options, want in cases:
            assert np.array(rb.compile(rb.trace(function), ["watched"], **options)(one)).tolist() == want
        assert events["compile"] == len(cases)
    monkeypatch.setattr(Watched, "fingerprint", "another version")
    rb.compile(rb.trace(cases[0][0]), ["watched"])(one)
    assert events["compile"] == len(cases) + 1


@pytest.mark.parametrize("backend", ["watched", "on-device"])
def test_a_network_with_a_key_loads_its_plans_without_tracing(backend):
    traces = []

    def model():
        def recipe(inputs, state):
            traces.append(1)
            y = inputs["x"] @ WEIGHTS
            return Built({"y": y[y > 0]})

        network = rb.Network.from_recipe(recipe, [rb.Spec("x")], [rb.Spec("y")])
        network.key = "a file's hash"
        return rb.compile(network, [backend])

    np.testing.assert_array_equal(model()(X), model()(X))
    assert len(traces) == 1
    assert model()(-X).size == (X @ WEIGHTS < 0).sum()


def test_plans_share_one_copy_of_a_weight_on_disk():
    model = dense()
    model.warm([{"x": (rows, 128)} for rows in (2, 3, 4)])
    usage = Cache().usage()
    assert (usage["plans"].entries, usage["weights"].entries) == (3, 1)
    Cache().clear()
    assert {kind.entries for kind in Cache().usage().values()} == {0}


DAMAGE = {
    "removed": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "altered": lambda path: path.write_bytes(path.read_bytes()[:-9] + b"different"),
    "writable by others": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("kind", ["plans", "weights"])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_rebuilt(events, kind, damage):
    with dense() as model:
        want = model(X)
    damage(*entries(Cache().folder / kind))
    for _ in range(2):
        np.testing.assert_array_equal(dense()(X), want)
        assert events["compile"] == 2


def test_an_entry_under_another_name_is_not_believed():
    cache = Cache()
    cache.put("a", b"1"), cache.put("b", b"2")
    first, second = entries(cache.folder)
    first.write_bytes(second.read_bytes())
    assert [cache.get("a"), cache.get("b")] in ([None, b"2"], [b"1", None])


def test_the_cache_is_private(cache_folder):
    dense()(X)
    assert {stat.S_IMODE(path.stat().st_mode) for path in [cache_folder, *cache_folder.rglob("*")]} == {0o700, 0o600}


def test_the_entries_used_longest_ago_make_room(monkeypatch):
    monkeypatch.setenv("RABBET_CACHE_MB", "1")
    cache = Cache()
    for number in range(20):
        cache.put(str(number), bytes(200_000))
        for path in entries(cache.folder):
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert cache.get("0") is not None
        assert cache.usage()["kernels"].bytes <= cache.limit
    assert cache.get("19") is not None and cache.get("1") is None
    cache.put("too large", bytes(2 << 20))
    assert cache.get("too large") is None and cache.get("0") is not None


def test_a_cache_that_cannot_be_made_is_done_without(cache_folder):
    cache_folder.write_text("a file is in the way")
    np.testing.assert_array_equal(dense()(X), np.sin(X @ WEIGHTS))


@pytest.mark.parametrize("fault", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_is_done_without(cache_folder, monkeypatch, fault):
    def fail(*arguments):
        raise OSError(fault, os.strerror(fault))

    monkeypatch.setattr(os, "replace", fail)
    np.testing.assert_array_equal(dense()(X), np.sin(X @ WEIGHTS))
    assert entries(cache_folder) == []


def test_a_writer_that_is_killed_leaves_the_old_entry(monkeypatch):
    Cache().put("key", b"old")
    writer = processes.start("""
        import os, signal
        from rabbet.runtime.compiling.disk_cache import Cache
        os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
        Cache().put("key", b"new")
    """)
    writer.communicate()
    assert writer.returncode < 0 and Cache().get("key") == b"old"
    (partial,) = Cache().folder.rglob("*.partial")
    os.utime(partial, (0, time.time() - 86400))
    monkeypatch.setenv("RABBET_CACHE_MB", "99")
    Cache().put("other", b"")
    assert not partial.exists()


@pytest.mark.parametrize("backend", ["reference", "tvm-cpu"])
def test_eight_processes_compile_one_model_at_once(backend):
    code = """
        import multiprocessing, sys
        import rabbet.backends.tvm.cpu.compiler
        weights = np.full((128, 64), 2, "float32")
        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(8)

        def work():
            barrier.wait()
            for _ in range(3):
                assert (rb.compile(rb.trace(lambda x: x @ weights), sys.argv[1:])(weights.T) == 512).all()

        workers = [context.Process(target=work) for _ in range(8)]
        for worker in workers:
            worker.start()
        print({worker.join() or worker.exitcode for worker in workers})
    """
    assert processes.run(code, backend) == "{0}"
    # The kernels are the product, and the loop that launches it.
    assert [kind.entries for kind in Cache().usage().values()] == [1, 2 * (backend == "tvm-cpu"), 1]


def test_a_new_process_runs_a_cached_file_without_its_compilers():
    need_backend("tvm-cpu")
    code = """
        import sys
        network = rb.load(sys.argv[1])
        if sys.argv[2] == "warm":
            rb.runtime.compiling.plan_cache.specialize = None
        model = rb.compile(network)
        print(model.run(model.example_inputs()), sep="")
        print(sorted(sys.modules.keys() & {"jax", "tvm", "cupy"}))
    """
    cold, warm = (processes.run(code, shared_model("mnist_cntk"), state) for state in ("cold", "warm"))
    assert warm.splitlines()[:-1] == cold.splitlines()[:-1]
    assert warm.splitlines()[-1] in ("[]", "['cupy']")

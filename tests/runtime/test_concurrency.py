import asyncio
import gc
import inspect
import multiprocessing
import pickle
import threading
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, wait

import numpy as np
import pytest

import rabbet as rb
from rabbet import xp
from rabbet.runtime.running.submit_queue import PATIENCE, SubmitQueue
from tests.runtime import processes
from tests.runtime.doubles import DEVICE, Watched
from tests.support import need_backend, random

WEIGHTS = random(16, 16)


def layers(backend, **options):
    need_backend(backend)
    return rb.compile(rb.trace(lambda x: xp.tanh(x @ WEIGHTS) @ WEIGHTS), [backend], **options)


@pytest.fixture
def gate(monkeypatch):
    """Holds every kernel of the doubles until it is set."""
    gate = threading.Event()
    gate.reached = threading.Event()
    monkeypatch.setattr(Watched, "after_launch", lambda *_: (gate.reached.set(), gate.wait(60)))
    yield gate
    gate.set()


def one_worker(function=xp.negative, backend="watched"):
    return rb.compile(rb.trace(function), [backend], threads=1024)


@pytest.mark.parametrize("memory", ["auto", "copy"])
@pytest.mark.parametrize("place", [np.array, DEVICE.store])
def test_a_submitted_array_may_be_overwritten_at_once(gate, memory, place):
    model, x = one_worker(backend="on-device"), place(np.int64([2**32]))
    futures = [model.submit({"x": x}, memory=memory) for _ in range(2)]
    x[:] = 0
    gate.set()
    assert [future.result()["output"].tolist() for future in futures] == [[-(2**32)]] * 2


def test_futures_carry_errors_and_work_with_asyncio():
    model = one_worker(lambda x, i: xp.take(x, i))

    async def main():
        assert (await asyncio.wrap_future(model.submit({"x": [5, 6], "i": [1]})))["output"] == 6
        for inputs, problem in [({"x": [5], "i": [1]}, "out of range"), ({"x": [5]}, "missing")]:
            with pytest.raises(rb.InputError, match=problem):
                await asyncio.wrap_future(model.submit(inputs))

    asyncio.run(main())
    with pytest.raises(rb.InputError, match="priority"):
        model.submit({"x": [5], "i": [0]}, priority="urgent")


def test_waiting_calls_can_be_cancelled_and_close_cancels_the_rest(gate):
    model = one_worker()
    running, cancelled, waiting = (model.submit({"x": 1}) for _ in range(3))
    gate.reached.wait(60)
    assert cancelled.cancel() and not running.cancel()
    waiting.add_done_callback(lambda _: gate.set())
    model.close()
    assert running.result(0) == {"output": -1} and waiting.cancelled()
    assert not wait([cancelled, waiting], 0).not_done


def test_high_goes_first_and_low_is_not_starved():
    pool, order, gate = SubmitQueue(1), [], threading.Event()
    started = threading.Event()
    pool.submit(lambda: (started.set(), gate.wait(60)), "low")
    started.wait(60)
    priorities = ["low"] * 3 + ["normal"] * 3 + ["high"] * 40
    futures = [pool.submit(lambda x=priority: order.append(x), priority) for priority in priorities]
    gate.set()
    wait(futures)
    assert order[: PATIENCE + 3] == ["high"] * PATIENCE + ["low", "normal", "high"]
    assert set(order[-5:]) == {"high"}


def test_the_pool_is_bounded_and_its_threads_end():
    pool, barrier, before = SubmitQueue(2), threading.Barrier(2), set(threading.enumerate())
    futures = [pool.submit(lambda: (barrier.wait(60), threading.current_thread())[1], "normal") for _ in range(2)]
    gate = threading.Event()
    futures += [pool.submit(lambda: (gate.wait(60), threading.current_thread())[1], "normal") for _ in range(6)]
    workers = set(pool._workers)
    assert len(workers) <= 2
    gate.set()
    # A worker may find that the other has taken every job.
    for worker in workers | {future.result() for future in futures}:
        worker.join(60)
    assert set(threading.enumerate()) <= before


def growth(work, rounds):
    """Bytes and threads gained over some rounds, after as many again to settle."""
    readings = []
    tracemalloc.start()
    try:
        for _ in range(3):
            for number in range(rounds):
                work(number)
            gc.collect()
            readings.append(np.array([tracemalloc.get_traced_memory()[0], threading.active_count()]))
    finally:
        tracemalloc.stop()
    # A leak shows in every stretch. Python's own tables, such as that of interned names, grow in rare leaps.
    return np.diff(readings, axis=0).min(axis=0)


def test_runs_leave_memory_and_threads_flat():
    model, x = layers("tvm-cpu"), random(4, 16)
    model(x)
    gained, threads = growth(lambda _: model.run({"x": x}), 30_000)
    assert gained < 30_000 and threads <= 0


def test_compiling_and_closing_leave_memory_and_threads_flat():
    def round(_):
        with layers("tvm-cpu", threads=2) as model:
            model.submit({"x": random(4, 16)}).result()

    round(0)
    gained, threads = growth(round, 100)
    assert gained < 100_000 and threads <= 0


def test_a_model_pickles_with_its_state_however_deep_it_is(events):
    network = rb.Network()
    y = network.input("x", ()) + network.state("last", np.float32(0))
    for _ in range(1500):
        y = xp.cos(y)
    network.update("last", y), network.output("y", y)
    model = rb.compile(network, ["watched"])
    model(1.0)
    events.clear()
    copy = pickle.loads(pickle.dumps(model))
    assert copy.plans is not model.plans and events["compile"] == 0
    assert copy._default.state == model._default.state != {"last": 0}
    assert copy(2.0) == model(2.0)


def test_a_traced_model_runs_in_a_spawned_process():
    model, x = layers("tvm-cpu"), random(4, 16)
    want = model(x)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        np.testing.assert_array_equal(pool.submit(model, x).result(), want)


@pytest.mark.parametrize(("backend", "outcome"), [("tvm-cpu", "works"), ("xla", "says why")])
def test_a_fork_after_use_works_or_says_why(backend, outcome):
    need_backend(backend)
    code = """
        import os, signal, sys, threading
        x = np.ones((256, 256), "float32")
        model = rb.compile(rb.trace(lambda x: x @ x), [sys.argv[1]], threads=2)
        context = model.context()
        bound = context.bind({"x": x})
        bound.run(), model.submit({"x": x}).result()
        # A thread that the child will not have holds the context.
        (holder := threading.Thread(target=context.lock.acquire)).start()
        holder.join()
        if child := os.fork():
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        signal.alarm(60)
        try:
            results = bound.run()["output"], model.submit({"x": x}).result()["output"], model(x[:8, :8]) * 32
            print("works" if all((y == 256).all() for y in results) else "wrong")
        except rb.BackendUnavailableError as error:
            assert "spawn" in str(error) and sys.argv[1] not in rb.available_backends()
            print("says why")
        model.close()
        # As multiprocessing's workers end. JAX would wait for its threads if the interpreter were shut down.
        sys.stdout.flush()
        os._exit(0)
    """
    assert processes.run(code, backend) == outcome


def test_the_host_program_is_left_as_it_was(cache_folder):
    code = """
        import gc, logging, os, signal, sys, warnings
        import jax

        def snapshot():
            root = logging.getLogger()
            settings = dict(jax.config.values), np.geterr(), sys.getrecursionlimit(), signal.getsignal(signal.SIGINT)
            return settings, os.sched_getaffinity(0), sys.excepthook, root.level, list(root.handlers), gc.isenabled()

        before = snapshot()
        for backend in rb.available_backends():
            network = rb.Network()
            network.output("y", (x := network.input("x", (64, 64))) @ x)
            rb.compile(network, [backend], threads=2)(np.ones((64, 64), "float32"))
            assert snapshot() == before, backend
        print(jax.numpy.asarray(np.ones(1)).dtype)
    """
    assert processes.run(code) == "float32"


@pytest.mark.parametrize(("limit", "most"), [("MOST_WAITING", 3), ("MOST_WAITING_BYTES", 3 * 64)])
def test_a_full_queue_refuses_until_there_is_room(limit, most, gate, monkeypatch):
    monkeypatch.setattr(inspect.getmodule(SubmitQueue), limit, most)
    model, inputs = layers("watched", threads=1024), {"x": random(1, 16)}
    futures = [model.submit(inputs)]
    while not futures[0].running():
        time.sleep(0.01)
    futures += [model.submit(inputs) for _ in range(3)]
    with pytest.raises(rb.QueueFullError, match="3 calls"):
        model.submit(inputs)
    assert futures.pop().cancel()
    futures.append(model.submit(inputs))
    gate.set()
    assert all(future.result()["output"].shape == (1, 16) for future in futures)

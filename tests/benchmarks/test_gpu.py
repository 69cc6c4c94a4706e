from concurrent.futures import ThreadPoolExecutor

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

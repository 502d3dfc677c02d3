"""A program's state, at ten times the usual size, on its way to workers."""

import time

import pytest
from gauges import Gauges

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(params=["0", "1"], ids=["children", "supervised"])
def peak(request, scripts, monkeypatch):
    """Run a program whose checks are its own, and return the most megabytes that it held."""
    monkeypatch.setenv("ROVING_SUPERVISED", request.param)

    def run(source, **options):
        began = time.monotonic()
        with Gauges(0.1) as gauges:
            said = scripts.output(source, **options)
        print(f"\n{time.monotonic() - began:.1f} s, {gauges.most_megabytes:.0f} MB at most. {said}")
        return gauges.most_megabytes

    return run


@pytest.mark.parametrize("interactive", [False, True], ids=["script", "notebook"])
def test_workers_share_a_global_array_of_a_gigabyte(peak, interactive):
    source = """
        import numpy as np, roving
        def total(_): return DATA.sum()
        if __name__ == "__main__":
            DATA = np.ones(2**27)
            roving.init(workers_per_job=8)
            with roving.Pool(8) as pool:
                for _ in range(3):
                    assert pool.map(total, range(8), 1) == [2**27] * 8
    """
    assert peak(source, interactive=interactive) < 4600


def test_a_dictionary_of_three_million_entries_keeps_its_shared_rows(peak):
    source = """
        import roving
        def look_up(key): return TABLE[str(key)], TABLE["0"] is FIRST
        if __name__ == "__main__":
            TABLE = {str(key): [key] for key in range(3_000_000)}
            FIRST = TABLE["0"]
            with roving.Pool(2) as pool:
                assert pool.map(look_up, [5, 2_999_999]) == [([5], True), ([2_999_999], True)]
    """
    assert peak(source) < 3000


def test_five_hundred_modules_each_have_the_drivers_values(peak, tmp_path):
    functions = "".join(f"def f{n}(x, memo=[]): return x + VALUE\n" for n in range(20))
    for number in range(500):
        (tmp_path / f"part{number}.py").write_text(f"VALUE, TABLE = 0, {{}}\n{functions}")
    source = """
        import importlib, roving
        def parts(): return [importlib.import_module(f"part{n}") for n in range(500)]
        def total(_): return sum(part.f3(part.TABLE["key"]) for part in parts())
        if __name__ == "__main__":
            for part in parts():
                part.VALUE = part.TABLE["key"] = 1
            with roving.Pool(2) as pool:
                assert pool.map(total, range(2)) == [1000, 1000]
    """
    assert peak(source) < 400


@pytest.mark.parametrize("interactive", [False, True], ids=["script", "notebook"])
def test_three_thousand_functions_and_their_globals_travel(peak, interactive):
    source = "".join(f"G{n}=[1]\ndef f{n}(): return G{n}[0]\n" for n in range(3000))
    source += f"""\
import roving
def total(_): return sum(f() for f in [{",".join(f"f{n}" for n in range(3000))}])
if __name__ == "__main__":
    with roving.Pool(2) as pool:
        for _ in range(3):
            assert pool.map(total, range(2)) == [3000, 3000]
"""
    assert peak(source, interactive=interactive) < 400


@pytest.mark.parametrize("interactive", [False, True], ids=["script", "notebook"])
def test_a_hundred_pools_in_a_row_leave_nothing_behind(peak, interactive):
    source = """
        import gc, logging, psutil, roving
        def first(_):
            LOCK.acquire(), LOCK.release(), logging.debug("read")
            return DATA[0]
        def held():
            gc.collect()
            own = psutil.Process()
            return own.memory_info().rss >> 20, own.num_fds(), own.num_threads()
        if __name__ == "__main__":
            LOCK, readings = roving.Lock(), []
            logging.basicConfig(filename="log", level="DEBUG")
            for number in range(100):
                DATA = bytearray([number]) * 20_000_000
                with roving.Pool(1) as pool:
                    assert pool.map(first, [0]) == [number]
                readings.append(held())
            early, late = (map(min, *part) for part in (readings[20:30], readings[-10:]))
            print(growth := [after - before for before, after in zip(early, late)])
            assert growth[0] < 15 and growth[1] < 8 and growth[2] < 4, growth
    """
    assert peak(source, interactive=interactive) < 600

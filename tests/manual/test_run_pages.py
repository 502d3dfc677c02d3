"""The pages about runs and settings, really run."""

import pytest
from reading import KEEPS_A_POOL, wait_for_workers

import roving

pytestmark = pytest.mark.timeout(600)


def test_runs(reader, stopping):
    reader.instead |= {"walk 64": "walk 2", "invitation 8": "invitation 2"}
    reader.write("train.py", KEEPS_A_POOL)
    reader.follow("roving status")
    stopping("walk")
    wait_for_workers("walk", 1)
    reader.follow("roving logs")
    wait_for_workers("walk", 2)
    reader.write("enough", "")
    assert "Had enough." in reader.follow("roving run")

    (reader.folder / "enough").unlink()
    reader.follow("roving invite")
    wait_for_workers("walk", 1)
    reader.follow("roving worker")
    reader.start("roving worker")
    reader.start("python3 invitation")
    wait_for_workers("walk", 5)

    reader.python(
        given="import functools, roving; train = lambda seed: 2 * seed", then="assert value == 6"
    )
    reader.follow()


def test_chains(reader):
    reader.instead |= {"--name policy": "--name policy --steps 1 --set episode_steps=20"}
    reader.write("prepare.py", "open('data', 'w').write('7')")
    reader.write("report.py", "print(open('data').read())")
    assert "report: finished." in reader.follow("first =")
    given = """
        import roving
        prepare = lambda: open("data", "w").write("10")
        train = lambda seed: seed + int(open("data").read())
    """
    reader.python(given, then="assert (scores, last.logs()) == ([10, 11, 12], '10\\n')")
    assert "seeds has 3 runs: 3 finished." in reader.follow()


def test_configure(reader):
    reader.save("roving.toml")
    assert "--partition=gpu" in reader.shell("roving run --dry-run --on hpc true")
    assert "--partition=debug" in reader.shell(reader.steps.popleft().text)
    assert "ok      Workers" in reader.follow()


def test_checkpoints(reader):
    script = reader.steps.popleft().text.replace("1000", "4").replace("sleep(10)", "sleep(0)")
    reader.write("count.py", script)
    (reader.folder / "runs/count").mkdir(parents=True)
    reader.write("runs/count/step.txt", "2")
    reader.follow()
    assert [row["step"] for row in roving.Run("count").metrics()] == [2, 3]

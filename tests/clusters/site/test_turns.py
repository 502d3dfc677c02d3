"""More processes or replicas than the site lets a user submit."""

from engines import squeue

import roving

LIMIT = "the site's limit on submitted jobs is reached"


def test_processes_take_turns(use):
    use("slurm", qos="submit5")
    processes = [roving.Process(target=abs, args=(n,)) for n in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8


def test_a_group_that_cannot_fit_gives_its_machines_back(user):
    options = "--option=qos=submit5", "--option=start_timeout=15", "--replicas=6"
    said = user("run", "--on=slurm", *options, "true", status=1).stdout
    assert "The group cannot start" in said
    assert LIMIT in said
    assert not squeue("--states=pending")

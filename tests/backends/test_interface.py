"""What the rest of Roving asks of a backend, as far as that needs no engine."""

import pytest

from roving import backends
from roving._runs import lookup
from roving._runs.record import Record
from roving._runs.status import judge
from roving.backends import JobStatus

pytestmark = pytest.mark.pure


def backend(name, **options):
    return backends.create(*lookup.settings_of(name, {"dry_run": True, **options}))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("docker", {"image": "i", "volume": ["results"]}),
        ("kubernetes", {"image": "i"}),
        ("slurm", {}),
        ("ssh", {"hosts": ["node1"]}),
        ("ray", {"pip": True}),
    ],
)
def test_preparing_resolves_the_settings_of_another_backend(name, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = backend(name, **options)
    before = first.settings
    prepared = first.prepare(())
    assert first.settings == first.drivers.settings == before
    assert prepared.settings == prepared.drivers.settings == prepared.workers.settings != before


@pytest.mark.parametrize(
    ("driver", "workers", "can"),
    [
        (("kubernetes", {"namespace": "a"}), ("kubernetes", {"namespace": "a", "user": "1"}), True),
        (("kubernetes", {"namespace": "a"}), ("kubernetes", {"namespace": "b"}), False),
        (("ray", {"address": "a:1"}), ("ray", {"address": "b:1"}), False),
        (("ssh", {"hosts": ["a"]}), ("ssh", {"hosts": ["b"]}), True),
        (("ssh", {"hosts": ["a"]}), ("docker", {}), False),
        (("docker", {}), ("local", {}), True),
        (("slurm", {}), ("kubernetes", {}), True),
    ],
)
def test_where_a_driver_can_start_workers(driver, workers, can):
    ours, theirs = (backend(name, **options) for name, options in (driver, workers))
    assert ours.can_start_workers_on(theirs) is can


def test_only_the_engine_can_say_that_a_run_was_out_of_memory():
    record = Record(
        name="a",
        command=[],
        code_hash="",
        packages={},
        state="failed",
        exit_status=137,
        error="Its own error.",
    )
    killed = JobStatus.exited(137, out_of_memory=True)
    assert "OOMKilled" in judge(killed, record).reason
    quoting = killed._replace(reason="was killed after this:\n\nA pod was OOMKilled")
    assert judge(quoting, record).reason == "Its own error."

"""Fractions of a GPU, and who is given which GPU. None of these GPUs exists."""

import sys

import pytest

import roving
from roving._config import Settings
from roving._config.resources import Resources, parse
from roving._runs.targets import Targets
from roving.backends._local import LocalWorkers


@pytest.mark.pure
@pytest.mark.parametrize(
    ("given", "read"), [("2", "2"), (2.0, "2"), ("0.5", "0.5"), (0.25, "0.25")]
)
def test_a_whole_number_of_gpus_stays_whole(given, read):
    settings = Targets({"gpu": given, "worker_gpu": given}).driver.settings
    amounts = settings.changed()["gpu"], settings.worker_gpu, parse(None, float(given), None).gpu
    assert list(map(repr, amounts)) == [read] * 3


@pytest.mark.pure
@pytest.mark.parametrize("amount", [1.5, -1, float("nan"), 1e-9, "many"])
def test_any_other_amount_is_refused(amount):
    for ask in (lambda: roving.meta(gpu=amount), lambda: Targets({"gpu": amount})):
        with pytest.raises(roving.UsageError, match="or a fraction below 1"):
            ask()


@pytest.mark.pure
def test_a_share_never_spans_two_gpus():
    together = [Resources(gpu=0.4).times(workers).gpu for workers in (1, 2, 3, 5)]
    assert repr(together) == "[0.4, 0.8, 2, 3]"
    assert repr([Resources(gpu=0.1).times(workers).gpu for workers in (3, 10)]) == "[0.3, 1]"
    assert Resources(gpu=0.4).fits_in(Resources(cpu=64, gpu=2)) == 4


@pytest.mark.pure
@pytest.mark.parametrize("backend", ["docker", "kubernetes", "slurm", "ssh"])
def test_a_backend_that_cannot_split_a_gpu_refuses_a_fraction(backend):
    for given in (
        {"backend": backend, "gpu": 0.5},
        {"backend": backend, "worker_gpu": 0.5},
        {"workers_on": backend, "worker_gpu": 0.5},
    ):
        with pytest.raises(roving.UsageError, match=f"gpu=0.5 is a fraction, and {backend} gives"):
            Targets(given)
    assert Targets({"backend": backend, "workers_on": "ray", "worker_gpu": 0.5}).workers.splits_gpus


@pytest.fixture
def equip(monkeypatch):
    """Give a local worker some of two GPUs, as a pool of its own would, and say which."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "11,12")
    roving._messages.notice.cache_clear()
    endings = []

    def equip(gpu):
        variables, give_back = LocalWorkers(Settings()).equip(Resources(gpu=gpu))
        endings.append(give_back)
        return variables["CUDA_VISIBLE_DEVICES"]

    yield equip
    for give_back in endings:
        give_back()


@pytest.mark.pure
def test_local_workers_share_a_gpu_only_by_fractions_or_with_a_warning(equip, caplog):
    assert [equip(0.5), equip(1), equip(0.5), caplog.text] == ["11", "12", "11", ""]
    assert equip(1) == "11"
    assert "Too few GPUs are free" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has claims, or CUDA.")
def test_local_runs_and_workers_keep_off_the_gpus_of_another_run(equip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exec sleep 600"]
    first = roving.submit(command, gpu=1)
    try:
        second = roving.submit(["printenv", "CUDA_VISIBLE_DEVICES"], gpu=1)
        second.result()
        assert (second.logs(), equip(1)) == ("12\n", "12")
    finally:
        first.stop()
    assert equip(1) == "11"

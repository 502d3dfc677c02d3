"""The pages about the backends, really run."""

import pytest
from reading import SQUARES, files, wait_for_workers
from support import wait_until

pytestmark = pytest.mark.timeout(600)


def test_aks(reader, stopping):
    reader.instead |= {"cheetah 14": "cheetah 1", "--name": "--set episode_steps=20 --name"}
    reader.save("roving.toml")
    reader.follow("roving status")
    stopping("cheetah")
    wait_until(lambda: files(reader, "runs/cheetah/best.safetensors"), "an evaluation")
    reader.follow("roving logs")
    wait_for_workers("cheetah", 1)
    reader.start("roving logs -f", says="iteration")
    reader.shell("roving stop cheetah")
    assert "Evaluation return" in reader.follow()


def test_local(reader):
    assert reader.follow().count(SQUARES) == 3


def test_docker(reader):
    assert reader.follow().count(SQUARES) == 2


def test_kubernetes(reader):
    reader.save("roving.toml")
    assert reader.follow("metadata:").count(SQUARES) == 3
    reader.save("pod.yaml")
    manifest = reader.shell("roving run --dry-run --on aks --option pod_template=pod.yaml true")
    for part in ("agentpool: spot", "priorityClassName: batch", "ephemeral-storage: 20Gi"):
        assert part in manifest


def test_slurm(reader):
    reader.save("roving.toml")
    said = reader.follow()
    assert SQUARES in said
    assert "es on Humanoid-v5" in said


def test_ssh(reader):
    reader.instead |= {"--up --down --detach": ""}
    reader.save("roving.toml")
    assert SQUARES in reader.follow()


def test_ray(reader):
    reader.save("roving.toml")
    assert reader.follow().count(SQUARES) == 2

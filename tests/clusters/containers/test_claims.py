"""Where Kubernetes keeps the files of a run that has no volume."""

import os

import pytest
from engines import BASE_IMAGE, CLAIM, NAMESPACE, apply, eventually, kubectl, objects

import roving
from roving.backends._kubernetes.storage import OnClaim

RUN = "run", "--on", "kubernetes", "--workers-on", "local", "--image", BASE_IMAGE


@pytest.fixture
def no_storage_class():
    mark = "annotate", "--overwrite", "storageclass", "lab"
    kubectl(*mark, "storageclass.kubernetes.io/is-default-class=false")
    yield
    kubectl(*mark, "storageclass.kubernetes.io/is-default-class=true")


def test_a_runs_own_claim_outlasts_its_job_and_goes_once_it_is_fetched(user, tmp_path):
    script = "echo trained | tee model.pt; exit 7"
    user(*RUN, "--name", "kept", "--detach", "--down", "--", "sh", "-c", script)
    eventually(lambda: not objects("jobs"), "--down to remove the Job")
    assert "kept" in user("ls", "--on", "kubernetes", ROVING_HOME=str(tmp_path / "other")).stdout
    assert user("logs", "kept").stdout == "trained\n"
    user("fetch", "kept")
    assert (user.folder / "model.pt").read_text() == "trained\n"
    assert (user.status("kept")["state"], user.status("kept")["exit_status"]) == ("failed", 7)
    eventually(lambda: not objects("persistentvolumeclaims"), "the claim to go")


@pytest.mark.lab
@pytest.mark.long
def test_with_no_storage_class_a_pod_keeps_its_files_until_they_are_fetched(user, no_storage_class):
    refusal = user(*RUN, "--detach", "true", status=2).stderr
    assert all(way in refusal for way in ("StorageClass", "-v", "attached", "--discard"))
    (user.folder / "weights").write_bytes(os.urandom(13 << 20))
    assert "Add -v CLAIM" in user(*RUN, "true", status=2).stderr
    (user.folder / "weights").unlink()
    assert "will not be kept" in user(*RUN, "--detach", "--discard", "touch", "unwanted").stderr

    script = "trap 'echo saved > last.pt; exit' TERM; echo up; touch $0.pt; sleep $1 & wait"
    for name, seconds in (("ends", "4"), ("stopped", "600")):
        terminal = user.start(*RUN, "--name", name, "sh", "-c", script, name, seconds)
        assert terminal.stdout.readline() == "up\n"
        terminal.kill()
    assert user.ended("ends") == "finished"
    assert not objects("persistentvolumeclaims")
    user("fetch", "ends")
    user("stop", "stopped")
    user("clean")
    assert sorted(os.listdir(user.folder)) == ["ends.pt", "last.pt", "runs", "stopped.pt"]


@pytest.mark.long
def test_large_code_is_stored_once(user):
    (user.folder / "table.bin").write_bytes(os.urandom(3 << 20))
    for name in ("first", "second"):
        user(*RUN, "--name", name, "--detach", "--", "sh", "-c", "wc -c < table.bin; sleep 600")
    secrets = objects("secrets", "app.kubernetes.io/managed-by=roving")
    code = [each["metadata"] for each in secrets if "roving-code-" in each["metadata"]["name"]]
    assert {len(each["ownerReferences"]) for each in code} == {2}
    user("stop", "first")
    eventually(lambda: user("logs", "second").stdout == f"{3 << 20}\n")
    user("stop", "second")

    (user.folder / "table.bin").write_bytes(os.urandom(13 << 20))
    count = "sh", "-c", "wc -c < table.bin; ls $ROVING_RUN_DIR/../.roving-code | wc -l"
    for out in ("large/a", "large/b"):
        assert user(*RUN, "-v", CLAIM, "--out", out, "--", *count).stdout == f"{13 << 20}\n1\n"


@pytest.mark.lab
@pytest.mark.long
def test_runs_with_no_volume_share_a_claim_for_large_code_until_the_last_has_gone(user):
    (user.folder / "table.bin").write_bytes(os.urandom(13 << 20))
    command = "--detach", "--", "sh", "-c", "wc -c < table.bin"
    for node in ("node1", "node2"):
        selector = f"node_selector=kubernetes.io/hostname={node}"
        user(*RUN, "--name", node, "--option", selector, "--discard", *command)
    (claim,) = objects("persistentvolumeclaims")
    assert len(claim["metadata"]["ownerReferences"]) == 2
    for node in ("node1", "node2"):
        assert (user.ended(node), user("logs", node).stdout) == ("finished", f"{13 << 20}\n")
    assert len({pod["spec"]["nodeName"] for pod in objects("pods", "roving/role=driver")}) == 2
    user("clean", "node1")

    copies = "wc -c < table.bin > size-{n}; ! find /roving-files -size +1M | grep ."
    user("sweep", *RUN[1:], "--name", "s", "--grid", "n=1,2", "--", "sh", "-c", copies)
    assert [path.read_text() for path in user.folder.glob("runs/s/*/size-*")] == [
        f"{13 << 20}\n"
    ] * 2
    (kept,) = objects("persistentvolumeclaims", "roving/role=code")
    assert kept["metadata"]["uid"] == claim["metadata"]["uid"]
    user("clean")
    eventually(lambda: not objects("persistentvolumeclaims"), "the code's claim to go")


@pytest.fixture
def class_of_disks(tmp_path):
    """A StorageClass that has one volume, which only one node can mount."""
    (folder := tmp_path / "disk").mkdir()
    folder.chmod(0o777)
    apply(
        "storage.k8s.io/v1", "StorageClass", NAMESPACE, provisioner="kubernetes.io/no-provisioner"
    )
    volume = {"storageClassName": NAMESPACE, "accessModes": ["ReadWriteOnce"]}
    volume |= {"capacity": {"storage": "20Gi"}, "hostPath": {"path": str(folder)}}
    apply("v1", "PersistentVolume", NAMESPACE, spec=volume)
    yield NAMESPACE
    kubectl("delete", "storageclass,persistentvolume", NAMESPACE, "--wait=false")


@pytest.mark.lab
def test_where_no_claim_can_be_shared_large_code_goes_on_the_runs_own(user, class_of_disks):
    (user.folder / "table.bin").write_bytes(os.urandom(13 << 20))
    said = user(*RUN, "--option", f"storage_class={class_of_disks}", "wc", "-c", "table.bin")
    assert said.stdout == f"{13 << 20} table.bin\n"
    assert "gives no ReadWriteMany claim" in said.stderr


def test_stopping_a_run_that_was_suspended_fetches_its_files(user):
    script = "echo trained > model.pt; echo up; sleep 600"
    user(*RUN, "--name", "paused", "--detach", "--", "sh", "-c", script)
    eventually(lambda: user("logs", "paused").stdout == "up\n")
    (job,) = objects("jobs", "roving/role=driver")
    kubectl("patch", "job", job["metadata"]["name"], "--patch", '{"spec": {"suspend": true}}')
    eventually(lambda: not objects("pods"), "its pod to go")
    assert user.status("paused")["reason"] == "its Job is suspended"
    user("stop", "paused")
    assert (user.folder / "model.pt").read_text() == "trained\n"


@pytest.mark.long
def test_a_second_stop_learns_how_an_interrupted_one_went(user):
    script = "trap 'touch last.pt; sleep 2; exit 3' TERM; echo up; sleep 600 & wait"
    user(*RUN, "--name", "saves", "--detach", "--", "sh", "-c", script)
    eventually(lambda: user("logs", "saves").stdout == "up\n")
    terminal = user.start("stop", "saves")
    eventually(lambda: objects("jobs", "roving/role=driver")[0]["spec"]["parallelism"] == 0)
    terminal.kill()
    eventually(lambda: user.status("saves")["reason"] == "it is being stopped")
    assert user("stop", "saves").stdout == "saves has failed with status 3.\n"
    assert (user.folder / "last.pt").exists()


@pytest.mark.long
@pytest.mark.parametrize("step", ["_mounted_again", "_create_when_there_is_room"])
def test_a_reader_whose_claim_is_fetched_and_deleted_meanwhile_reads_the_copy(
    user, monkeypatch, step
):
    def after_a_fetch(*arguments):
        monkeypatch.setattr(OnClaim, step, original)
        user("fetch", "kept")
        return original(*arguments)

    user(*RUN, "--name", "kept", "--detach", "--", "echo", "trained")
    eventually(lambda: "finished" in user("ls").stdout)
    monkeypatch.chdir(user.folder)
    original = getattr(OnClaim, step)
    monkeypatch.setattr(OnClaim, step, after_a_fetch)
    with roving.Run("kept")._tracker.reading("logs/output-000001.log") as log:
        assert log.read_text() == "trained\n"
    assert getattr(OnClaim, step) is original

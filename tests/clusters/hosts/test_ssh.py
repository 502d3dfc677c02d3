"""Hosts that share no disk with the user, and have nothing but Python until they are readied."""

import json
import os
import shlex
import subprocess
import time
from pathlib import Path

import made_up
import psutil
import pytest
from engines import command, eventually, lab

import roving

FOLDER = "/run/scratch/jobs of ssh, 100%"
WHERE = """
    import attrs, os, socket, sys, time, roving
    def where(barrier):
        barrier.wait(60)
        return socket.gethostname(), sys.prefix
    if __name__ == "__main__":
        with roving.Pool(2) as pool:
            roving.log(seen=sorted(pool.map(where, [roving.Barrier(2)] * 2, chunksize=1)))
        while not os.path.exists(os.environ["GO"]):
            time.sleep(0.1)
"""


def on(host, *words):
    return command("ssh", host, shlex.join(words))


def environments():
    find = "find", FOLDER, "-maxdepth", "3", "-name", "ready"
    return [
        on(host, "mkdir", "-p", FOLDER) + on(host, *find).strip() for host in ("node1", "node2")
    ]


@pytest.mark.long
def test_up_and_down_around_a_run_that_outlives_its_terminal(user, tmp_path):
    user.write("requirements.txt", "attrs\n")
    user.write("main.py", WHERE)
    options = "--on", "ssh", "--option", "python=/usr/bin/python3", "-e", f"GO={tmp_path}/go"
    bare = user("run", *options, "python", "main.py", status=1)
    assert "run `roving up ssh`" in bare.stderr

    said = user("run", *options, "--name", "far", "--up", "--down", "--detach", "python", "main.py")
    assert said.stderr.count("Installing") == 2
    assert "Installing" not in user("up", "ssh", *options[2:4]).stderr
    made = [os.path.dirname(ready) for ready in environments()]
    seen = eventually(roving.Run("far").metrics)[0]["seen"]
    assert seen == [["node1", made[0]], ["node2", made[1]]]
    assert "since a job is using it" in user("down", "ssh", "--option", "hosts=node1").stderr
    (tmp_path / "go").touch()
    eventually(lambda: environments() == ["", ""], "the run to release its hosts")
    eventually(lambda: user.status("far")["state"] == "finished")
    user("fetch", "far")
    assert (user.folder / "runs/far/metrics.jsonl").exists()


@pytest.mark.long
def test_a_requirement_that_cannot_be_met_is_shown_and_leaves_nothing(user):
    user.write("requirements.txt", "no-such-package\n")
    said = user("up", "ssh", "--option", "hosts=node2", status=1).stderr
    assert "no-such-package was not found" in said
    assert on("node2", "find", FOLDER, "-name", "pyvenv.cfg") == ""


@pytest.mark.long
def test_a_setup_py_and_a_private_index_whose_password_stays_off_the_host(user, tmp_path):
    password, lines = made_up.password(), []
    made_up.make_wheel(tmp_path / "index", "inhouse", "1")
    # This machine has the `rl` extra, which such a NumPy rules out.
    made_up.make_wheel(tmp_path / "index", "numpy", "1.26")
    user.write("setup.cfg", "[options]\ninstall_requires =\n  inhouse\n  numpy<2\n  roving")
    user.write("setup.py", "import setuptools\nsetuptools.setup(name='study', packages=[])")
    options = "--option", "hosts=node2"
    with made_up.index(tmp_path / "index", "login", password=password) as address:
        user.write("requirements.txt", f"--find-links {address}\n-e .")
        up = user.start("up", "ssh", *options)
        while up.poll() is None:
            lines += (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
            time.sleep(0.1)
    assert "Roving's `rl` extra is left out" in up.communicate()[1]
    assert any("installer.py" in word for line in lines for word in line)
    assert not any(password in word for line in lines for word in line)
    program = "import inhouse, numpy; print(inhouse.MARK, numpy.MARK)"
    assert user("run", "--on", "ssh", *options, "python", "-c", program).stdout == "1 1.26\n"
    search = 'grep -rlsF -f - "$0" ~/.cache ~/.netrc /tmp/roving-*; true'
    assert command("ssh", "node2", shlex.join(["sh", "-c", search, FOLDER]), input=password) == ""
    user("down", "ssh", *options)


def test_the_link_is_the_ssh_connection_and_the_code_is_on_no_shared_disk(use, monkeypatch):
    os.makedirs(private := f"/run/scratch/{os.urandom(4).hex()}")
    monkeypatch.chdir(private)
    Path("note").write_text("shipped")
    use("ssh", hosts="node1 node2", job_folder=FOLDER)
    before = psutil.Process().net_connections("inet")
    with roving.Pool(16) as pool:  # More at once than sshd lets log in.
        pool.wait_until_workers_up()
        assert pool.apply(Path("note").read_text) == "shipped"
        assert not pool.apply(os.path.exists, (private,))
        assert set(psutil.Process().net_connections("inet")) <= set(before)


def test_cp_to_and_from_a_host(user):
    user.write("data/a b", "there and back")
    place = f"node2:/run/scratch/{os.urandom(4).hex()} it's"
    user("cp", "data", place, "--on", "ssh")
    user("cp", place, "back", "--on", "ssh")
    assert (user.folder / "back/a b").read_text() == "there and back"


@pytest.mark.long
def test_the_doctor_and_the_handshake_name_what_differs(user, tmp_path):
    for name in ("numpy-1.0", "protobuf-3.0"):
        (tmp_path / f"site/{name}.dist-info").mkdir(parents=True)
    user.write("requirements.txt", "no-such-package>=2\n")
    shadow = f"--option=env=PYTHONPATH={tmp_path}/site"
    said = user("doctor", "--on", "ssh", shadow, "-v", "/usr/lib", "--json", status=1).stdout
    found = {f"{each['level']} {each['text']}": each["fix"] for each in json.loads(said)}
    for start, fix in [
        ("warning numpy is 1.0, and 2.", "Pin numpy==2."),
        (
            f"warning protobuf 3.0 in {tmp_path}/site (PYTHONPATH) hides protobuf",
            "out of PYTHONPATH",
        ),
        ("problem no-such-package is missing", "roving up ssh"),
        ("problem /usr/lib cannot be written: Permission denied", "let that user write"),
    ]:
        assert any(text.startswith(start) and fix in found[text] for text in found), start

    program = "import numpy, roving\nwith roving.Pool(2) as pool: pool.wait_until_workers_up()"
    settings = {"ROVING_BACKEND": "ssh", "ROVING_ENV": f"PYTHONPATH={tmp_path}/site"}
    said = user(python=("-c", program), **settings).stderr
    assert (said.count("have numpy 1.0 (the driver has 2."), "protobuf" in said) == (1, False)


@pytest.mark.long
def test_a_driver_on_a_host_is_not_given_the_laptops_own_options(user):
    with open(config := f"/run/scratch/{os.urandom(4).hex()}", "w") as file:
        file.write(Path(os.environ["LAB_SSH_CONFIG"]).read_text())
    user.write("roving.toml", f'[targets.ssh]\nhosts = "node1,node2"\nssh_options = "-F {config}"')
    program = "import roving; roving.Pool(2).wait_until_workers_up(); print('up')"
    options = "--on", "ssh", "--option", f"job_folder={FOLDER}"
    assert user("run", *options, "python", "-c", program).stdout == "up\n"


@pytest.fixture
def path(tmp_path):
    """One on which `ssh` gives each host a GPU. The hosts' own `ssh` then does so too."""
    (hook := tmp_path / "bin/ssh").parent.mkdir()
    variables = f"CUDA_VISIBLE_DEVICES=5 PATH={hook.parent}:\\$PATH"
    give_gpus = f'exec /usr/bin/ssh "${{@:1:$#-1}}" "export {variables}; ${{@: -1}}"'
    hook.write_text(f"#!/bin/bash\n{give_gpus}\n")
    hook.chmod(0o755)
    return {"PATH": f"{hook.parent}:{os.environ['PATH']}"}


@pytest.mark.long
def test_runs_get_gpus_of_their_own_and_go_back_to_the_host_that_has_their_folder(user, path):
    options = "run", "--on", "ssh", "-v", f"/run/scratch/{os.urandom(4).hex()}", "--gpu", "1"
    say = "echo $(hostname) $CUDA_VISIBLE_DEVICES"
    first = user.start(*options, "--name", "first", "sh", "-c", f"{say}; sleep 600", **path)
    assert first.stdout.readline() == "node1 5\n"
    assert user(*options, "--name", "second", "sh", "-c", say, **path).stdout == "node2 5\n"
    user("stop", "first")
    assert user(*options, "--name", "second", "sh", "-c", say, **path).stdout == "node2 5\n"


HOLD = "sh", "-c", "echo $(hostname)/$CUDA_VISIBLE_DEVICES $WORD; exec sleep 600"


@pytest.mark.long
def test_a_full_rack_makes_a_run_wait_for_whichever_host_is_freed(user, path, monkeypatch):
    """The hosts share their job folder, as with a home folder on NFS."""
    monkeypatch.setenv("PATH", path["PATH"])
    monkeypatch.setenv("WORD", "secret")
    monkeypatch.chdir(user.folder)
    folder = f"{user.volume}/jobs"
    options = {"on": "ssh", "gpu": 1, "secret": "WORD", "job_folder": folder}

    def place(run):
        return eventually(lambda: run.status().state == "running" and run.logs())

    first, second, third = (roving.submit(HOLD, **options) for _ in range(3))
    assert [place(first), place(second)] == ["node1/5 secret\n", "node2/5 secret\n"]
    assert (third.status().state, third.status().reason) == ("pending", "no host has 1 GPU free")
    second.stop()
    assert place(third) == "node2/5 secret\n"
    first.stop()
    third.stop()
    assert os.listdir(f"{folder}/jobs") == []


@pytest.mark.long
def test_a_run_that_waits_can_be_stopped_or_followed(user, path):
    options = "run", "--on", "ssh", "--option", "hosts=node2", "--gpu", "1"
    assert user.start(*options, "--name", "first", *HOLD, **path).stdout.readline() == "node2/5\n"
    said = user(*options, "--name", "second", "--detach", *HOLD, **path).stderr
    assert "second is pending: node2 does not have 1 GPU free" in said
    third = user.start(*options, "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exit 3", **path)
    assert any("is pending" in line for line in third.stderr)
    user("stop", "second")
    user("stop", "first")
    assert (third.communicate()[0], third.returncode) == ("5\n", 3)
    assert on("node2", "find", FOLDER, "-name", "*.queued") == ""


@pytest.mark.long
def test_a_pool_waits_for_the_gpus_of_another_program_until_that_is_killed(user, path):
    program = """
        import os, roving, sys
        with roving.Pool(1, gpu=1) as pool:
            print(pool.apply(os.getenv, ["CUDA_VISIBLE_DEVICES"]), flush=True)
            sys.stdin.read()
    """
    user.write("main.py", program)
    settings = {"python": ["main.py"], "ROVING_BACKEND": "ssh", "ROVING_HOSTS": "node1", **path}
    first = user.start(**settings)
    assert first.stdout.readline() == "5\n"
    second = user.start(**settings)
    assert any("1 pending: node1 does not have 1 GPU free" in line for line in second.stderr)
    first.kill()
    assert second.communicate("")[0] == "5\n"


@pytest.mark.long
def test_what_could_never_have_its_gpus_is_refused(user, path):
    options = "run", "--on", "ssh", "--option", "hosts=node1"
    assert "No host is large enough" in user(*options, "--gpu=2", "true", status=2, **path).stderr
    program = "python", "-c", "import roving; roving.Pool(1, gpu=1).apply(abs, [1])"
    user(*options, *program, **path)
    assert "The driver holds" in user(*options, "--gpu=1", *program, status=1, **path).stdout
    group = "run", "--workers-on", "ssh", "--replicas", "3", "--gpu", "1", "true"
    assert "need more GPUs than there are" in user(*group, status=1, **path).stderr


@pytest.mark.long
def test_of_drivers_that_hold_each_others_gpus_one_gives_way(user, path, tmp_path):
    program = f"""
        import os, roving, time
        print("up", flush=True)
        while not os.path.exists("{tmp_path}/go"):
            time.sleep(0.1)
        print(roving.Pool(1, gpu=1).apply(abs, [-7]))
    """
    user.write("main.py", program)
    words = "run", "--on", "ssh", "--gpu=1", "python", "main.py"
    runs = []
    for _ in range(2):
        runs.append(user.start(*words, **path))
        assert runs[-1].stdout.readline() == "up\n"
    (tmp_path / "go").touch()
    said = [run.communicate(timeout=300)[0] for run in runs]
    (_, finished), (status, failed) = sorted(zip((r.returncode for r in runs), said, strict=True))
    assert (finished.split()[-1], status) == ("7", 1)
    assert "other drivers hold the GPUs that it needs" in failed


@pytest.fixture
def through_master():
    """Options with which only a ControlMaster can reach node1, as with a second factor."""
    control = f"-oControlPath=/run/scratch/{os.urandom(4).hex()}"
    with subprocess.Popen(["ssh", "-MN", control, "node1"]) as master:
        eventually(lambda: os.path.exists(control.partition("=")[2]), "the master")
        yield {"hosts": "node1", "ssh_options": f"{control} -oPubkeyAuthentication=no"}
        master.terminate()


@pytest.mark.long
def test_more_workers_than_a_control_master_has_sessions(use, tasks, through_master, caplog):
    use("ssh", **through_master)
    with roving.Pool(13) as pool:
        assert len(set(pool.map(tasks.meet, [roving.Barrier(13)] * 13, chunksize=1))) == 13
    use("ssh", **through_master, workers_per_job=1)
    with roving.Pool(11) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
        eventually(lambda: "10 of 11 workers running, 1 pending: sshd on node1" in caplog.text)
        assert "Raise `workers_per_job`" in caplog.text


@pytest.mark.long
def test_up_and_down_go_on_without_a_host_that_is_down(user):
    options = "--on", "ssh", "--option", "python=/usr/bin/python3", "--up", "--down"
    program = "import roving, sys; print(roving.Pool(2).apply(abs, [-1]), 'environ' in sys.prefix)"
    lab("cut", "node2")
    try:
        done = user("run", *options, "python", "-c", program)
    finally:
        lab("mend", "node2")
    assert (done.stdout, done.stderr.count("Cannot reach node2")) == ("1 True\n", 1)
    assert on("node1", "find", f"{FOLDER}/environments", "-mindepth", "1") == ""


@pytest.mark.long
def test_roles_whose_settings_differ_do_not_share_a_gpu(user, path):
    user.write("job.yaml", "gpu: 1\nroles: {a: {}, b: {hosts: [node1, node2], python: python3}}")
    options = "--on", "local", "--workers-on", "ssh", "-f", "job.yaml"
    done = user("run", *options, "--", "sh", "-c", "echo $(hostname)/$CUDA_VISIBLE_DEVICES", **path)
    assert sorted(done.stdout.split()) == ["[a-0]", "[b-0]", "node1/5", "node2/5"]


@pytest.mark.long
def test_a_relative_job_folder_is_in_the_hosts_home(user):
    folder = os.path.relpath(FOLDER, os.path.expanduser("~"))
    options = "--on", "ssh", "--option", f"job_folder={folder}", "--name", "near"
    user("run", *options, "sh", "-c", 'touch "$ROVING_RUN_DIR/file"')
    assert (user.folder / "runs/near/file").exists()
    said = user("doctor", "--on", "ssh", "--option", "job_folder=/usr/lib", status=1).stdout
    assert "Permission denied. Set `job_folder`" in said

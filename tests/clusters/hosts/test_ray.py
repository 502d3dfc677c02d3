"""Jobs that are Ray's own."""

import os

import pytest
from engines import eventually, ray_actors, ray_api

import roving
from roving.backends._ray.drivers import RayDrivers


def test_workers_are_actors_that_hold_their_resources_and_a_wait_is_explained(use, tasks, caplog):
    use("ray")
    with roving.Pool(3, cpu=3, memory=100) as pool:
        expected = "2 of 3 workers running, 1 pending: Ray has too little CPU free"
        eventually(lambda: expected in caplog.text, expected)
        assert pool.apply(abs, (-1,)) == 1
        alive = [actor for actor in ray_actors() if actor["state"] == "ALIVE"]
    assert [a["required_resources"] for a in alive] == [{"CPU": 3, "memory": 100 << 20}] * 2
    assert len({actor["node_id"] for actor in alive}) == 2
    assert all(actor["name"].startswith("roving-") for actor in alive)


@pytest.mark.long
def test_ray_client_with_a_token_from_a_file(use, tasks, monkeypatch):
    token = os.environ["RAY_AUTH_TOKEN_PATH"]
    for name in [name for name in os.environ if name.startswith("RAY_AUTH")]:
        monkeypatch.delenv(name)
    use("ray", address="ray://login:10001", token_file=token)
    with roving.Pool(1) as pool:
        assert pool.apply(tasks.read_data) == "hello\n"
    monkeypatch.undo()


@pytest.mark.long
def test_a_driver_is_a_job_off_the_head_node_with_its_runtime_environment(user):
    user.write("requirements.txt", "attrs\n")
    user.write(
        "main.py",
        """
        import os, socket, sys, roving
        def facts():
            return os.environ["FROM_RAY"], "runtime_resources/pip" in sys.prefix
        if __name__ == "__main__":
            with roving.Pool(1) as pool:
                print(socket.gethostname()[:4], *facts(), *pool.apply(facts))
        """,
    )
    options = "--option=pip=true", '--option=runtime_env={"env_vars": {"FROM_RAY": "yes"}}'
    done = user("run", "--on", "ray", "--name", "own", "--cpu", "2", *options, "python", "main.py")
    assert done.stdout == "node yes True yes True\n"
    (job,) = [job for job in ray_api("jobs/") if (job["submission_id"] or "").startswith("own-")]
    assert job["status"] == "SUCCEEDED"
    assert job["runtime_env"]["working_dir"].startswith("gcs://")


@pytest.mark.long
def test_rays_announcement_stays_out_of_the_output_however_late_it_comes(user):
    """A busy node writes it after the job's first lines, so the job repeats it there."""
    script = """
        log=/proc/$PPID/fd/1
        echo one
        until grep -qx one $log && line=$(grep start.py $log); do sleep 0.1; done
        echo "$line" >>$log
        echo two
    """
    assert user("run", "--on", "ray", "--", "sh", "-ec", script).stdout == "one\ntwo\n"


def test_a_pending_job_is_withdrawn_with_its_secrets(user):
    options = "--on", "ray", "--option", "autoscale=true", "--cpu", "50", "--secret", "KEY"
    user("run", *options, "--name", "waiting", "--detach", "true", KEY="hunter2")
    assert user("stop", "waiting").stdout == "waiting has stopped.\n"
    assert "PENDING" not in {job["status"] for job in ray_api("jobs/")}


def test_a_setting_wins_over_rays_variables_which_other_threads_never_miss(user, monkeypatch):
    dashboard = os.environ["RAY_API_SERVER_ADDRESS"]
    user.write("roving.toml", f'[targets.ray]\ndashboard = "{dashboard}"\n')
    unset = []
    with monkeypatch.context() as patch:
        patch.chdir(user.folder)
        patch.setenv("RAY_API_SERVER_ADDRESS", "http://127.0.0.1:1")
        patch.setattr(os, "unsetenv", unset.append)
        run = roving.submit(["true"], on="ray")
        eventually(lambda: run.status().state == "finished", "the run to finish")
        assert not unset


def test_an_ended_runs_files_outlast_its_node(user, monkeypatch):
    """The run is told of a node that Ray does not have, as after an autoscaler has removed it."""
    script = "head -c 300000 /dev/zero > model.pt; echo 1 > $ROVING_RUN_DIR/score"
    user("run", "--on", "ray", "--name", "far", "--detach", "--", "sh", "-c", script)
    assert user.ended("far") == "finished"
    host_of = RayDrivers._host_of
    monkeypatch.setattr(
        RayDrivers, "_host_of", lambda self, job: host_of(self, job) if "@" in job else "removed"
    )
    monkeypatch.chdir(user.folder)
    assert (roving.Run("far").fetch() / "score").read_text() == "1\n"
    assert (user.folder / "model.pt").stat().st_size == 300_000

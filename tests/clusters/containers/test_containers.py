"""What Docker and Kubernetes add to the contract: images, users and mounts."""

import contextlib
import json
import os

import engines
import pytest
from engines import BASE_IMAGE, BUSY, CONTAINERS, eventually

import roving
from roving._settings import Settings
from roving._shipping import images


@pytest.mark.parametrize("backend", CONTAINERS)
def test_workers_share_unprivileged_jobs(backend, use, tasks):
    use(backend, workers_per_job=2, user="1234:99")
    with roving.Pool(4) as pool:
        places = pool.map(tasks.meet, [roving.Barrier(4)] * 4, chunksize=1)
        assert (len(set(places)), len({host for _, host, _ in places})) == (4, 2)
        assert pool.apply(tasks.privileges) == (1234, 0, 1)


def test_docker_works_where_containers_cannot_call_the_driver(use, tasks):
    use("docker", connect="forward")
    with roving.Pool(2) as pool:
        assert pool.map(len, [bytes(5 << 20)] * 4) == [5 << 20] * 4


@pytest.mark.lab
@pytest.mark.parametrize("backend", CONTAINERS)
def test_stable_baselines_with_its_environments_in_jobs(backend, user):
    user.write(
        "learn.py",
        """
        import socket, gymnasium, roving
        from stable_baselines3 import PPO
        from stable_baselines3.common.vec_env import SubprocVecEnv

        def make():
            env = gymnasium.make("CartPole-v1")
            env.host = socket.gethostname()
            return env

        if __name__ == "__main__":
            envs = SubprocVecEnv([make, make], start_method="roving")
            model = PPO("MlpPolicy", envs, n_steps=128, seed=0).learn(512)
            print(model.num_timesteps, len({socket.gethostname(), *envs.get_attr("host")}))
            envs.close()
        """,
    )
    lent = {f"ROVING_{key.upper()}": value for key, value in engines.to_lend(backend).items()}
    assert user(python=["learn.py"], ROVING_BACKEND=backend, **lent).stdout == "512 3\n"


@pytest.fixture(scope="module")
def nearly_ready(tmp_path_factory):
    """An image that lacks only one of Roving's dependencies, so that a build on it is quick."""
    with contextlib.chdir(tmp_path_factory.mktemp("empty")):
        ready = images.provide(Settings(base_image=BASE_IMAGE), {"kubernetes"})
    recipe = f"FROM {ready}\nRUN PIP_BREAK_SYSTEM_PACKAGES=1 pip uninstall --yes pathspec"
    engines.command("docker", "build", "--tag", image := "roving-test-nearly", "-", input=recipe)
    return image


@pytest.mark.parametrize("backend", CONTAINERS)
def test_an_image_has_the_projects_requirements_and_rovings(backend, user, nearly_ready):
    user.write("requirements.txt", "h11\n")
    words = "run", "--on", backend, "python", "-c", "import h11, pathspec; print('both')"
    assert user(*words, ROVING_BASE_IMAGE=nearly_ready).stdout == "both\n"


@pytest.mark.parametrize("backend", CONTAINERS)
def test_a_code_edit_builds_nothing_and_a_new_requirement_does(backend, user, nearly_ready):
    steps = "COPY requirements.txt /", "RUN pip install -r /requirements.txt", "COPY . /app"
    user.write("Dockerfile", "\n".join([f"FROM {nearly_ready}", *steps]))
    unique = f"# {os.urandom(8).hex()}\n"
    for requirements, code, is_built in [
        (unique, "print(1)", True),
        (unique, "print(2)", False),
        (unique + "h11\n", "import h11, pathspec; print(3)", True),
    ]:
        user.write("requirements.txt", requirements)
        user.write("main.py", code)
        done = user("run", "--on", backend, "python", "main.py")
        assert (done.stdout, "Building" in done.stderr) == (f"{code[-2]}\n", is_built)
    user.write("main.py", "print(4)")
    assert user("run", "--on", backend, "--no-ship", "python", "/app/main.py").stdout == "4\n"


@pytest.mark.parametrize("backend", CONTAINERS)
def test_an_image_with_no_python_and_an_images_own_command(backend, user):
    image = f"{engines.REGISTRY}/roving-test-plain:{os.urandom(4).hex()}"
    recipe = (
        f'FROM {BASE_IMAGE}\nRUN rm -f /usr/bin/python* /usr/local/bin/python*\nCMD ["echo", "own"]'
    )
    engines.command("docker", "build", "--tag", image, "-", input=recipe)
    engines.command("docker", "push", image)
    user.write("note.txt", "shipped\n")
    assert "shipped\n" in user("run", "--on", backend, "--image", image, "cat", "note.txt").stdout
    assert user("run", "--on", backend, "--image", image).stdout == "own\n"


def test_two_runs_of_one_name_keep_their_own_results(user):
    options = "--on", "docker", "--image", BASE_IMAGE, "--detach", "--name", "same"
    for word in ("first", "second"):
        user("run", *options, "sh", "-c", f"echo {word} > $ROVING_RUN_DIR/word")
        eventually(lambda: "running" not in user("ls").stdout)
    user("clean")
    assert {p.read_text() for p in user.folder.glob("runs/same*/word")} == {"first\n", "second\n"}


def test_docker_leaves_files_to_the_user_and_mounts_nothing_else(user):
    (user.folder / "out").mkdir()
    (user.folder / "out").chmod(0o777)
    options = "--on", "docker", "-v", "out", "--option", "user=1234", "--name", "mine", "--detach"
    user("run", *options, "sh", "-c", "touch /persistent/made; exec sleep 600")
    eventually((user.folder / "out/made").exists)
    assert (user.folder / "out/made").stat().st_uid == 1234
    (container,) = json.loads(engines.command("docker", "inspect", *engines.containers("driver")))
    assert [mount["Destination"] for mount in container["Mounts"]] == ["/persistent"]


def test_a_deployment_joins_a_pool(user):
    user.write("busy.py", BUSY)
    user("run", "--on", "kubernetes", "--name", "host", "--detach", "python", "busy.py")
    user.working("host", 2)
    user("invite", "host", "--to", "invitation")
    engines.kubectl(
        "create", "secret", "generic", "door", "--from-file=invitation", cwd=user.folder
    )
    mount = {"name": "door", "mountPath": "/door"}
    container = {"name": "w", "image": BASE_IMAGE, "command": ["python3", "/door/invitation", "2"]}
    pod = {
        "containers": [{**container, "volumeMounts": [mount]}],
        "volumes": [{"name": "door", "secret": {"secretName": "door"}}],
    }
    labels = {"app": "helpers"}
    spec = {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    engines.apply("apps/v1", "Deployment", "helpers", spec=spec)
    try:
        user.working("host", 4)
    finally:
        engines.kubectl("delete", "deployment/helpers", "secret/door")
    user.working("host", 2)

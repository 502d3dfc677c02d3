"""What Docker and Kubernetes add to the contract: images, users and mounts."""

import contextlib
import json
import os
import subprocess
import sys

import engines
import made_up
import pytest
from engines import BASE_IMAGE, BUSY, CONTAINERS, eventually
from uv import find_uv_bin

import roving
from roving._bundle import images
from roving._config import Settings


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
@pytest.mark.long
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
@pytest.mark.long_on("docker")
def test_an_image_has_the_projects_requirements_and_rovings(backend, user, nearly_ready):
    user.write("requirements.txt", "h11\n")
    words = "run", "--on", backend, "python", "-c", "import h11, pathspec; print('both')"
    assert user(*words, ROVING_BASE_IMAGE=nearly_ready).stdout == "both\n"


@pytest.mark.parametrize("backend", CONTAINERS)
@pytest.mark.long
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


@pytest.fixture
def private_index(tmp_path):
    """The address and the password of an index that has the one package `inhouse`."""
    password = made_up.password()
    made_up.make_wheel(tmp_path / "index", "inhouse", "1")
    with made_up.index(tmp_path / "index", os.environ["LAB_CLIENT_IP"], 8098, password) as address:
        yield address, password


@pytest.mark.lab
@pytest.mark.long
def test_pods_install_a_locked_project_with_no_registry_and_no_docker(
    user, private_index, tmp_path
):
    address, password = private_index
    project = '[project]\nname = "study"\nversion = "1"\ndependencies = ["inhouse"]\n'
    user.write("pyproject.toml", f'{project}[[tool.uv.index]]\nurl = "{address}"\ndefault = true')
    engines.command(find_uv_bin(), "lock", "--python", sys.executable, cwd=user.folder)
    made_up.make_wheel(tmp_path / "index", "inhouse", "2")
    user.write(
        "main.py",
        """
        import inhouse, os, roving, time
        def mark():
            return inhouse.MARK, os.path.exists("/roving-packages")
        if __name__ == "__main__":
            with roving.Pool(1) as pool:
                roving.log(marks=[mark(), pool.apply(mark)])
                time.sleep(600)
        """,
    )
    bare = {"ROVING_REGISTRY": "", "PATH": str(tmp_path / "no programs")}
    user("run", "--on", "kubernetes", "--name", "bare", "--detach", "python", "main.py", **bare)
    user.working("bare", 1)
    assert eventually(roving.Run("bare").metrics)[0]["marks"] == [["1", False]] * 2
    assert user("exec", "bare", "--", "python", "-c", "import inhouse; print(1)").stdout == "1\n"
    pods = engines.objects("pods")
    assert [pod["spec"]["containers"][0]["image"] for pod in pods] == [BASE_IMAGE] * 2
    assert password not in json.dumps([pods, engines.objects("jobs")])
    user("stop", "bare")

    made_up.make_wheel(user.folder / "wheels", "msgspec", "0.1")
    user.write("requirements.txt", "--find-links wheels\nmsgspec==0.1")
    program = "import roving; roving.Pool(1).apply(abs, [1])"
    done = user(python=["-c", program], status=1, ROVING_BACKEND="kubernetes", **bare)
    assert "could not install its packages" in done.stderr
    assert "Roving needs msgspec>=" in done.stderr


@pytest.mark.long
def test_a_dockerfiles_pin_binds_rovings_needs(user, nearly_ready):
    made_up.make_wheel(user.folder / "wheels", "msgspec", "0.1")
    steps = f"FROM {nearly_ready}", "COPY wheels /wheels", "RUN pip install -f /wheels msgspec==0.1"
    user.write("Dockerfile", "\n".join(steps))
    assert "(constraint) msgspec==0.1" in user("run", "--on", "docker", "true", status=1).stderr


@pytest.mark.lab
@pytest.mark.parametrize(
    ("backend", "named_in"),
    [
        ("docker", "requirements"),
        pytest.param("docker", "a variable", marks=pytest.mark.long),
        pytest.param("docker", "a path", marks=pytest.mark.long),
        pytest.param("kubernetes", "a copied file", marks=pytest.mark.long),
    ],
)
def test_a_build_uses_a_password_and_no_credential_is_in_its_image(
    backend, named_in, user, nearly_ready, private_index, tmp_path
):
    address, password = private_index
    # The lab's pip asks no index. This one does, and its first is the wheelhouse.
    steps = [
        f"FROM {nearly_ready}",
        "RUN sed -i -E '/^no-index/d; s/^find-links(.*)/&\\nindex-url\\1/' /etc/pip.conf",
    ]
    engines.command("docker", "build", "--tag", "roving-test-asks", "-", input="\n".join(steps))
    variables = {"ROVING_BASE_IMAGE": "roving-test-asks"}
    # The client that the lab installs with its engine has BuildKit, with no need of a plugin.
    (tmp_path / "docker").symlink_to("/usr/bin/docker")
    variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"

    for name in ("id_rsa", "kubeconfig", "prod.env", ".pypirc", ".git-credentials", "ignored"):
        user.write(name, password)
    user.write(".gitignore", "ignored")
    user.write("requirements.txt", f"--extra-index-url {address}\ninhouse\n")
    words, token = ["run", "--on", backend], os.urandom(12).hex()
    if named_in == "a variable":
        user.write("requirements.txt", "inhouse\n")
        variables["PIP_EXTRA_INDEX_URL"] = address
        words += ["--secret", "PIP_EXTRA_INDEX_URL"]
    elif named_in == "a path":
        unused = f"unused @ {address}/t/{token}/unused-1-py3-none-any.whl ; os_name == 'nt'"
        user.write("requirements.txt", f"--extra-index-url {address}\ninhouse\n{unused}\n")
    elif named_in == "a copied file":
        install = "RUN pip install --no-cache-dir -r /app/requirements.txt"
        steps = ["FROM roving-test-asks", "COPY . /app", "USER 1234", f"{install} --target /tmp/a"]
        anew = f"LABEL test={os.urandom(4).hex()}"  # The registry may have an earlier test's image.
        user.write("Dockerfile", "\n".join([*steps, "USER 0", install, anew]))
    program = "import inhouse, pathlib; print([f.read_text() for f in pathlib.Path().iterdir()])"
    done = user(*words, "python", "-c", program, **variables)
    assert "inhouse" in done.stdout
    assert password not in done.stdout + done.stderr

    image = done.stderr.partition("Building ")[2].split()[0]
    assert password not in engines.command("docker", "history", "--no-trunc", image)
    layers = subprocess.run(["docker", "save", image], capture_output=True, check=True).stdout
    assert (b"inhouse-1.dist-info" in layers, password.encode() in layers) == (True, False)
    assert token.encode() not in layers


@pytest.mark.parametrize("backend", CONTAINERS)
@pytest.mark.long_on("kubernetes")
def test_an_image_with_no_python_and_an_images_own_command(backend, user):
    image = f"{engines.REGISTRY}/roving-test-plain:{os.urandom(4).hex()}"
    recipe = (
        f'FROM {BASE_IMAGE}\nRUN rm -f /usr/bin/python* /usr/local/bin/python*\nCMD ["echo", "own"]'
    )
    engines.command("docker", "build", "--tag", image, "-", input=recipe)
    engines.command("docker", "push", image)
    user.write("note.txt", "shipped\n")
    user.write(odd := 'todo/a "b" \\c', "moved")
    user.write("closed/kept", "unreadable there")
    (user.folder / "todo/link").symlink_to("../note.txt")
    script = "mkdir out; tee 'out/a copy' < note.txt; mv todo done; chmod 644 closed; exit 3"
    words = "run", "--on", backend, "--image", image, "--option", "user=1000"
    assert "shipped\n" in user(*words, "sh", "-c", script, status=3).stdout
    assert (user.folder / "closed/kept").exists()
    assert (user.folder / "done/link").is_symlink()
    assert (user.folder / "out/a copy").read_text() == "shipped\n"
    assert sorted(os.listdir(user.folder)) == ["closed", "done", "note.txt", "out", "runs"]
    assert (user.folder / odd.replace("todo", "done")).read_text() == "moved"
    assert user("run", "--on", backend, "--image", image).stdout == "own\n"


def test_a_run_goes_on_in_the_folder_of_its_namesake_that_no_one_fetched(user):
    options = "--on", "docker", "--image", BASE_IMAGE, "--detach", "--name", "same"
    for word in ("first", "second"):
        user("run", *options, "sh", "-c", f"echo {word} >> $ROVING_RUN_DIR/word")
        eventually(lambda: "running" not in user("ls").stdout)
    user("clean")
    assert [p.read_text() for p in user.folder.glob("runs/same*/word")] == ["first\nsecond\n"]


def test_docker_leaves_files_to_the_user_and_mounts_nothing_else(user):
    (user.folder / "out").mkdir()
    (user.folder / "out").chmod(0o777)
    options = "--on", "docker", "-v", "out", "--option", "user=1234", "--name", "mine", "--detach"
    user("run", *options, "sh", "-c", "touch /persistent/made; exec sleep 600")
    eventually((user.folder / "out/made").exists)
    assert (user.folder / "out/made").stat().st_uid == 1234
    (container,) = json.loads(engines.command("docker", "inspect", *engines.containers("driver")))
    assert [mount["Destination"] for mount in container["Mounts"]] == ["/persistent"]


@pytest.mark.long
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

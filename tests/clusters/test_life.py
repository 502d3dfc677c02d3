"""The life of a run, the same on every backend."""

import functools
import json
import os
import signal

import engines
import pytest
from engines import BACKENDS, BUSY, REMOTE, eventually

import roving

AWKWARD = [
    "a b",
    "it's",
    '"q"',
    "$(HOME)",
    "$$",
    "${PATH}",
    "`id`",
    "%s\\",
    "日本語",
    "",
    "-x",
    "1\n2",
]
OWN_ENVIRONMENT = """
    import gymnasium
    class Named(gymnasium.ObservationWrapper):
        def __init__(self, env, key):
            super().__init__(env)
            self.key = key
            self.observation_space = gymnasium.spaces.Dict({key: env.observation_space})
        def observation(self, observation):
            return {self.key: observation}
    def make(g):
        return gymnasium.make("Pendulum-v1", g=g)
    gymnasium.register("Swing-v0", "swing:make")
"""
EXPERIMENT = """
    algorithm: es
    env: swing:Swing-v0
    env_args: {g: 9}
    wrappers: [{"swing:Named": {key: pole}}]
    seed: 3
    steps: 3e4
    directions: 8
"""


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.long_on("ray")
def test_from_submission_to_results(backend, user):
    user.write("busy.py", BUSY)
    name = f"busy-{os.urandom(2).hex()}"
    options = "--on", backend, "-v", user.volume, "--name", name, "--option", "supervised=true"
    said = user("run", *options, "--detach", "--", "python", "busy.py")
    assert (said.stdout, "Its run folder is" in said.stderr) == (f"{name}\n", True)
    assert "is still" in user("run", *options, "true", status=2).stderr
    user.working(name, 2)
    assert f"{name}  {backend}" in " ".join(user("ls").stdout.split("\n"))

    user("scale", name, "4")
    workers = user.working(name, 4)
    assert all(0 < worker["busy_share"] <= 1 for worker in workers)
    assert len({worker["host"] for worker in workers}) > 1 or backend == "local"
    assert "4 of 4 workers running" in user("status", name).stdout
    assert len(json.loads(user("status", name, "--json").stdout)["workers"]) == 4
    script = "cat busy.py - | tail -n 1; exit 5"
    for job in ([], ["--job", workers[0]["job"]]):
        assert (
            user("exec", name, *job, "--", "sh", "-c", script, input="in\n", status=5).stdout
            == "in\n"
        )

    follower = user.start("logs", "-f", name)
    assert follower.stdout.readline() == "begun\n"
    user("stop", name)
    assert follower.wait(120) == 0
    assert user.status(name)["state"] == "stopped"
    eventually(lambda: backend == "docker" or not engines.jobs())
    # A busy engine may have kept a worker waiting, and the driver then says why.
    lines = [line for line in user("logs", name).stdout.splitlines() if " pending: " not in line]
    assert lines == ["begun", "from a worker"]
    user("fetch", name, "copy")
    assert (user.folder / "copy/saved").read_text() == "in time"
    assert (user.folder / "copy/metrics.jsonl").read_text() == '{"by": "worker"}\n'
    (log,) = (user.folder / "copy/logs").glob("job-*.log")
    assert user("logs", name, "--job", log.stem[4:]).stdout == "from a worker\n"


@pytest.mark.parametrize("backend", BACKENDS)
def test_text_arrives_unchanged_and_a_secret_is_never_shown(backend, user):
    user.write(
        "show.py",
        """
        import json, os, sys, roving
        def seen():
            values = [os.environ[f"V{n}"] for n in range(len(sys.argv) - 1)]
            return values, os.environ["TOKEN"][::-1]
        if __name__ == "__main__":
            with roving.Pool(1) as pool:
                roving.log(arguments=sys.argv[1:], driver=seen(), worker=pool.apply(seen))
            sys.exit(42)
        """,
    )
    secret = "hunter2 '$(X)\""
    variables = [f"--env=V{number}={text}" for number, text in enumerate(AWKWARD)]
    words = "--on", backend, "--name", "show", *variables, "--secret", "TOKEN"
    command = "--", "python", "show.py", *AWKWARD
    shown = user("run", *words, "--dry-run", *command, TOKEN=secret)
    assert "show.py" in shown.stdout
    done = user("run", *words, *command, TOKEN=secret, status=42)
    seen = [AWKWARD, secret[::-1]]
    logged = json.loads((user.folder / "runs/show/metrics.jsonl").read_text())
    assert logged == {"arguments": AWKWARD, "driver": seen, "worker": seen}
    kept = [path.read_bytes() for path in user.folder.parent.rglob("*") if path.is_file()]
    assert "hunter2" not in repr((shown, done, kept, engines.records()))


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long_on("ray")
def test_swap_reaches_jobs(backend, user):
    user.write("helper.py", "import multiprocessing\ndef name(): return multiprocessing.__name__")
    user.write(
        "main.py", "import helper, multiprocessing as m\nprint(m.Pool(1).apply(helper.name))"
    )
    assert user("run", "--on", backend, "--swap", "python", "main.py").stdout == "roving\n"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.long_on("ray")
def test_submit_gives_a_functions_value_or_its_error(backend, user, monkeypatch):
    monkeypatch.chdir(user.folder)

    def compute(divisor):
        print("computing")
        roving.log(divisor=divisor)
        return 6 / divisor

    good, bad = (roving.submit(functools.partial(compute, n), on=backend) for n in (2, 0))
    with pytest.raises(ZeroDivisionError):
        bad.result()
    assert good.result() == 3
    again = roving.Run(good.name)
    assert (again.status().state, again.result()) == ("finished", 3)
    assert (again.logs(), again.metrics()) == ("computing\n", [{"divisor": 2}])


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long_on("ray")
def test_a_run_outlives_its_terminal_and_is_found_from_another_machine(backend, user, tmp_path):
    user.write("busy.py", BUSY)
    terminal = user.start("run", "--on", backend, "--name", "lasting", "python", "busy.py")
    assert terminal.stdout.readline() == "begun\n"
    terminal.send_signal(signal.SIGKILL)
    user.working("lasting", 2)
    elsewhere = {"ROVING_HOME": str(tmp_path / "other")}
    assert "lasting" in user("ls", "--on", backend, **elsewhere).stdout
    assert (
        "is still running"
        in user("run", "--on", backend, "--name", "lasting", "true", status=2).stderr
    )
    user("stop", "lasting", "--on", backend, **elsewhere)
    assert (user.folder / "runs/lasting/saved").read_text() == "in time"


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long_on("docker", "kubernetes", "ray", "ssh")
def test_es_on_the_users_own_environment_ends_with_the_parameters_of_a_local_run(backend, user):
    user.write("swing.py", OWN_ENVIRONMENT)
    user.write("swing.yaml", EXPERIMENT)
    train = "train", "swing.yaml", "--set", "env_args.g=8"
    user(*train, "--on", backend, "--workers", "3", "--name", "there")
    user(*train, "--workers", "1", "--name", "here")
    there, here = (engines.last_parameters(user.folder / "runs" / n) for n in ("there", "here"))
    assert there == here


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long
def test_remote_actors_and_vector_environments_give_what_local_ones_do(backend, user):
    user.write(
        "main.py",
        """
        import gymnasium, numpy, roving, sys
        from roving import rl
        def outcome(envs, name):
            seen = [envs.reset(seed=0)[0], *(envs.step([1] * 4)[0] for _ in range(30))]
            envs.close()
            small = {"batch_steps": 64, "steps": 200, "eval_episodes": 1, "workers": 2}
            policy = rl.train("ppo", "CartPole-v1", name=name, **small).policy
            return numpy.array(seen).tolist(), policy.parameters.tolist()
        if __name__ == "__main__":
            makers = [lambda: gymnasium.make("CartPole-v1")] * 4
            here = outcome(gymnasium.vector.SyncVectorEnv(makers), "here")
            roving.init(sys.argv[1])
            print(outcome(rl.VectorEnv(makers, workers=2), "there") == here)
        """,
    )
    assert user(backend, python=["main.py"]).stdout == "True\n"


@pytest.mark.parametrize("backend", REMOTE)
@pytest.mark.long_on("ray")
def test_a_sweep_redoes_only_what_did_not_finish(backend, user):
    user.write("trial.py", "import roving, sys\nroving.log(score=6 / int(sys.argv[1]))")
    volume = ["-v", user.volume] * (backend == "kubernetes")
    words = "sweep", "--on", backend, *volume, "--grid", "n=0..2", "--metric", "score", "--json"
    words += "--name", f"sweep-{os.urandom(2).hex()}", "--", "python", "trial.py", "{n}"
    runs = json.loads(user(*words, status=1).stdout)["runs"]
    assert [(run["state"], run["metrics"]) for run in runs] == [
        ("finished", {"score": 6}),
        ("finished", {"score": 3}),
        ("failed", {}),
    ]
    user.write("trial.py", "import roving\nroving.log(score=4)")
    runs = json.loads(user(*words).stdout)["runs"]
    assert [(run["parameters"]["n"], run["metrics"]["score"]) for run in runs] == [
        ("1", 6),
        ("0", 4),
        ("2", 3),
    ]


@pytest.mark.parametrize("backend", REMOTE)
def test_the_doctor_finds_nothing_wrong_with_a_sound_target(backend, user):
    findings = json.loads(user("doctor", "--on", backend, "-v", user.volume, "--json").stdout)
    sound = [finding["topic"] for finding in findings if finding["level"] == "ok"]
    assert {"Access", "Workers", "CPU", "GPUs"} <= set(sound)
    assert sound.count("Files") >= 2

"""Each page's own commands and programs, really run. A test has the name of its page.

A step that is added to a page is run with the rest, unless `reading.NOT_RUN` lists it.
"""

import json
import shutil

import pytest
from reading import NOT_RUN, PAGES, PROJECT, Reader, all_steps, steps
from support import wait_until

import roving

pytestmark = pytest.mark.timeout(600)
SQUARES = ", 998001]"
SAYS_ITS_RANK = "import os; print('rank', os.environ.get('RANK'))"
KEEPS_A_POOL = """
    import os, time, roving
    with roving.Pool(1) as pool:
        while not os.path.exists("enough"):
            pool.map(time.sleep, [0.05] * 4)
    print("Had enough.")
"""
PAGE_OF = {f"test_{page.stem.lower().replace('-', '_')}": page for page in PAGES}


@pytest.fixture
def reader(request, tmp_path, monkeypatch):
    shutil.copytree(PROJECT / "examples", (folder := tmp_path / "project") / "examples")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("ROVING_HOME", str(tmp_path / "home"))
    reader = Reader(PAGE_OF[request.node.name], folder, request.config.cache.mkdir("jax"))
    script = next(text for kind, text in steps(PAGES[0]) if kind == "python")
    reader.write("script.py", script.replace("Pool(64)", "Pool(2)"))
    reader.write("train.py", SAYS_ITS_RANK)
    failures = request.session.testsfailed
    yield reader
    reader.close()
    if request.session.testsfailed == failures:
        assert not reader.steps, "The test ended before the page did."


@pytest.fixture
def stopping(reader):
    """For a page whose runs are detached."""
    names = []
    yield names.append
    for name in names:
        reader.shell(f"roving stop {name}")


def wait_for_workers(run, count):
    wait_until(lambda: len(roving.Run(run).status().workers) == count, f"{count} workers")


def files(reader, pattern):
    return [path.name for path in sorted(reader.folder.glob(pattern)) if path.stat().st_size]


def test_readme(reader):
    reader.instead |= {"roving dashboard": "roving dashboard --port 0"}
    reader.write("ddp.py", SAYS_ITS_RANK)
    said = reader.follow("roving dashboard")
    assert said.count(SQUARES) == 4
    assert "[worker-1] rank 1" in said
    assert files(reader, "*.mp4") == ["cartpole.mp4", "humanoid.mp4"]
    reader.start("roving dashboard", says="http://127.0.0.1:")
    assert "ok      Workers" in reader.follow()


def test_learning(reader):
    reader.instead |= {"Pong-v5": "Pong-v5 --set iteration_steps=64 --set eval_episodes=1"}
    reader.follow("import jax")
    reader.save("my_module.py")
    reader.follow()
    assert len(files(reader, "runs/*/best.safetensors")) == 5


def test_self_play(reader):
    small = "envs=4", "batch_steps=16", "eval_episodes=2", "hidden=8", "cnn=none"
    reader.instead |= {r"--name \w+": r"\g<0>" + "".join(f" --set {each}" for each in small)}
    reader.instead |= {"--video": "--video-width 64 --video"}
    said = reader.follow()
    assert ("against random: " in said, "Your move (0 1 2 3 4 5 6):" in said) == (True, True)
    assert files(reader, "*.gif") == ["match.gif"]


def test_own_learner(reader):
    check = "assert collector.version == 20 and agent.weights.any()"
    reader.python(then=f'if __name__ == "__main__": {check}')
    reader.follow()


def test_pytorch(reader):
    reader.instead |= {"50_000": "2048"}
    reader.python(then="assert (mine[0].weight == module.get_parameter('network.0.weight')).all()")


def test_algorithms(reader):
    reader.instead |= {" --steps 1e5 --until 200": ""}
    reader.save("my_module.py")
    reader.follow("import jax")
    reader.save("my_critic.py")
    reader.follow("from collections.abc")
    reader.save("my_reinforce.py")
    reader.follow()
    assert len(files(reader, "runs/*/best.safetensors")) == 3


def test_changing(reader):
    # The run that is continued has taken one batch, and that counts.
    reader.instead |= {r"(extra_loss=none).*": r"\1 --steps 3000"}
    reader.save("my_changes.py")
    reader.follow()
    assert len(files(reader, "runs/*/best.safetensors")) == 4


def test_serving(reader):
    reader.instead |= {
        "--until 475": "--steps 1 --set batch_steps=256",
        r"TOKEN=\.\.\.": "TOKEN=$(cat $ROVING_HOME/tokens/*)",
        "curl": "curl --silent --fail",
    }
    server = reader.start("roving serve ppo", says="http://127.0.0.1:")
    reader.follow("python")
    reader.start("python examples/policy_client.py", says="Return:")
    assert server.wait() == 0
    reader.close()
    reader.start("roving serve --policy", says="http://127.0.0.1:")
    reader.python(given="import gymnasium; env = gymnasium.make('CartPole-v1')")
    assert '{"return":1.0,"steps":1}' in reader.follow("[observations]")
    reader.save("spaces.toml")
    assert reader.shell("roving serve ppo --spaces spaces.toml --port 0 --dry-run --on docker")


def test_seeing(reader):
    reader.instead |= {
        "--video-seconds 4": "--video-seconds 0.2",
        "--watch": "",  # tests/extras/test_video.py opens the window.
        "--name walker --on": "--name walker --fresh --on",
        "s3://": "$PWD/",
    }
    reader.define("export AWS_ACCESS_KEY_ID=key AWS_SECRET_ACCESS_KEY=secret")
    for words in ("ars CartPole-v1", "es CartPole-v1", "ars Walker2d-v5 --name walker"):
        reader.shell(f"roving train {words} --steps 1 --set episode_steps=10")
    reader.follow("session =")
    assert files(reader, "walker.*") == ["walker.gif", "walker.mp4"]
    assert files(reader, "*.png") + files(reader, "*.svg") == ["plot.png", "compare.svg"]
    assert files(reader, "runs/ars-Hopper-v5-seed0/tensorboard/*")
    reader.shell("roving export walker")
    reader.python(
        given="import numpy, onnxruntime; observations = numpy.zeros((3, 17))",
        then="assert actions.shape == (3, 6)",
    )
    reader.follow()
    assert files(reader, "bucket/runs/walker/best.safetensors")


def test_search(reader):
    reader.save("fit.py")
    reader.instead |= {r"--samples \d+": "--samples 2"}
    reader.instead |= {"--steps 1 ": "--steps 2 ", "pbt": "pbt --interval 1"}
    reader.follow()
    assert files(reader, "runs/*/search.json") == ["search.json"] * 3


def test_sweeps(reader):
    reader.instead |= {"train.py": "train.py --steps 1024", "--cpu 2": "--cpu 1"}
    reader.instead |= {r"size=0.01,0.03 --grid seed=0..4": "size=0.01 --grid seed=0..1"}
    assert "MEAN return_mean" in reader.follow()
    (table,) = reader.folder.glob("examples/sb3_sweep/runs/sweep-train-*/results.csv")
    header, *rows = table.read_text().splitlines()
    assert ("return_mean" in header, len(rows)) == (True, 2)


def test_training(reader):
    reader.instead |= {"--episodes 100": "--episodes 2"}
    reader.write(
        "mine.py",
        """
        import gymnasium
        class Windy(gymnasium.Wrapper):
            def __init__(self, env, force):
                super().__init__(env)
        """,
    )
    assert "2 episodes" in reader.follow("def report")
    reader.python(given="import roving; from roving import rl; measure_success = lambda: 0.5")
    assert '"success":0.5' in (reader.folder / "runs/hopper/metrics.jsonl").read_text().replace(
        " ", ""
    )
    reader.python(
        given="import numpy; from roving import rl; observation = numpy.zeros(17)",
        then="assert action.shape == (6,)",
    )
    reader.python(given="import numpy; from roving import rl", then="assert result.fitness > -1")
    assert "pgpe on Pendulum-v1" in reader.follow()


def test_experiments(reader):
    reader.instead |= {"episodes_per_batch=2000": "episodes_per_batch=8"}
    starter = json.loads((reader.folder / "examples/experiments/swimmer-starter.json").read_text())
    starter["config"] |= {"episodes_per_batch": 8, "timesteps_per_batch": 1}
    reader.write("humanoid.json", json.dumps(starter | {"env_id": "Humanoid-v1"}))
    reader.save("hopper.toml")
    reader.follow()
    assert len(files(reader, "runs/**/best.safetensors")) == 4
    for example in reader.folder.glob("examples/experiments/*"):
        words = "--steps 1 --set episode_steps=20 --set directions=8 --set min_steps=none --json"
        assert '"iteration": 1' in reader.shell(f"roving train {example} --fresh {words}")


def test_multiprocessing(reader):
    reader.python(
        given="""
        import numpy, operator
        big_array, look_up, keys = numpy.arange(10**6), operator.getitem, range(9)
        """
    )
    reader.python(
        given="""
        import functools, types, roving
        pool, rows = roving.Pool(2), range(200)
        model = types.SimpleNamespace(predict=lambda rows: [-row for row in rows])
        """,
        then="assert scores == [-row for row in rows]",
    )
    reader.python(
        given="""
        import os, roving
        pool, workers, action, advance = roving.Pool(2), 2, 0, lambda n, action: os.getpid()
        pool.wait_until_workers_up()
        """,
        then="assert len({step.get() for step in steps}) == 2",
    )
    reader.python(
        given="""
        import roving as mp
        from sklearn import model_selection, tree
        simulate, x, y = str, [[n] for n in range(10)], [0, 1] * 5
        search = model_selection.GridSearchCV(tree.DecisionTreeClassifier(), {"max_depth": [1, 2]})
        class MyEnv:
            def step(self, action):
                return action + 1
        """,
        then="assert (future.result(), results) == ('1', [1, 1]) and search.best_params_",
    )
    reader.follow()


def test_inheritance(reader):
    assert "[10, 20]" in reader.python()


def test_files(reader):
    assert "[0, 1, 2, 3]" in reader.python()


def test_roles(reader):
    assert reader.follow("name:").count("[worker-1] rank 1") == 2
    reader.save("job.yaml")
    assert reader.follow("import roving").count("rank 3") == 2
    reader.follow()


def test_vector_env(reader):
    reader.instead |= {"100_000": "1", '"MlpPolicy", (.*)\\)\\.': r'"MlpPolicy", \1, n_steps=32).'}
    reader.python(then='if __name__ == "__main__": assert observations.shape == (16, 4)')
    reader.python(
        given="""
        import gymnasium
        from roving import rl
        env_fns = [lambda: gymnasium.make("CartPole-v1")] * 4
        """
    )
    reader.follow()


def test_moving(reader):
    reader.follow()
    assert files(reader, "runs/ppo-CartPole-v1-seed0/best.safetensors")


def test_runs(reader, stopping):
    reader.instead |= {"walk 64": "walk 2", "invitation 8": "invitation 2"}
    reader.write("train.py", KEEPS_A_POOL)
    reader.follow("roving status")
    stopping("walk")
    wait_for_workers("walk", 1)
    reader.follow("roving logs")
    wait_for_workers("walk", 2)
    reader.write("enough", "")
    assert "Had enough." in reader.follow("roving invite")

    (reader.folder / "enough").unlink()
    reader.shell("roving run --name walk --detach -- python train.py")
    wait_for_workers("walk", 1)
    reader.follow("roving worker")
    reader.start("roving worker")
    reader.start("python3 invitation")
    wait_for_workers("walk", 5)

    reader.python(
        given="import functools, roving; train = lambda seed: 2 * seed", then="assert value == 6"
    )
    reader.follow()


def test_chains(reader):
    reader.instead |= {"--name policy": "--name policy --steps 1 --set episode_steps=20"}
    reader.write("prepare.py", "open('data', 'w').write('7')")
    reader.write("report.py", "print(open('data').read())")
    assert "report: finished." in reader.follow("first =")
    given = """
        import roving
        prepare = lambda: open("data", "w").write("10")
        train = lambda seed: seed + int(open("data").read())
    """
    reader.python(given, then="assert (scores, last.logs()) == ([10, 11, 12], '10\\n')")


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


def test_benchmarks(reader):
    reader.instead |= {"--watch": "--episodes 1", "--until 5000": "--set batch_steps=512"}
    assert "mean length 1,000 steps" in reader.follow()


def test_kubeflow(reader):
    # tests/libraries runs this manifest with the real program.
    reader.write("examples/roles/torch_ddp.py", SAYS_ITS_RANK)
    shutil.copy("examples/kubeflow/pytorchjob.yaml", "job.yaml")
    reader.define("helm() { cat job.yaml; }")
    assert reader.follow().count("[worker-1] rank 2") == 3


def test_dashboard(reader):
    reader.instead |= {"dashboard$": "dashboard --port 0"}
    reader.start("roving dashboard", says="http://127.0.0.1:")
    reader.start("roving dashboard --port 0", says="http://127.0.0.1:")
    reader.follow()


def test_installing(reader):
    assert "ok      Workers" in reader.follow()


def test_settings(reader):
    reader.save("roving.toml")
    assert "--partition=gpu" in reader.shell("roving run --dry-run --on hpc true")
    reader.follow()


def test_local(reader):
    assert reader.follow("[targets").count(SQUARES) == 3
    reader.save("roving.toml")
    assert SQUARES in reader.follow()


def test_docker(reader):
    assert reader.follow().count(SQUARES) == 2


def test_kubernetes(reader):
    reader.save("roving.toml")
    assert reader.follow("metadata:").count(SQUARES) == 2
    reader.save("pod.yaml")
    manifest = reader.shell("roving run --dry-run --on aks --option pod_template=pod.yaml true")
    for part in ("agentpool: spot", "priorityClassName: batch", "ephemeral-storage: 20Gi"):
        assert part in manifest
    reader.follow()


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


def test_every_page_with_steps_has_a_test():
    assert not [name for name, page in PAGE_OF.items() if steps(page) and name not in globals()]


def test_all_that_is_not_run_is_still_in_the_manual():
    texts = [step.text for page in PAGES for step in all_steps(page)]
    assert not [start for start in NOT_RUN if not any(text.startswith(start) for text in texts)]

"""`roving serve` as a user runs it, and the files and options that it refuses."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import typer
from served import self_signed
from support import wait_until

from roving import RovingError, rl
from roving._cli.serve import serve
from roving._errors import UsageError
from roving.rl._evaluate import evaluate_run
from roving.rl._policy.spaces import BoxActions, BoxObservations, Composite, Discrete
from roving.rl._serving.spaces_file import read_spaces

SPACES = """\
[observations]
type = "Box"
shape = [1]

[actions]
type = "Discrete"
n = 2
"""
SMALL = "--set=batch_steps=64", "--set=hidden=8", "--set=learning_rate=0.01"
RUN = Path("runs/serve-ppo-signs-seed0")


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROVING_TOKEN", raising=False)
    Path("signs.toml").write_text(SPACES)


@pytest.fixture
def start():
    """Gives a server's process, its URL, and what it has said."""

    def start(*words, descriptors=None):
        command = [sys.executable, "-m", "roving", "serve", *words]
        if descriptors:
            command = ["sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh", *command]
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        said = ""
        while not (url := re.search(r"Serving at (\S+)", said)):
            line = process.stderr.readline()
            assert line, said
            said += line
        return process, url[1], said

    with ExitStack() as stack:
        yield start


def play_signs(client):
    """The right action is whether the observation is above zero. The best return is 8."""
    episode = client.start_episode()
    for seen in (1, -1, -1, 1, 1, 1, -1, -1):
        client.log_returns(episode, client.get_action(episode, [seen]) == (seen > 0))
    client.end_episode(episode, [0])


def metrics():
    return [json.loads(line) for line in (RUN / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_it_learns_across_a_restart_and_is_then_served_frozen(start, tmp_path):
    certificate, key = self_signed(tmp_path)
    words = "ppo", "--spaces=signs.toml", *SMALL, f"--tls-cert={certificate}", f"--tls-key={key}"
    server, url, said = start(*words, "--port=0", descriptors=100)
    file, token = re.search(r"kept in (.*):\n  export ROVING_TOKEN=(\w+)", said).groups()
    assert url.startswith("https://127.0.0.1:")
    assert os.stat(file).st_mode & 0o077 == 0

    client = rl.PolicyClient(url, token, ca_file=certificate, retry_seconds=90)
    with ExitStack() as idle:
        for _ in range(100):  # As many as it has descriptors, of which the checkpoint needs some.
            idle.enter_context(socket.create_connection(("127.0.0.1", urlsplit(url).port), 60))
        for _ in range(8):
            play_signs(client)
        assert wait_until(metrics)[0]["steps"] == 64
        unfinished = client.start_episode()
        server.send_signal(signal.SIGTERM)
        said = server.communicate()[1]
    assert "Run the same command to resume" in said
    assert said.count("closed to make room") == 1
    assert "Traceback" not in said

    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(client.get_action, unfinished, [1])
        server, _, said = start(*words, f"--port={url.rpartition(':')[2]}", "--until=7.7", "--json")
        assert isinstance(waiting.exception(), rl.EpisodeLost)
    assert "Resuming from iteration 1" in said
    hasty = rl.PolicyClient(url, token, ca_file=certificate, retry_seconds=0)
    with suppress(RovingError):
        while True:
            play_signs(hasty)
    out, err = server.communicate()
    assert server.returncode == 0, err
    assert json.loads(out)["return_mean"] >= 7.7
    assert [row["iteration"] for row in metrics()] == list(range(1, len(metrics()) + 1))
    assert {"dropped_steps", "abandoned_episodes", "open_episodes"} <= metrics()[-1].keys()
    assert not any(token.encode() in path.read_bytes() for path in RUN.rglob("*") if path.is_file())
    with pytest.raises(UsageError, match="no environment to play"):
        evaluate_run(RUN, episodes=1)

    _, url, _ = start("--policy", RUN.name, "--port=0")
    with rl.PolicyClient(url, token) as client:
        episode = client.start_episode()
        assert [client.get_action(episode, [seen]) for seen in (1, -1)] == [1, 0]


@pytest.mark.slow
def test_a_budget_of_seconds_ends_it_though_no_client_comes(monkeypatch):
    monkeypatch.setenv("ROVING_TOKEN", "my-own")
    words = "serve", "apex", "CartPole-v1", "--port=0", "--seconds=1", "--json"
    done = subprocess.run([sys.executable, "-m", "roving", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout).items() >= {"steps": 0, "return_mean": None}.items()
    assert "my-own" not in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("ppo", "either an environment or --spaces"),
        ("ppo CartPole-v1 --spaces signs.toml", "either an environment or --spaces"),
        ("ars CartPole-v1", "cannot learn from clients"),
        ("pp CartPole-v1", "Did you mean 'ppo'"),
        ("ppo CartPole-v1 --set lstm=8", "LSTM cannot be trained"),
        ("ppo CartPole-v1 --set episode_steps=8", "episode_steps has no effect"),
        ("ppo CartPole-v1 --set abandon_seconds=0", "abandon_seconds cannot be"),
        ("ppo CartPole-v1 --set abandon_second=9", "Did you mean 'abandon_seconds'"),
        ("ppo --spaces signs.toml --set wrappers=ClipAction", "wrappers has no effect"),
        ("ppo CartPole-v1 --worker-cpu 2", "--worker-cpu has no effect"),
        ("ppo CartPole-v1 -e ROVING_TOKEN=abc", "would store"),
        ("ppo CartPole-v1 --tls-key key.pem", "--tls-cert"),
        ("--policy run --steps 5", "--steps has no effect"),
        ("--policy run --detach", "--detach has no effect"),
        ("--policy run --set gamma=1", "gamma has no effect"),
    ],
)
def test_what_cannot_take_effect_is_refused_by_name(words, message):
    app = typer.Typer()
    app.command()(serve)
    with pytest.raises(UsageError, match=message):
        app([*words.split(), "--port=0"], standalone_mode=False)
    assert not Path("runs").exists()


def test_a_job_gets_its_extras_its_spaces_and_the_token_as_a_secret(monkeypatch):
    sent, app = [], typer.Typer()
    monkeypatch.setattr("roving._cli.training.run_elsewhere", lambda *given: sent.extend(given))
    app.command()(serve)
    command = "ppo --spaces=signs.toml --seed=3 --port=80 --on=docker"
    app(command.split(), standalone_mode=False)
    submission, _, words, *_ = sent
    assert words == [
        "--host=127.0.0.1",
        "--port=80",
        "--spaces=signs.toml",
        "--seed=3",
        "--",
        "ppo",
    ]
    assert submission.extras == {"rl", "learn", "web"}
    assert submission.settings.include == ("signs.toml",)
    assert len(submission.spec(words).secrets["ROVING_TOKEN"]) > 30


def test_a_file_of_spaces_in_yaml():
    Path("game.yaml").write_text(
        "observations:\n  type: dict\n  spaces:\n    on: {type: discrete, n: 3, start: -1}\n"
        "    at: {type: box, shape: 2}\nactions: {type: Box, shape: [2], low: -1, high: [1, 2e0]}\n"
    )
    env = read_spaces("game.yaml")
    assert env.observations == Composite(("at", "on"), (BoxObservations((2,)), Discrete(3, -1)))
    assert env.actions == BoxActions((2,), "float32", (-1, -1), (1, 2))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"Discrete"', '"Discreet"', "line 6: .*Did you mean 'Discrete'"),
        ("n = 2", "n = 0", "line 7: n cannot be 0"),
        ("n = 2", "", "line 5: A Discrete needs n"),
        ("shape = [1]", "shape = [1]\nlow = 0", "line 4: low has no effect"),
        ("shape = [1]", "shape = [9999, 9999]", "line 3: .*at most"),
        ("[actions]", "[action]", "line 5: .*Did you mean 'actions'"),
        ('"Discrete"\nn = 2', '"Box"\nshape = 2', "needs low and high"),
        ('"Discrete"\nn = 2', '"Box"\nshape = 2\nlow = nan\nhigh = 1', "line 8: low cannot be"),
        ('"Discrete"\nn = 2', '"Box"\nshape = 2\nlow = 2\nhigh = 1', "low is above high"),
        ('"Discrete"\nn = 2', '"Tuple"\nspaces = []', "actions cannot be a Tuple"),
        (SPACES, "", "is empty"),
    ],
)
def test_a_wrong_file_of_spaces_is_refused_with_its_line(old, new, message):
    Path("signs.toml").write_text(SPACES.replace(old, new))
    with pytest.raises(UsageError, match=message):
        read_spaces("signs.toml")

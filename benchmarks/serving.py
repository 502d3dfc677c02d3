"""`roving serve ppo CartPole-v1` with 8 clients on the same machine, each in its own process.

The rate is of actions served, from the end of the first iteration to the end of the last: updates
are in it, and starting and compiling are not. The return is the best policy's on new episodes,
from `roving eval`, and not the figure that ended the run.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import gymnasium

from benchmarks.harness import Figure, number
from roving import RovingError, rl

ENV_ID = "CartPole-v1"
CLIENTS = 8
SEEDS = (0, 1, 2)
TARGET = 475
MOST_STEPS = 400_000
ROVING = sys.executable, "-m", "roving"


def figures() -> Iterator[Figure]:
    returns, rates, details = zip(*map(learn, SEEDS), strict=True)
    name = f"policy server, ppo on {ENV_ID}, {CLIENTS} clients"
    yield Figure(f"{name}: return", returns, at_least=TARGET, detail="; ".join(details))
    yield Figure(f"{name}: actions a second", rates, at_least=2000)


def learn(seed: int, algorithm: str = "ppo") -> tuple[float, float, str]:
    variables = {**os.environ, "ROVING_TOKEN": os.urandom(16).hex()}
    with tempfile.TemporaryDirectory() as out, ExitStack() as stack:

        def start(*command: str, **options) -> subprocess.Popen:
            process = stack.enter_context(subprocess.Popen(command, env=variables, **options))
            stack.callback(process.kill)
            return process

        variables["ROVING_HOME"] = os.path.join(out, "home")
        run = os.path.join(out, "run")
        budget = f"--until={TARGET}", f"--steps={MOST_STEPS}", "--seconds=600"
        words = "serve", algorithm, ENV_ID, "--port=0", f"--seed={seed}", f"--out={run}", *budget
        server = start(
            *ROVING, *words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )
        said = ""
        while not (url := re.search(r"Serving at (\S+)", said)) and server.poll() is None:
            said += server.stderr.readline()
        for index in range(CLIENTS) if url else ():
            start(sys.executable, "-m", "benchmarks.serving", url[1], str(seed * CLIENTS + index))
        said += server.stderr.read()
        if server.wait():
            raise RuntimeError(f"The server failed:\n{said}")
        first, *_, last = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        evaluation = subprocess.check_output([*ROVING, "eval", run, "--episodes=20", "--json"])
    served = sum(last[key] - first[key] for key in ("steps", "dropped_steps"))
    reached = json.loads(evaluation)["return_mean"]
    detail = (
        f"seed {seed}: {number(reached)} after {last['steps']:,} steps, {last['seconds']:.0f} s"
    )
    return reached, served / (last["seconds"] - first["seconds"]), detail


def play(url: str, seed: int) -> None:
    client, env = rl.PolicyClient(url, retry_seconds=0), gymnasium.make(ENV_ID)
    env.reset(seed=seed)
    with suppress(RovingError):  # The server has ended.
        while True:
            episode, (observation, _) = client.start_episode(), env.reset()
            terminated = truncated = False
            while not (terminated or truncated):
                action = client.get_action(episode, observation)
                observation, reward, terminated, truncated, _ = env.step(action)
                client.log_returns(episode, reward)
            client.end_episode(episode, observation, truncated=not terminated)


if __name__ == "__main__":
    play(sys.argv[1], int(sys.argv[2]))

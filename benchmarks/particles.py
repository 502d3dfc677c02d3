"""The returns of `ppo` and of RLlib's PPO on two tasks of mpe2, after the same steps.

`ppo` has its presets, and rllib_particles_peer.py says how RLlib is set up. Steps are counted for
each agent. Both learn in whole batches, so RLlib goes on until it has as many steps as `ppo` took.
The last policy of each run takes its best actions, in the same episodes of mpe2's own environment.

The figures do not depend on what else the machine is doing. They take about 15 minutes of one core,
nearly all of it RLlib's. BENCHMARKS_SHARE and BENCHMARKS_SEEDS work as in games.py.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from statistics import median

from benchmarks.games import SEEDS, SHARE, train
from benchmarks.harness import Figure, by_seed, number
from benchmarks.particles_tasks import PEER, POLICIES, SHARED, mean_return
from roving import rl

STEPS = {"simple_spread": 200_000, "simple_tag": 400_000}


def figures() -> Iterator[Figure]:
    for task, policies in POLICIES.items():
        steps = round(STEPS[task] * SHARE)
        # With no evaluations on the way, the policy that a run keeps is its last.
        runs = train(f"mpe/{task}-v4", steps=steps, eval_every=None)
        returns = [returns_of(task, run) for run in runs]
        theirs = [rllib(task, seed, run) for seed, run in zip(SEEDS, runs, strict=True)]
        for policy in policies.values():
            ours, peers = ([each[policy] for each in side] for side in (returns, theirs))
            whose = "an agent's return"
            if policy != SHARED:
                whose = f"the {policy}'s return against random play"
            yield Figure(
                f"{task} after {steps:,} steps: {whose}",
                ours,
                at_least=round(median(peers), 2),
                detail=f"{by_seed(SEEDS, ours)}. {PEER}: {by_seed(SEEDS, peers)}. "
                f"Random actions: {number(mean_return(task, policy, None))}",
            )


def returns_of(task: str, run: rl.Result) -> dict[str, float]:
    return {
        name: mean_return(task, name, (run.policy if name == SHARED else run.policy[name]).act)
        for name in POLICIES[task].values()
    }


def rllib(task: str, seed: int, run: rl.Result) -> dict[str, float]:
    """The returns of RLlib's policies after as many steps as `run` took."""
    arguments = task, str(seed), str(run.metrics[-1]["steps"])
    command = sys.executable, "-m", "benchmarks.rllib_particles_peer", *arguments
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(f"{PEER} on {task}, seed {seed}: {output}", file=sys.stderr)
    return json.loads(output.splitlines()[-1])

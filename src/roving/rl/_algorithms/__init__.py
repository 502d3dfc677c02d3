"""The algorithms, one to a file, and the registry that finds them by name.

The other files are what several of them share:

    evolution.py          the base of those that learn from returns alone
    evolution_search.py   the search that those share with `rl.maximize`
    actor_learner.py      the base of those whose workers send rollouts
    gradient.py           the base of those that learn from them by gradient descent
    extra_loss.py         the user's own term in a loss
    fused.py              acting and learning as one function, on a JAX simulator
    policy_gradient.py    the base of the actor-critic ones among those
    many_agents.py        one of those for each policy of several agents
    policy_map.py         the setting that says which policy plays each agent
    state_critic.py       a critic on the state of such an environment
    off_policy.py         the base of those that learn from a replay buffer, and its saving
    jax_model.py          the model and its optimizer in JAX
    presets.py            the parts of presets that they have in common
    warm_start.py         starting from another run's policy
    starter_table.py      the table that OpenAI's ES starter prints

To add an algorithm, write its file and give it a line in `ALGORITHMS`. Importing an algorithm's
file must not import JAX.

This module needs no extra, since a machine that only submits a run reads it too.
"""

import pkgutil
from typing import TYPE_CHECKING, Any, NamedTuple

from roving import UsageError
from roving.settings import unknown

if TYPE_CHECKING:
    from roving.rl._training.algorithm import Algorithm


class Entry(NamedTuple):
    """Where an algorithm's class is, as `module:Class`, and the extras that it needs."""

    location: str
    extras: tuple[str, ...]


_NUMPY, _JAX = ("rl",), ("rl", "learn")

ALGORITHMS = {
    "ars": Entry("roving.rl._algorithms.ars:Ars", _NUMPY),
    "es": Entry("roving.rl._algorithms.es:Es", _NUMPY),
    "pgpe": Entry("roving.rl._algorithms.pgpe:Pgpe", _NUMPY),
    "ppo": Entry("roving.rl._algorithms.ppo:Ppo", _JAX),
    "impala": Entry("roving.rl._algorithms.impala:Impala", _JAX),
    "appo": Entry("roving.rl._algorithms.appo:Appo", _JAX),
    "apex": Entry("roving.rl._algorithms.apex:Apex", _JAX),
    "dqn": Entry("roving.rl._algorithms.dqn:Dqn", _JAX),
    "sac": Entry("roving.rl._algorithms.sac:Sac", _JAX),
}


def extras_of(name: str) -> tuple[str, ...]:
    """The extras that a job needs for an algorithm, found without importing it."""
    if name in ALGORITHMS:
        return ALGORITHMS[name].extras
    # The user's own class may be of either kind.
    return _JAX if ":" in name else _NUMPY


def load(name: str) -> "type[Algorithm[Any, Any]]":
    """Import the algorithm that has this name in the registry, or that is at `module:Class`."""
    from roving.rl._training.algorithm import Algorithm

    if name in ALGORITHMS:
        found = pkgutil.resolve_name(ALGORITHMS[name].location)
    elif ":" not in name:
        raise unknown("algorithm", name, ALGORITHMS)
    else:
        try:
            found = pkgutil.resolve_name(name)
        except (Exception, SystemExit) as error:
            raise UsageError(
                f"Could not import the algorithm {name}: {error}. Give module:Class, of a module "
                "that Python can import from this folder."
            ) from error
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise UsageError(f"{name} is not an algorithm. Name a subclass of rl.Algorithm.")
    return found

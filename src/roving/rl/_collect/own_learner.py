"""`rl.Collector`: the actors that the built-in algorithms use, under a learner of the user's own.

It sends the user's policy where a built-in learner sends its parameters, and hands out each grid of
steps as a `CollectedRollout`, in the environment's own shapes and types.
"""

import copy
import logging
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import gymnasium
import msgspec
import numpy as np

from roving import RovingError, UsageError
from roving.rl._collect import own_policy
from roving.rl._collect.actor_host import ActorConfig, ActorHost, RolloutRequest, RolloutResult
from roving.rl._collect.collectors import make_collector
from roving.rl._collect.evaluator import Episode
from roving.rl._collect.own_policy import STATE, ForWorkers, Layout, OwnActing, Versioned
from roving.rl._collect.rollout import Rollout, RolloutSpec, side_by_side
from roving.rl._collect.workers import Workers, sending, split_range, worker_count
from roving.rl._envs.batch import EnvCall
from roving.rl._envs.environment import Environment, EnvSource, build, resolve
from roving.rl._math.arrays import Array
from roving.rl._policy.layers import Architecture
from roving.rl._policy.model import Model
from roving.rl._policy.spaces import unmasked
from roving.rl._settings import FALLBACK_EPISODE_STEPS, Count, EnvSpec, Positive, Seed, Wrapper
from roving.settings import parse, parse_struct

notices = logging.getLogger("roving.rl")

_PATIENCE = 3


@dataclass(frozen=True, eq=False)
class CollectedRollout:
    """The steps that an `rl.Collector` gives at once, as NumPy arrays of shape (steps, envs, ...).

    Episodes follow one another down each column. Learn only from the steps that are `valid`: any
    other shows a truncated episode's last observation, or a step in which the environment failed.
    With `Dict` or `Tuple` observations, each part has such an array.

    Example:
        values, next_values = critic(rollout.observations), critic(rollout.next_observations)
        advantages, returns = rollout.gae(values, next_values, gamma=0.99, lambda_=0.95)
        learn(rollout.observations[rollout.valid], advantages[rollout.valid])
    """

    observations: Any = field(repr=False)
    """What the policy acted on."""
    next_observations: Any = field(repr=False)
    """What each step led to, which after a truncation is the episode's true last observation.

    After a termination it is the next episode's first. It shares its memory with `observations`.
    """
    actions: Array = field(repr=False)
    """As the policy gave them. The environment got those of a `Box` clipped to its bounds."""
    log_probs: Array | None = field(repr=False)
    """The policy's extra of that name, if it gave one."""
    rewards: Array = field(repr=False)
    terminated: Array = field(repr=False)
    truncated: Array = field(repr=False)
    valid: Array = field(repr=False)
    continues: Array = field(repr=False)
    """Of shape (envs,): whether each column goes on from where it ended in the rollout before.

    Where it does not, treat that rollout's last step as truncated, and carry nothing across.
    """
    extras: dict[str, Array] = field(repr=False)
    """Everything that the policy gave beside its actions."""
    masks: Array | None = field(repr=False)
    """The actions that were allowed, if the environment has an action mask."""
    next_masks: Array | None = field(repr=False)
    """Those that are allowed in `next_observations`."""
    states: Array | None = field(repr=False)
    """The state that a recurrent policy acted with. `extras["state"]` has the next.

    To train one, start from `states[0]`, and clear the state after each row that is `terminated` or
    not `valid`.
    """
    episodes: list[Episode] = field(repr=False)
    """The episodes that ended in it, each with its `reward`, `steps` and `info`."""
    failures: list[Episode] = field(repr=False)
    """The episodes that an error ended, each with a `failure` that describes it."""
    version: int
    """The version of the policy that acted, or the oldest if several did."""

    def gae(
        self, values: Any, next_values: Any, gamma: float = 0.99, lambda_: float = 0.95
    ) -> tuple[Array, Array]:
        """Estimate advantages and returns by GAE (Schulman et al., 2016, arXiv:1506.02438).

        It bootstraps at a truncation and at the rollout's end, and not at a termination. A step
        that is not valid has no advantage. To learn from other rewards, such as scaled ones, call
        it on `dataclasses.replace(rollout, rewards=scaled)`.

        Args:
            values: The values of `observations`, of shape (steps, envs) or (steps, envs, 1), as an
                array or a tensor.
            next_values: The values of `next_observations`, in the same form.
            gamma: The discount.
            lambda_: How far ahead to trust rewards over values. With 1 there is no bias.

        Returns:
            The advantages and the targets for the values, as float32 of shape (steps, envs).

        Raises:
            UsageError: The values have another shape.
        """
        now, later = self._grid("values", values), self._grid("next_values", next_values)
        errors = self.rewards + gamma * np.where(self.terminated, 0, later) - now
        advantages = np.where(self.valid, errors, 0).astype(np.float32)
        carried = gamma * lambda_ * (self.valid & ~self.terminated & ~self.truncated)
        for row in reversed(range(len(advantages) - 1)):
            advantages[row] += carried[row] * advantages[row + 1]
        return advantages, (advantages + now).astype(np.float32)

    def _grid(self, name: str, given: Any) -> Array:
        values, shape = own_policy.to_numpy(given), self.valid.shape
        if values.shape not in (shape, (*shape, 1)):
            raise UsageError(
                f"{name} has shape {values.shape}, and must have {shape}. Give the value of each "
                f"of rollout.{name.replace('values', 'observations')}, valid or not."
            )
        return values.reshape(shape)


class Collector:
    """Collects rollouts on Roving's workers, for a learner of your own in any framework.

    Iterate over it for one `CollectedRollout` after another, without end, and call `update` when
    the policy has learnt. Close it, or use it in a `with` block. It saves nothing.

    `act_batch` gets a batch in the shapes and types of the observation space, so a `Dict` arrives
    as a dict of arrays. It is also given each of these arguments that it names:

    - `rng`: a NumPy generator to draw with. A policy in JAX should make its keys from it.
    - `mask`: a row of booleans for each observation, or None if the environment has no mask.
    - `state`: a row of float32 for each observation, which is zero when an episode begins. A
      recurrent policy has an attribute `state_size`, and returns the next state as the extra
      `"state"`. It must keep nothing else between calls.
    - `deterministic`, which is False, and `return_extras`, which is True. So a policy from
      `rl.load_policy` samples its actions. Its `log_probs` are of a `Box`'s before clipping.

    Synchronous rollouts repeat for a seed on any number of workers, since a new worker plays the
    unfinished episodes' actions again. That needs workers with the same processors and libraries,
    and episodes that never hang and depend only on their seed and actions, unlike a batched
    simulator's. The policy's rows must not depend on each other, so sampling by rejection, as from
    a Beta distribution, needs `batch_size=1`.

    An environment that raises or gives NaN is built again, and its episode is listed in `failures`.
    A worker that is lost or hangs is replaced. Where its episodes cannot be played again, the next
    rollout begins new ones, and says so in `continues`. Iterating raises `WorkerLost` if one
    rollout keeps killing its worker. It raises `RovingError` if the policy raises or gives NaN,
    after three hangs in a row, and when failures spoil three rollouts in a row.

    Args:
        env: A Gymnasium id, a function that returns an environment, or an `rl.Batched`.
        policy: An object whose `act_batch(observations)` returns actions, or them and a dict of
            extras such as `log_probs`. Workers act with a copy. A `torch.nn.Module` is given
            tensors, and acts on one CPU thread, in evaluation mode and without gradients.
        workers: How many workers to start, or a range such as "0:64" for an elastic pool. By
            default, there is one for each CPU.
        envs: The columns of a rollout, which the workers share.
        steps: The rows of a rollout.
        asynchronous: Let workers go on while you learn. A rollout may then be of an older policy,
            and a column does not go on from the same column of the rollout before. Each worker
            then has `envs` divided by `workers` environments, or the next smaller divisor of
            `envs`. One with a slow link is asked for several rollouts at a time, which adds lag
            unless you raise `steps`.
        seed: Decides the episodes, and the policy's random numbers.
        env_args: Keyword arguments for `gymnasium.make`, or for your function.
        wrappers: Wrappers to put on the environment, by name, as `rl.train` takes them.
        episode_steps: A limit on the length of episodes, on top of the environment's own. Where
            there is neither, it is 10,000.
        info_keys: Numbers to copy from the info of an episode's last step, beside `is_success`.
        batch_size: The observations in a call of `act_batch` in a synchronous rollout. By default
            it is up to 64, and fewer the larger they are. A worker with only part of a batch fills
            it up with copies, so for a large network set it to `envs` divided by `workers`.
            Another size gives other random numbers.
        stall_seconds: A worker that takes longer than this over a rollout is replaced.
        action_masks: With False, the environment's action mask is not read, and rollouts have none.
        tuned: With False, CartPole and MuJoCo's tasks are stepped through Gymnasium, and not in
            batches. The numbers are the same.

    Attributes:
        observation_space: The space of one environment's observations.
        action_space: The space of its actions.
        version: How many times `update` has been called.

    Raises:
        UsageError: An argument is wrong, or the policy lacks `act_batch` or cannot be pickled.

    Example:
        with rl.Collector("CartPole-v1", agent, workers=4, envs=64, steps=32) as collector:
            for rollout in itertools.islice(collector, 100):
                learn(agent, rollout)
                collector.update(agent)
    """

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    version: int
    _monitor: "_Monitor | None" = None
    """On a run's pool there is none, since the run reports failures."""

    def __init__(
        self,
        env: EnvSource,
        policy: Any,
        *,
        workers: int | str | None = None,
        envs: int = 16,
        steps: int = 128,
        asynchronous: bool = False,
        seed: int = 0,
        env_args: Mapping[str, Any] | None = None,
        wrappers: Sequence[Wrapper] = (),
        episode_steps: int | None = None,
        info_keys: Sequence[str] = (),
        batch_size: int | None = None,
        stall_seconds: float = 600.0,
        action_masks: bool = True,
        tuned: bool = True,
    ) -> None:
        wrappers = parse("wrappers", wrappers, tuple[Wrapper, ...])
        environment = resolve(env, env_args, wrappers)
        if not parse("action_masks", action_masks, bool):
            environment = replace(environment, observations=unmasked(environment.observations))
        own_policy.refuse_unfit(policy, environment)
        if environment.is_jax:
            notices.warning(
                f"Workers will step the JAX simulator {environment.name} from Python, one copy at "
                "a time, which is slow. Only rl.train's ppo compiles it; in a loop of your own, "
                "step it with jax.vmap."
            )
        limit = parse("episode_steps", episode_steps, Count | None)
        keys = parse("info_keys", info_keys, tuple[str, ...])
        options = _Options.of(
            envs=envs,
            steps=steps,
            asynchronous=asynchronous,
            seed=seed,
            tuned=tuned,
            batch_size=batch_size,
            stall_seconds=stall_seconds,
        )
        least, most = split_range(workers)
        with ExitStack() as stack:
            pool = Workers(
                worker_count(most, options.envs, "environments", "envs"),
                _prepare,
                lambda: None,  # Only an exception, such as that of Ctrl-C, stops a user's learner.
                subject=f"Environment {environment.name} or the policy",
                sent=f"The function that makes {environment.name}",
                min_workers=least,
            )
            stack.enter_context(pool)
            self._start(pool, environment, environment.spec(limit, info_keys=keys), options)
            self._publish(policy, version=0)
            self._owned = stack.pop_all()
        self._monitor = _Monitor(environment.name, has_limit=bool(limit or environment.time_limit))

    @classmethod
    def _on(
        cls, workers: Workers, environment: Environment, env_spec: EnvSpec, **options: object
    ) -> Self:
        """Make a collector on a run's pool, with no policy yet. The run closes the pool."""
        self = cls.__new__(cls)
        self._start(workers, environment, env_spec, _Options.of(**options))
        self._owned = ExitStack()
        return self

    def _start(
        self, workers: Workers, environment: Environment, env_spec: EnvSpec, options: "_Options"
    ) -> None:
        self._workers, self._environment, self._is_closed = workers, environment, False
        with closing(build(environment.name, environment.make)) as env:
            self.observation_space, self.action_space = env.observation_space, env.action_space
        self._layout = layout = Layout(environment, self.observation_space)
        self._pieces = pieces = options.pieces(workers.count)
        self._is_synchronous = not options.asynchronous
        self._taken: list[Rollout] = []
        queue_size = pieces if options.asynchronous else None
        batch_size = options.batch_size or own_policy.default_batch_size(layout)
        config = ActorConfig(
            environment.make,
            # An actor reads only the spaces of its model, since the user's policy is what acts.
            Model(Architecture.linear(layout.flat, environment.actions), shares_layers=True),
            RolloutSpec(options.steps, options.envs // pieces, 1, None, queue_size),
            env_spec,
            options.seed,
            environment.pixels,
            options.tuned,
            partial(OwnActing, layout, self.action_space, batch_size),
            layout.is_wide,
        )
        collect = partial(_collect, workers.share(_Actors(config)))
        self._source = make_collector(config, workers, options.stall_seconds, collect)

    @property
    def workers(self) -> int:
        """The number of workers at full size. `roving scale` and machines that join change it."""
        return self._workers.count

    def update(self, policy: Any) -> None:
        """Act with a copy of `policy`, as it is now, in every rollout that has not begun.

        It crosses once to each job, however many workers that has.

        Raises:
            UsageError: It lacks `act_batch`, cannot be pickled, or has another `state_size`.
        """
        self._check_open()
        if (size := own_policy.state_size_of(policy)) != self._state_size:
            raise UsageError(
                f"This policy has a recurrent state of {size} numbers, and the episodes under way "
                f"have {self._state_size}. Make a new rl.Collector for it."
            )
        self._publish(policy, self.version + 1)

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> None:
        """Call a method of every environment, before each rollout that has not begun.

        An environment that is built later gets all the calls so far, in order. Nothing comes back,
        and an error in the method is raised when the next rollout is asked for.
        """
        self._call(name, arguments, keywords, sets=False)

    def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute of every environment, in the way of `call`. They must have it."""
        self._call(name, (value,), {}, sets=True)

    def close(self) -> None:
        """Close the environments and end the workers."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: Any) -> None:
        self._is_closed = True
        self._source.close()
        self._owned.__exit__(*details)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> CollectedRollout:
        """Wait for the next rollout.

        Raises:
            UsageError: What the policy gave does not fit.
            WorkerLost: The environment or the policy keeps killing its worker.
            RovingError: The policy raised, or the environments keep hanging or failing.
        """
        self._check_open()
        while len(self._taken) < self._pieces:
            self._taken.append(self._source.take())
        pieces, self._taken = self._taken, []
        rollout = self._collected(side_by_side(pieces), int(min(p.version for p in pieces)))
        if self._monitor:
            self._monitor.review(rollout)
        return rollout

    def _publish(self, policy: Any, version: int) -> None:
        own_policy.refuse_unfit(policy, self._environment)
        with sending("The policy", "Leave it out in the policy's __getstate__."):
            copied = ForWorkers(policy)
        self._source.publish(Versioned(self._workers.share(copied), version))
        self.version, self._state_size = version, own_policy.state_size_of(policy)

    def _call(self, name: str, arguments: Any, keywords: Any, *, sets: bool) -> None:
        self._check_open()
        with sending(f"What is given to {name}", "Give plain values."):
            arguments, keywords = copy.deepcopy((arguments, keywords))
        self._source.call(EnvCall(self._source.last_call + 1, name, arguments, keywords, sets))

    def _check_open(self) -> None:
        if self._is_closed:
            raise UsageError("This rl.Collector is closed. Use it inside its `with` block.")

    def _collected(self, rollout: Rollout, version: int) -> CollectedRollout:
        steps, extras = rollout.steps, dict(rollout.extras)
        layout, parts = self._layout, self._layout.parts(steps.observations)
        masks, states, continues = layout.masks(parts), None, np.asarray(rollout.continues)
        if self._state_size:
            goes_on = (steps.valid & ~steps.terminated)[..., None]
            states = np.concatenate([steps.lstm_state, np.where(goes_on, extras[STATE], 0)[:-1]])
        return CollectedRollout(
            observations=layout.observations(part[:-1] for part in parts),
            next_observations=layout.observations(part[1:] for part in parts),
            actions=steps.actions.copy(),  # The log of actions keeps the original.
            log_probs=extras.get("log_probs"),
            rewards=steps.rewards,
            terminated=steps.terminated,
            truncated=rollout.truncated,
            valid=steps.valid,
            continues=continues & self._is_synchronous,
            extras=extras,
            masks=None if masks is None else masks[:-1],
            next_masks=None if masks is None else masks[1:],
            states=states,
            episodes=[episode for episode in rollout.episodes if not episode.failure],
            failures=[episode for episode in rollout.episodes if episode.failure],
            version=version,
        )


class _Options(msgspec.Struct, frozen=True):
    """The arguments of a `Collector` that say how to collect."""

    envs: Count
    steps: Count
    asynchronous: bool
    seed: Seed
    tuned: bool
    batch_size: Count | None = None
    stall_seconds: Positive = 600.0

    @classmethod
    def of(cls, **given: object) -> Self:
        options = parse_struct(cls, given)
        if options.asynchronous and options.batch_size:
            raise UsageError(
                "batch_size is for synchronous rollouts. An asynchronous worker acts on all its "
                "environments at once, so drop it."
            )
        return options

    def pieces(self, workers: int) -> int:
        """How many of the actors' rollouts, all of one width, make one of the user's."""
        if not self.asynchronous:
            return 1
        least = min(max(workers, 1), self.envs)
        return next(count for count in range(least, self.envs + 1) if self.envs % count == 0)


class _Monitor:
    """Tells the user about episodes that went wrong, and gives up when most of them do."""

    def __init__(self, name: str, *, has_limit: bool) -> None:
        self._name, self._warns_of_limit = name, not has_limit
        self._failed = self._bad_rollouts = 0
        self._next_notice = 1

    def review(self, rollout: CollectedRollout) -> None:
        if self._warns_of_limit and any(episode.hit_limit for episode in rollout.episodes):
            self._warns_of_limit = False
            notices.warning(
                f"Environment {self._name} has no time limit, so episodes are truncated at "
                f"{FALLBACK_EPISODE_STEPS:,} steps. To choose another limit, set episode_steps."
            )
        failures = [episode.failure for episode in rollout.failures if episode.failure]
        is_bad = len(failures) > len(rollout.episodes) + rollout.valid.shape[1]
        self._bad_rollouts = self._bad_rollouts + 1 if is_bad else 0
        if not failures:
            return
        self._failed += len(failures)
        evidence = f"Environment {self._name} {failures[0].summary}."
        if self._bad_rollouts >= _PATIENCE:
            raise RovingError(
                f"{evidence} Such failures spoiled most of {_PATIENCE} rollouts in a row. Mend the "
                f"environment.\n{failures[0].traceback}".strip()
            )
        if self._failed >= self._next_notice:
            self._next_notice = 10 * self._failed
            notices.warning(
                f"{evidence} Steps that fail are not valid ({self._failed} so far); see "
                "rollout.failures."
            )


def _prepare() -> None:
    """Have a worker import this module as it starts, so that no rollout is timed with that."""


class _Actors:
    """A collector's actors in one worker. It is a shared value, so any pool can have them."""

    def __init__(self, config: ActorConfig) -> None:
        self._config = config

    @cached_property
    def host(self) -> ActorHost:
        host = ActorHost(self._config)
        weakref.finalize(self, host.close)
        return host


def _collect(actors: _Actors, request: RolloutRequest, sent: Versioned) -> RolloutResult | None:
    return actors.host.collect(request, sent)

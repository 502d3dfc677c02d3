"""What the gradient algorithms share. Each adds `learn` and `update`."""

import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from roving._errors import RovingError
from roving._runs.checkpoints import Checkpoint
from roving.rl._collect.episodes import Episode, EpisodeSpec
from roving.rl._collect.rollout import Experience, Parameters, Rollout, side_by_side
from roving.rl._learning.differentiable import Differentiable, Figures, Point, Terms, compiled
from roving.rl._learning.settings import LearnerSettings
from roving.rl._math.moments import Moments
from roving.rl._policy.files import Rules, latest_in
from roving.rl._policy.layers import Array
from roving.rl._policy.policy import Policy
from roving.rl._training.algorithm import Evaluation, Iteration

if TYPE_CHECKING:
    from roving.rl._learning.plan import LearningPlan

notices = logging.getLogger("roving.rl")

S = TypeVar("S", bound=LearnerSettings)

_FEWEST_REPORTED = 10
_FINAL_RATE_SHARE = 0.1
_LARGEST_SCALED_REWARD = 10.0


class State(NamedTuple):
    point: Point
    target: Array | None
    """Ape-X's slow copy of the parameters."""
    observations: Moments
    returns: Moments
    steps: int
    version: int


class Learner(ABC, Generic[S]):
    def __init__(self, plan: "LearningPlan", experience: Experience) -> None:
        self.settings = cast(S, plan.settings)
        self.seed = plan.seed
        self.model = Differentiable(plan.model, plan.settings)
        self.experience = experience
        self._plan = plan
        self._published: Parameters | None = None
        self._recent: deque[Episode] = deque(maxlen=_FEWEST_REPORTED)
        # Of the iteration in progress.
        self._episodes: list[Episode] = []
        self._figures: list[Figures] = []
        if (device := jax.devices()[0]).platform != "cpu":
            notices.info(f"The learner is on {device.device_kind}.")

    @abstractmethod
    def learn(self, state: State) -> State:
        """Take rollouts, and call `compiled_update` on them."""

    @abstractmethod
    def update(self, *arguments: Any, **keywords: Any) -> tuple[Any, Figures]:
        """A pure function of arrays, for JAX to compile."""

    # For `learn`.

    @cached_property
    def compiled_update(self) -> Any:
        return compiled(self.update)

    def gather(self, state: State, count: int = 1) -> tuple[State, Rollout]:
        """The next `count` rollouts as one, and `state` with their returns counted.

        Those that begin from now on are of `state`.
        """
        self.experience.publish(self.parameters(state))
        depth = self.experience.queue_depth
        rollout = side_by_side([self.experience.take() for _ in range(count)])
        self._episodes += rollout.episodes
        self.report({"policy_lag": state.version - rollout.version, "queue_depth": depth})
        if (sums := rollout.discounted[rollout.steps.valid]).size:
            state = state._replace(returns=state.returns.merge(Moments.of(sums[:, None])))
        return state, rollout

    def terms(self, state: State) -> Terms:
        settings, (_, mean, scale, _) = self.settings, self.parameters(state)
        reward_scale = 1.0
        if getattr(settings, "normalize_rewards", False):
            returns = state.returns
            spread = (returns.squared_deviations[0] / max(returns.samples, 1)) ** 0.5
            # Until some returns differ, there is nothing to scale by.
            reward_scale = 1 / spread if spread > 1e-8 else 1.0
        annealed = min(state.steps / settings.anneal_steps, 1) if settings.anneal_steps else 0
        rate = settings.learning_rate * (1 - annealed * (1 - _FINAL_RATE_SHARE))
        return Terms(mean, scale, np.float32(reward_scale), np.float32(rate))

    def scaled(self, rewards: Array, terms: Terms) -> Array:
        if not getattr(self.settings, "normalize_rewards", False):
            return rewards
        return (rewards * terms.reward_scale).clip(-_LARGEST_SCALED_REWARD, _LARGEST_SCALED_REWARD)

    def report(self, figures: Figures) -> None:
        """The iteration's metrics get the mean of each."""
        self._figures.append(figures)

    def after(self, state: State, rollout: Rollout, point: Point) -> State:
        """Observations are counted only now, so that an update sees what the actors saw."""
        observations, valid = state.observations, rollout.steps.valid
        if self._plan.tracks_observations and valid.any():
            observations = observations.merge(Moments.of(rollout.steps.observations[:-1][valid]))
        return state._replace(
            point=point,
            observations=observations,
            steps=state.steps + int(valid.sum()),
            version=state.version + 1,
        )

    def parameters(self, state: State) -> Parameters:
        if not self._published or self._published.version != state.version:
            vector = np.asarray(state.point.parameters)
            if not self._plan.model.is_sound(vector):
                raise RovingError(
                    f"Training diverged after {state.steps:,} steps: the parameters are not "
                    "finite. The last good iteration is saved. Start again with a lower "
                    "learning_rate, or with observations and rewards normalised."
                )
            normaliser = self._plan.normaliser(state.observations)
            self._published = Parameters(vector, *normaliser, state.version)
        return self._published

    # For `Training`.

    @property
    def rules(self) -> Rules:
        return self._plan.rules

    @property
    def workers(self) -> int:
        return self.experience.workers

    def start(self) -> State:
        parameters, observations = self._plan.starting_point()
        return State(self.model.start(parameters), None, observations, Moments.empty(1), 0, 0)

    def policy(self, state: State) -> Policy:
        return self._plan.model.policy(*self.parameters(state)[:3])

    def play(self, policy: Policy, trials: Sequence[EpisodeSpec]) -> list[Episode]:
        return self.experience.play(policy, trials)

    def iterate(
        self, state: State, iteration: int, trials: Sequence[EpisodeSpec]
    ) -> Iteration[State]:
        self._episodes, self._figures, before = [], [], state
        wanted, taken = getattr(self.settings, "iteration_steps", 1), 0
        # By rows and not steps, so that an iteration ends even if every step fails.
        while taken < wanted:
            state = self.learn(state)
            taken += self._plan.rows_an_update
        policy = self.policy(state)
        self.experience.publish(self.parameters(state))
        played = [episode for episode in self._episodes if not episode.failure]
        self._recent += played
        # Those still going count too, or the failures would be all that end in a short iteration.
        under_way = self.settings.rollout_shape[1]
        return Iteration(
            state,
            steps=state.steps - before.steps,
            episodes=self._episodes,
            recent=max(played, list(self._recent), key=len),
            lost_share=(len(self._episodes) - len(played)) / (len(self._episodes) + under_way),
            metrics={"updates": int(state.point.adam.count), **_means(self._figures)},
            evaluation=Evaluation(policy, iteration, self.play(policy, trials)) if trials else None,
        )

    def to_checkpoint(self, state: State) -> Checkpoint:
        (parameters, adam), own = state.point, self._plan.model.architecture.parameter_count
        tensors = {
            "learner.parameters": parameters[own:],
            "optimizer.mean": adam.mu,
            "optimizer.square": adam.nu,
            **({} if state.target is None else {"learner.target": state.target}),
            **state.observations.tensors("observations"),
            **state.returns.tensors("returns"),
        }
        facts = {
            "updates": int(adam.count),
            "version": state.version,
            "observed": state.observations.samples,
            "rewarded": state.returns.samples,
        }
        return Checkpoint(jax.device_get(tensors), facts)

    def from_checkpoint(self, checkpoint: Checkpoint) -> State:
        tensors, facts, policy = checkpoint.tensors, checkpoint.facts, latest_in(checkpoint).policy
        self._plan.refuse_other_layers(policy, f"The checkpoint in {self._plan.path}")
        point = self.model.start(np.concatenate([policy.parameters, tensors["learner.parameters"]]))
        moments = tensors["optimizer.mean"], tensors["optimizer.square"]
        adam = type(point.adam)(jnp.int32(facts["updates"]), *map(jnp.asarray, moments))
        return State(
            point._replace(adam=adam),
            tensors.get("learner.target"),
            Moments.from_tensors(facts["observed"], tensors, "observations"),
            Moments.from_tensors(facts["rewarded"], tensors, "returns"),
            facts["steps"],
            facts["version"],
        )


def _means(reports: list[Figures]) -> dict[str, Any]:
    values: dict[str, list[float]] = {}
    for figures in reports:
        for name, value in figures.items():
            values.setdefault(name, []).append(float(value))
    means = {name: sum(each) / len(each) for name, each in values.items()}
    # JSON has no infinity.
    return {name: mean if np.isfinite(mean) else None for name, mean in means.items()}

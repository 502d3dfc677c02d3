"""A gradient algorithm on several agents: a learner for each learnt policy, and one set of actors.

Each learner is an ordinary instance of the algorithm, which sees only its own policy's spaces and
its own grid of each rollout. This module gives them their batches, and puts their metrics, policies
and checkpoints together.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from roving.rl._algorithms import policy_map
from roving.rl._algorithms.actor_learner import ActorLearner, mean_metrics
from roving.rl._algorithms.gradient import LearnerState
from roving.rl._algorithms.jax_model import Metrics
from roving.rl._algorithms.policy_gradient import PolicyGradient
from roving.rl._algorithms.state_critic import with_state_critic
from roving.rl._collect.actor_host import ActorConfig
from roving.rl._collect.collectors import as_sent
from roving.rl._collect.evaluator import Episode, EpisodeSpec
from roving.rl._collect.games_actor import Lineup, Matchmaker, Seating
from roving.rl._collect.games_evaluator import needs_copies
from roving.rl._collect.rollout import side_by_side
from roving.rl._envs.agents import Agents
from roving.rl._math.arrays import within
from roving.rl._policy.layers import Architecture
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import BoxActions, images_in
from roving.rl._policy.team import Member, Team
from roving.rl._policy_files import SavedPolicy, latest_in
from roving.rl._settings import FROZEN, Given
from roving.rl._training.algorithm import Iteration, MemoryNeed, RunConfig
from roving.runs import Checkpoint
from roving.settings import SettingError

# Below this correlation of their returns in random play, two agents count as rivals.
_RIVALRY = -0.5
_PREFIX = "learners"


class AgentsState(NamedTuple):
    """All that a run of several agents has learnt."""

    learners: Mapping[str, LearnerState]
    league: Any = None
    """What a subclass keeps of its opponents."""


class Resolved(NamedTuple):
    """What `resolve` has loaded and tried, as `RunConfig.policies` keeps it."""

    learners: Mapping[str, Mapping[str, Any]]
    """The fields in which each learner's configuration differs from the run's."""
    fixed: Mapping[str, Member]


class ManyAgents(ActorLearner[Any, AgentsState]):
    """Runs the configuration's algorithm on an environment of several agents."""

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        for name in "Settings", "Options", "adjustable":  # Schedules and callbacks look here.
            setattr(self, name, getattr(config.algorithm_class, name))
        assert config.environment.agents
        self._known = config.environment.agents
        self.map = policy_map.read_map(self.settings.policies, self._known, self.environment.name)
        self._fixed: Mapping[str, Member] = config.policies.fixed if config.policies else {}
        self._lineup: Lineup | None = None

    def opponents(self, state: AgentsState) -> Matchmaker | None:
        """Who takes some agents' places in the next rollouts. By default, nobody does."""
        return None

    # The learners.

    @cached_property
    def learners(self) -> dict[str, PolicyGradient[Any]]:
        return {name: self._learner(name) for name in self.map.learnt}

    def _learner(self, name: str) -> PolicyGradient[Any]:
        config, kind = self.config, self.config.algorithm_class
        if self.settings.state_critic:
            kind = with_state_critic(kind, self._known.state_size)
        # Policies of the same shape must not start alike.
        seed = config.seed + 2**32 * self.map.learnt.index(name)
        environment = replace(self.environment.seen_by(self.map.first_agent(name)), agents=None)
        own = replace(config, algorithm_class=kind, environment=environment, seed=seed)
        if config.policies:
            own = replace(own, **config.policies.learners[name])
        learner = (own if config.policies else own.with_scaled_actions()).build()
        assert isinstance(learner, PolicyGradient)
        agents_of = self.map.policies.count
        learner.batch_share = agents_of(name) / max(map(agents_of, self.map.learnt))
        return learner

    @property
    def _first(self) -> PolicyGradient[Any]:
        return self.learners[self.map.learnt[0]]

    @cached_property
    def architecture(self) -> Architecture:
        return self._first.architecture

    @cached_property
    def agents(self) -> Agents:
        """The agents, each with its observations as its own policy reads them."""
        known = {
            k: each.architecture for k, each in self._fixed.items() if isinstance(each, Policy)
        }
        known |= {name: learner.architecture for name, learner in self.learners.items()}
        return self._known.as_seen_by([known.get(name) for name in self.map.policies])

    @property
    def keeps_latest(self) -> bool:
        known, policies = self._known, self.map.policies
        learnt = [agent for agent, name in enumerate(policies) if name in self.map.learnt]
        if self.settings.self_play:  # Its ratings say which is best.
            return False
        if known.is_zero_sum and len(learnt) == len(policies):  # Their mean return never moves.
            return True
        if len(self.map.learnt) > 1:
            return not known.share_a_reward(learnt)
        # One policy's mean return is its skill, unless it earns some of that from itself.
        returns = np.array(known.random_returns)[:, learnt]
        varying = returns[:, returns.std(axis=0) > 1e-9]
        return varying.shape[1] > 1 and bool(np.corrcoef(varying.T).min() < _RIVALRY)

    def adjust(self, steps: int) -> None:
        super().adjust(steps)
        for learner in self.learners.values():
            learner.changed = self.changed

    @contextmanager
    def following_variables(self) -> Iterator[None]:
        with ExitStack() as stack:
            for learner in self.learners.values():
                stack.enter_context(learner.following_variables())
            yield

    # Before the run starts.

    def resolve(self, given: Given, preset: Given) -> RunConfig:
        self._refuse_misfit(given)
        idle = {name: _idle_settings(each) for name, each in self.learners.items()}
        # What the user gave must suit some policy, and the others go without it.
        refused = given.keys() & set.intersection(*map(set, idle.values()))
        resolved = {}
        for name, learner in self.learners.items():
            dropped = {key: value for key, value in idle[name].items() if key not in refused}
            own = replace(learner.config, settings=structs.replace(learner.settings, **dropped))
            taken = {key: value for key, value in given.items() if key not in dropped}
            resolved[name] = own.build().resolve(taken, preset)
        fields = "environment", "settings", "network", "warm_start"
        learners = {
            k: {field: getattr(each, field) for field in fields} for k, each in resolved.items()
        }
        earlier = None if self.config.starts_from else self.config.earlier_policy()
        fixed = policy_map.fixed_members(self.map, given.get(policy_map.KEY), self._known, earlier)
        first = resolved[self.map.learnt[0]]
        of_others = {
            key: getattr(resolved[name].settings, key)
            for key in idle[self.map.learnt[0]]
            for name in resolved
            if key not in idle[name]
        }
        config = replace(
            self.config,
            environment=replace(first.environment, agents=self._known),
            settings=structs.replace(first.settings, **of_others),
            network=first.network,
            policies=Resolved(learners, fixed),
        )
        type(self)(config).refuse_oversized()
        return config

    def _refuse_misfit(self, given: Given) -> None:
        name, known = self.environment.name, self._known
        if self.keeps_latest and self.config.budget.until is not None:
            raise SettingError(
                "until",
                f"The agents of {name} do not share their rewards, so their mean return does not "
                "say how well they play. Give steps or seconds, or end the run from a callback.",
            )
        if not self.settings.state_critic:
            return
        if not known.state_size:
            raise SettingError(
                "state_critic",
                f"state_critic needs a state() that returns an array, which {name} lacks.",
            )
        for learner in self.learners.values():
            if learner.environment.pixels or images_in(learner.environment.observations):
                raise SettingError(
                    "state_critic",
                    f"state_critic is an MLP, and {name} has pixels as observations. Drop it.",
                )
        if "share_layers" in given:
            raise SettingError("share_layers", "state_critic has layers of its own. Drop one.")

    def memory_needs(self) -> Iterator[MemoryNeed]:
        state_bytes = 4 * self._known.state_size * self.settings.state_critic
        size_bytes = sum(
            8 * (each.step_bytes + state_bytes) * each.batch_steps * self.map.policies.count(name)
            for name, each in self.learners.items()
        )
        yield MemoryNeed("A batch of all the agents", size_bytes, "Give it fewer steps.")

    # An iteration.

    def initial_state(self) -> AgentsState:
        return AgentsState({name: each.initial_state() for name, each in self.learners.items()})

    def iterate(
        self, state: AgentsState, iteration: int, evaluation: Sequence[EpisodeSpec]
    ) -> Iteration[AgentsState]:
        first, before, collector = self._first, _steps(state), self._collector
        episodes, shared = list[Episode](), list[Metrics]()
        reports: dict[str, list[Metrics]] = {name: [] for name in self.learners}
        for _ in range(0, first.iteration_steps, first.batch_steps):
            collector.publish(lineup := self._lineup_of(state))
            depth = collector.queue_depth
            rollout = side_by_side([collector.take() for _ in range(first.rollouts_per_batch)])
            learnt, steps = dict(state.learners), _steps(state)
            for name, learner in self.learners.items():
                own, was = rollout.by_policy[name], learnt[name]
                learnt[name] = was._replace(version=was.version + 1)
                if own.steps.valid.any():  # Otherwise Adam's momentum alone would move it.
                    learnt[name], metrics = learner.learn_batch(was, own)
                    steps += learnt[name].steps - was.steps
                    reports[name].append(metrics)
            # Schedules follow the run's steps, which are those of all its learners.
            state = state._replace(learners={k: v._replace(steps=steps) for k, v in learnt.items()})
            episodes += rollout.episodes
            shared.append({"policy_lag": lineup.version - rollout.version, "queue_depth": depth})
        collector.publish(self._lineup_of(state))

        metrics = mean_metrics(shared)
        for name, learnt_state in state.learners.items():
            prefix = f"{name}/" if len(self.learners) > 1 else ""
            updates = int(learnt_state.train_state.adam.count)
            own_metrics = {"updates": updates, **mean_metrics(reports[name])}
            metrics |= {prefix + key: value for key, value in own_metrics.items()}
        return self._finished(state, _steps(state) - before, episodes, first.rollouts.envs, metrics)

    def _lineup_of(self, state: AgentsState) -> Lineup:
        """What the actors play with. It is made anew only when it has changed."""
        version, opponents = state.learners[self.map.learnt[0]].version, self.opponents(state)
        if not self._lineup or self._lineup.version != version:
            learnt = {
                name: as_sent(self._workers, learner._parameters(state.learners[name]))
                for name, learner in self.learners.items()
            }
            self._lineup = Lineup(version, learnt, self._sent_fixed, opponents)
        elif self._lineup.opponents is not opponents:
            self._lineup = self._lineup._replace(opponents=opponents)
        return self._lineup

    @cached_property
    def _sent_fixed(self) -> Mapping[str, Member]:
        return self._workers.share(self._fixed) if self._fixed else {}

    def policy(self, state: AgentsState) -> Policy:
        learnt = {name: each.policy(state.learners[name]) for name, each in self.learners.items()}
        if not self.settings.policies:
            return learnt[policy_map.SHARED]
        agents = dict(zip(self._known.names, self.map.policies, strict=True))
        return Team({**learnt, **self._fixed}, agents, self.map.learnt)

    def restored(self, policy: Policy) -> Policy:
        if not isinstance(policy, Team):
            return super().restored(policy)
        learnt = {name: each.restored(policy[name]) for name, each in self.learners.items()}
        return policy.with_members({**learnt, **self._fixed})

    def to_checkpoint(self, state: AgentsState) -> Checkpoint:
        saved = {
            name: each.to_checkpoint(state.learners[name]) for name, each in self.learners.items()
        }
        tensors = {
            f"{_PREFIX}.{name}.{key}": tensor
            for name, each in saved.items()
            for key, tensor in each.tensors.items()
        }
        return Checkpoint(tensors, {_PREFIX: {name: each.facts for name, each in saved.items()}})

    def from_checkpoint(self, checkpoint: Checkpoint) -> AgentsState:
        policy, states = latest_in(checkpoint).policy, {}
        for name, learner in self.learners.items():
            own = policy[name] if isinstance(policy, Team) else policy
            saved = SavedPolicy(own, self.env_spec, checkpoint.facts["iteration"]).to_checkpoint()
            tensors = within(checkpoint.tensors, f"{_PREFIX}.{name}")
            facts = {**checkpoint.facts[_PREFIX][name], "steps": checkpoint.facts["steps"]}
            states[name] = learner.from_checkpoint(
                Checkpoint({**saved.tensors, **tensors}, {**saved.facts, **facts})
            )
        if isinstance(policy, Team):
            # A job that was restarted has a checkpoint that `resolve` did not look for.
            self._fixed = {
                name: policy.members[name] if _is_from_a_run(self.map.sources[name][1]) else member
                for name, member in self._fixed.items()
            }
        return AgentsState(states)

    @property
    def _actors(self) -> ActorConfig:
        seating = Seating(
            replace(self.agents, shows_state=self.settings.state_critic),
            self.map.policies,
            {name: learner.model for name, learner in self.learners.items()},
            may_be_fast=not any(map(needs_copies, self._fixed.values())),
        )
        return self._first._actors._replace(seating=seating)


def _idle_settings(learner: PolicyGradient[Any]) -> dict[str, Any]:
    """The settings that have no place in a policy's spaces, each with its value for none."""
    idle: dict[str, Any] = {}
    if learner.settings.cnn and not learner.architecture.images:
        idle["cnn"] = ()
    if not isinstance(learner.environment.actions, BoxActions):
        idle["action_std"] = None
    return idle


def _steps(state: AgentsState) -> int:
    return next(iter(state.learners.values())).steps


def _is_from_a_run(label: str) -> bool:
    return label.startswith(FROZEN) and not label.startswith(f"{FROZEN}policy#")

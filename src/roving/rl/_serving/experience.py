"""Clients' episodes as a learner's `Experience`. To the service, this is the `Agent`."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from roving.rl._collect.actor import Behaviour, batch_decoder
from roving.rl._collect.episodes import Episode, EpisodeSpec
from roving.rl._collect.rollout import Parameters, Rollout, Score
from roving.rl._learning.plan import LearningPlan
from roving.rl._learning.settings import ApexSettings
from roving.rl._math.distributions import chosen
from roving.rl._math.randomness import Stream, generator
from roving.rl._policy.policy import Policy
from roving.rl._serving.episodes import Backlog, Decision, Move, OpenEpisode, Question, Step
from roving.rl._serving.requests import Json

# Ape-X's episodes take turns at being this many actors.
_EPSILONS = 8


class Clients:
    workers = 0

    def __init__(
        self, plan: LearningPlan, on_ready: Callable[[], None], check_stop: Callable[[], None]
    ) -> None:
        """`on_ready` is called when there is first a policy to act with."""
        self._plan, self._on_ready, self._check_stop = plan, on_ready, check_stop
        self._settings = settings = plan.settings
        self._space = plan.environment.actions
        self._decode = batch_decoder(self._space)
        # One more than may wait, so that nothing is dropped while the learner wakes.
        self.backlog = Backlog(settings.rollout_shape, getattr(settings, "queue_size", 1) + 1)
        self._behaviour: Behaviour
        self._rng: np.random.Generator
        self._is_ready = False

        epsilons = [0.0]
        if isinstance(settings, ApexSettings):
            epsilons = [settings.epsilon_of(actor, _EPSILONS) for actor in range(_EPSILONS)]
        self._epsilons = itertools.cycle(epsilons)
        self._most_judged_epsilon = epsilons[len(epsilons) // 2]
        self._judged: deque[Episode] = deque(maxlen=settings.eval_episodes)
        self._judging = threading.Lock()

    # For the learner.

    @property
    def queue_depth(self) -> int:
        return self.backlog.rollouts

    def publish(self, parameters: Parameters) -> None:
        self._behaviour = Behaviour(self._plan.model, self._settings.rollouts, parameters)
        if not self._is_ready:
            self._is_ready = True
            self._rng = generator(self._plan.seed, Stream.ACTIONS, parameters.version)
            self._on_ready()

    def take(self) -> Rollout:
        rollout = self.backlog.take(self._check_stop)
        return rollout._replace(errors=self._behaviour.errors(rollout.steps))

    def play(self, policy: Policy, trials: Sequence[EpisodeSpec]) -> list[Episode]:
        """There is no environment here, so the latest episodes stand for the latest policy.

        Each is used once, and there are none until there are enough: one lucky episode must not
        meet `until`.
        """
        with self._judging:
            if len(self._judged) < len(trials):
                return []
            episodes = list(self._judged)
            self._judged.clear()
        return episodes

    # For the service.

    def begin(self, training_enabled: bool) -> OpenEpisode:
        score = Score(self._settings.gamma, self._settings.reward_clip)
        epsilon = next(self._epsilons) if training_enabled else 0.0
        return OpenEpisode(score, trains=training_enabled, epsilon=epsilon)

    def decide(self, questions: Sequence[Question]) -> list[Decision]:
        behaviour = self._behaviour  # The learner may publish another meanwhile.
        episodes, observations, logged = zip(*questions, strict=True)
        outputs, _ = behaviour.outputs(np.array(observations), None)
        epsilons = np.array([episode.epsilon for episode in episodes])
        noise = behaviour.noise(self._rng, len(episodes), epsilons)
        for index, episode in enumerate(episodes):
            if not episode.trains:
                noise[index] = 0
        noisy = outputs + noise
        replies, actions = self._decode(noisy), chosen(self._space, noisy)
        for index, action in enumerate(logged):
            if action is not None:
                actions[index] = action
        log_probs = behaviour.log_probs(outputs, actions).tolist()
        return [
            Decision(reply, Move(observation, action, log_prob, behaviour.version))
            for reply, observation, action, log_prob in zip(
                replies, observations, actions, log_probs, strict=True
            )
        ]

    def learn_from(self, episode: OpenEpisode, step: Step, is_last: bool) -> None:
        finished = Episode(episode.score.total, episode.score.steps) if is_last else None
        is_policys = not episode.has_logged_actions and episode.epsilon <= self._most_judged_epsilon
        if finished and is_policys:
            with self._judging:
                self._judged.append(finished)
        self.backlog.add(episode.trail, step, finished)

    def figures(self) -> Json:
        return {
            "training": True,
            "policy_version": self._behaviour.version,
            "waiting_steps": self.backlog.size,
            "dropped_steps": self.backlog.dropped,
        }

"""The policy behind a server: a saved one, or a learner's, to which the clients are actors.

`act` chooses all its actions in one pass of the network. No two are of the same episode.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from roving.rl._algorithms.gradient import GradientAlgorithm
from roving.rl._collect.behaviour import Behaviour
from roving.rl._collect.evaluator import Episode, EpisodeSpec
from roving.rl._collect.rollout import Parameters, ReturnAccumulator, Rollout
from roving.rl._math.arrays import Array
from roving.rl._math.randomness import Stream, generator
from roving.rl._policy import distributions
from roving.rl._policy.flat import batch_decoder, decoder
from roving.rl._policy.policy import Policy
from roving.rl._serving.episodes import OpenEpisode, PendingStep, Step, StepBuffer
from roving.rl._serving.requests import Json
from roving.rl._training.algorithm import RunConfig

# Where actors explore differently, as in Ape-X, episodes take turns at being this many actors.
_ACTORS = 8
# An episode may never end, so its rewards also count as usual after so many steps.
_LONG_EPISODE = 1000


class ActionRequest(NamedTuple):
    """An observation that waits for the policy."""

    episode: OpenEpisode
    observation: Array
    logged: Array | None
    """The action, if the client has chosen it."""


class ActionResponse(NamedTuple):
    """The policy's action for one observation."""

    action: Any
    """The action as an environment takes it."""
    pending: PendingStep


class InferenceOnly:
    """Serves any saved policy without training it, with a recurrent state for each episode."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._decode = decoder(policy.architecture.actions)
        self._first_state = np.zeros(policy.architecture.state_size, np.float32)

    def begin(self, training_enabled: bool) -> OpenEpisode:
        return OpenEpisode(ReturnAccumulator(1, None), trains=False, lstm_state=self._first_state)

    def act(self, requests: Sequence[ActionRequest]) -> list[ActionResponse]:
        observations = np.array([request.observation for request in requests])
        lstm_states = np.array([request.episode.lstm_state for request in requests])
        outputs, lstm_states = self._policy.forward(observations, lstm_states)
        for request, lstm_state in zip(requests, lstm_states, strict=True):
            request.episode.lstm_state = lstm_state.copy()
        return [
            ActionResponse(self._decode(row), PendingStep(request.observation, row, 0.0, 0))
            for request, row in zip(requests, outputs, strict=True)
        ]

    def metrics(self) -> Json:
        return {"training": False}


class Clients:
    """Acts for a server's clients, and makes rollouts of their steps."""

    workers = 0

    def __init__(
        self, config: RunConfig, on_ready: Callable[[], None], check_stop: Callable[[], None]
    ) -> None:
        """`on_ready` is called when there is first a policy to act with."""
        algorithm = config.build()
        assert isinstance(algorithm, GradientAlgorithm)
        algorithm._has_clients = True
        self.algorithm, self._rollouts = algorithm, algorithm.rollouts
        self._seed, self._on_ready, self._check_stop = config.seed, on_ready, check_stop
        self._space = algorithm.architecture.actions
        self._decode = batch_decoder(self._space)
        # One more than may wait, so that nothing is dropped while the learner wakes.
        room = (self._rollouts.queue_size or 1) + 1
        self.buffer = StepBuffer((self._rollouts.steps, self._rollouts.envs), room)
        self._behaviour: Behaviour
        self._rng: np.random.Generator
        self._is_ready = False
        self._actors = itertools.cycle(range(_ACTORS))
        self._judged: deque[Episode] = deque(maxlen=config.settings.eval_episodes)
        self._judging = threading.Lock()
        self._largest_reward = 0.0

    def _epsilon(self, actor: int) -> float:
        return self._rollouts.exploration.epsilon(actor, _ACTORS, self._behaviour.version)

    # For the learner.

    @property
    def queue_depth(self) -> int:
        return self.buffer.rollouts

    def publish(self, parameters: Parameters) -> None:
        self._behaviour = Behaviour(self.algorithm.model, self._rollouts, parameters)
        if not self._is_ready:
            self._is_ready = True
            self._rng = generator(self._seed, Stream.ACTIONS, parameters.version)
            self._on_ready()

    def take(self) -> Rollout:
        rollout = self.buffer.take(self._check_stop)
        return rollout._replace(errors=self._behaviour.errors(rollout.steps))

    def play(self, policy: Policy, specs: Sequence[EpisodeSpec]) -> list[Episode]:
        """Return the clients' latest episodes, which stand for the latest policy.

        There is no environment here to play. Each episode is used once, and there are none until
        there are enough: one lucky episode must not meet `until`.
        """
        with self._judging:
            if len(self._judged) < len(specs):
                return []
            episodes = list(self._judged)
            self._judged.clear()
        return episodes

    # For the service.

    def begin(self, training_enabled: bool) -> OpenEpisode:
        spec = self._rollouts
        accumulator = ReturnAccumulator(spec.gamma, spec.reward_clip, self._largest_reward)
        epsilon = self._epsilon(next(self._actors)) if training_enabled else 0.0
        explores_most = epsilon > self._epsilon(_ACTORS // 2)
        return OpenEpisode(accumulator, training_enabled, epsilon, explores_most)

    def act(self, requests: Sequence[ActionRequest]) -> list[ActionResponse]:
        behaviour = self._behaviour  # The learner may publish another meanwhile.
        episodes, observations, logged = zip(*requests, strict=True)
        outputs, _ = behaviour.outputs(np.array(observations), None)
        epsilons = np.array([episode.epsilon for episode in episodes])
        noise = behaviour.noise(self._rng, len(episodes), epsilons)
        for index, episode in enumerate(episodes):
            if not episode.trains:
                noise[index] = 0
        noisy = distributions.noisy(self._space, outputs, noise)
        replies, actions = self._decode(noisy), distributions.chosen(self._space, noisy)
        for index, action in enumerate(logged):
            if action is not None:
                actions[index] = action
        log_probs, version = behaviour.log_probs(outputs, actions).tolist(), behaviour.version
        return [
            ActionResponse(reply, PendingStep(seen, action, log_prob, version, given is not None))
            for reply, seen, action, log_prob, given in zip(
                replies, observations, actions, log_probs, logged, strict=True
            )
        ]

    def learn_from(self, episode: OpenEpisode, step: Step, is_last: bool) -> None:
        """Keep a finished step of an episode that trains."""
        total, steps = episode.accumulator.total, episode.accumulator.steps
        if is_last or not steps % _LONG_EPISODE:
            self._largest_reward = max(self._largest_reward, episode.accumulator.largest)
        episode.accumulator.usual = self._largest_reward
        finished = Episode(total, steps) if is_last else None
        if finished and not (episode.has_logged_actions or episode.explores_most):
            with self._judging:
                self._judged.append(finished)
        self.buffer.add(episode.queue, step, finished)

    def metrics(self) -> Json:
        return {
            "training": True,
            "policy_version": self._behaviour.version,
            "waiting_steps": self.buffer.size,
            "dropped_steps": self.buffer.dropped,
        }

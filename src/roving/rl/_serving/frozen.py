"""Any saved policy, acting as `Policy.act` does, on batches and with memory for each episode."""

from collections.abc import Sequence

import numpy as np

from roving.rl._deep import BY_ROWS, DeepArchitecture, Layers
from roving.rl._learning.rollout import Score
from roving.rl._policy import Policy
from roving.rl._serving.agent import Decision, Question
from roving.rl._serving.backlog import Move, Step
from roving.rl._serving.calls import Json
from roving.rl._serving.episode import OpenEpisode
from roving.rl._spaces import decoder


class Frozen:
    def __init__(self, policy: Policy) -> None:
        architecture = policy._architecture
        self._weights = architecture.tensors(policy._parameters)
        if not isinstance(architecture, DeepArchitecture):
            # An MLP's own network takes one observation at a time, and may have no biases.
            for index, width in enumerate(architecture.widths[1:]):
                self._weights.setdefault(f"layers.{index}.bias", np.zeros(width, np.float32))
            architecture = DeepArchitecture.of(architecture)
        # An action must not depend on who else has called.
        self._layers = Layers(architecture, BY_ROWS)
        self._normaliser = policy._mean, policy._scale
        self._decode = decoder(architecture.actions)
        self._no_memory = np.zeros(architecture.memory_size, np.float32)

    def begin(self, training_enabled: bool) -> OpenEpisode:
        return OpenEpisode(Score(1, None), trains=False, memory=self._no_memory)

    def decide(self, questions: Sequence[Question]) -> list[Decision]:
        x = self._layers.normalise(np.array([q.observation for q in questions]), *self._normaliser)
        memories = np.array([question.episode.memory for question in questions])
        outputs, memories = self._layers.outputs(self._weights, x, memories)
        for question, memory in zip(questions, memories, strict=True):
            question.episode.memory = memory.copy()
        return [
            Decision(self._decode(row), Move(question.observation, row, 0.0, 0))
            for question, row in zip(questions, outputs, strict=True)
        ]

    def learn_from(self, episode: OpenEpisode, step: Step, is_last: bool) -> None:
        raise AssertionError("None of its episodes trains.")

    def figures(self) -> Json:
        return {"training": False}

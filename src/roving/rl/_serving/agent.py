"""What a service asks of the policy behind it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from roving.rl._deep import Array
from roving.rl._serving.backlog import Move, Step
from roving.rl._serving.calls import Json
from roving.rl._serving.episode import OpenEpisode


class Question(NamedTuple):
    episode: OpenEpisode
    observation: Array
    logged: Array | None
    """The action, if the client has chosen it."""


class Decision(NamedTuple):
    action: Any
    """As an environment takes it."""
    move: Move


class Agent(Protocol):
    def begin(self, training_enabled: bool) -> OpenEpisode: ...

    def decide(self, questions: Sequence[Question]) -> list[Decision]:
        """In one pass of the network. No two are of the same episode."""

    def learn_from(self, episode: OpenEpisode, step: Step, is_last: bool) -> None:
        """Called only for an episode that `trains`."""

    def figures(self) -> Json: ...

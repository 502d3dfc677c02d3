"""What `Training` asks of an algorithm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from roving._runs.checkpoints import Checkpoint
from roving.rl._collect.episodes import Episode, EpisodeSpec
from roving.rl._policy.files import Rules
from roving.rl._policy.policy import Policy

State = TypeVar("State")
"""All that is learnt. It is never changed in place, so a partial iteration leaves no trace."""


class Evaluation(NamedTuple):
    policy: Policy
    iteration: int
    """The one that made the policy."""
    episodes: Sequence[Episode]


@dataclass(frozen=True)
class Iteration(Generic[State]):
    state: State
    steps: int
    episodes: Sequence[Episode]
    """The training episodes that ended in it, failed ones too."""
    recent: Sequence[Episode]
    """Those that its returns are reported from."""
    lost_share: float
    """How much of it failures spoiled."""
    metrics: dict[str, Any]
    evaluation: Evaluation | None
    columns: Callable[[dict[str, Any], float], dict[str, Any]] | None = None
    """Further metrics, from the others and the seconds that it took."""


class Algorithm(Protocol[State]):
    @property
    def rules(self) -> Rules: ...

    @property
    def workers(self) -> int: ...

    def start(self) -> State: ...

    def policy(self, state: State) -> Policy: ...

    def iterate(
        self, state: State, iteration: int, trials: Sequence[EpisodeSpec]
    ) -> Iteration[State]:
        """With `trials`, it evaluates a policy too."""

    def play(self, policy: Policy, trials: Sequence[EpisodeSpec]) -> list[Episode]: ...

    def to_checkpoint(self, state: State) -> Checkpoint:
        """What resuming needs besides the policy."""

    def from_checkpoint(self, checkpoint: Checkpoint) -> State: ...

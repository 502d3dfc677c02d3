"""An open episode: its return so far, and the step whose reward is still coming in."""

from roving.rl._deep import Array
from roving.rl._learning.rollout import Score
from roving.rl._serving.backlog import Move, Step, Trail
from roving.rl._serving.calls import LARGEST, Refusal


class OpenEpisode:
    def __init__(
        self, score: Score, *, trains: bool, epsilon: float = 0.0, memory: Array = None
    ) -> None:
        self.score, self.trains, self.epsilon = score, trains, epsilon
        self.memory = memory
        """A frozen LSTM's."""
        self.has_logged_actions = False
        self.trail = Trail()
        self.move: Move | None = None
        self._reward = 0.0

    def refuse_excess(self, reward: float) -> None:
        if abs(total := self._reward + reward) > LARGEST:
            raise Refusal(
                422,
                "invalid",
                f"The rewards for one action would add up to {total:g}, and the limit is "
                f"{LARGEST:g} either way. Scale them down.",
            )

    def add_reward(self, reward: float) -> None:
        self._reward += reward

    def close_step(self, outcome: Array | None) -> Step | None:
        """The next observation has come, or None at termination."""
        move, reward, self.move, self._reward = self.move, self._reward, None, 0.0
        if move is None:
            self.score.total += reward  # It came before any action, so none has earned it.
            return None
        (learnt,), (discounted,) = self.score.add([reward])
        return Step(move, learnt, discounted, outcome)

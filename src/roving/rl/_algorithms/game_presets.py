"""The presets of `ppo`, `appo` and `impala` for PettingZoo's board games and mpe2's tasks."""

from typing import Any

from roving.rl._settings import Preset

# Rewards are 1 or -1, and a statistic for each square would keep a convolution from moving along.
_BOARD = {"activation": "relu", "normalize": False, "normalize_rewards": False, "gamma": 0.98}
_PARTICLES = {"hidden": (128, 128), "gamma": 0.95, "entropy_weight": 0.01, "eval_episodes": 50}
_GAMES = {
    "tictactoe": Preset.of(
        3e6,
        **_BOARD,
        hidden=(128, 128),
        share_layers=True,
        entropy_weight=0.1,
        normalize_advantages=False,
        opening_moves=5,
    ),
    "connect_four": Preset.of(
        2e7,
        **_BOARD,
        cnn=("64x4x1",),
        hidden=(128, 128),
        share_layers=True,
        gae_lambda=0.8,
        entropy_weight=0.03,
        opening_moves=6,
    ),
    "simple_spread": Preset.of(2e6, **_PARTICLES),
    "simple_tag": Preset.of(
        2e6, **_PARTICLES, policies={"adversary_*": "hunter", "agent_*": "prey"}
    ),
}


def game_presets(boards: dict[str, Any], particles: dict[str, Any]) -> dict[str, Preset]:
    """Each task's own settings, with an algorithm's for that kind of task."""
    return {
        task: Preset.of(
            steps, anneal_steps=steps, **(boards if "opening_moves" in own else particles) | own
        )
        for task, (steps, own) in _GAMES.items()
    }

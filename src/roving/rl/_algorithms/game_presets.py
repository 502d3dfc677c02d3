"""The presets of `ppo`, `appo` and `impala` for PettingZoo's board games and mpe2's tasks."""

from typing import Any

from roving.rl._settings import Preset

# Stones and rewards are 0 or 1 in size, and a convolution needs every square scaled alike.
_BOARD = {"activation": "relu", "normalize": False, "normalize_rewards": False, "gamma": 0.95}
_PARTICLES = {
    "hidden": (64, 64),
    "activation": "relu",
    "gamma": 0.9,
    "gae_lambda": 0.8,
    "entropy_weight": 0.01,
    "eval_episodes": 50,
}
_BOARD_GAMES = {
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
        entropy_weight=0.08,
        opening_moves=16,
    ),
}
_PARTICLE_GAMES = {
    "simple_spread": Preset.of(2e6, **_PARTICLES),
    "simple_tag": Preset.of(
        2e6, **_PARTICLES, policies={"adversary_*": "hunter", "agent_*": "prey"}
    ),
}


def game_presets(boards: dict[str, Any], particles: dict[str, Any]) -> dict[str, Preset]:
    """Each task's own settings, with an algorithm's for that kind of task."""
    return {
        task: Preset(steps, {"anneal_steps": steps, **shared, **own})
        for games, shared in ((_BOARD_GAMES, boards), (_PARTICLE_GAMES, particles))
        for task, (steps, own) in games.items()
    }

"""Settings that learn each kind of task, and the budget to give it when the user gives none."""

from typing import Any

from roving.rl._envs.environment import Environment
from roving.rl._extra import is_atari
from roving.rl._settings import DEFAULT, Preset

# Machado et al., 2018, with the game's own sticky actions.
ATARI_ENVIRONMENT = {
    "wrappers": ["AtariPreprocessing", {"FrameStackObservation": {"stack_size": 4}}],
    "episode_steps": 27_000,
}

_PIXELS = {"activation": "relu", "share_layers": True, "entropy_weight": 0.01}
_SMALL_PICTURES = {**_PIXELS, "cnn": ("16x3x1",), "hidden": (128,)}
# Mnih et al., 2015.
_LARGE_PICTURES = {**_PIXELS, "cnn": ("32x8x4", "64x4x2", "64x3x1"), "hidden": (512,)}
_LEAST_LARGE_SIDE = 36

_LOCOMOTION = "Ant", "HalfCheetah", "Hopper", "Humanoid", "HumanoidStandup", "Swimmer", "Walker2d"


def _preset(steps: float, **settings: Any) -> Preset:
    return Preset(int(steps), settings)


def _locomotion(steps: float, **settings: Any) -> dict[str, Preset]:
    preset = _preset(steps, anneal_steps=int(steps), entropy_weight=0, **settings)
    return dict.fromkeys(_LOCOMOTION, preset)


def _atari(**settings: Any) -> Preset:
    return _preset(1e7, reward_clip=1, eval_every=100, eval_episodes=4, **settings)


# Task names have no version: a preset is a fair start for a neighbouring one.
PRESETS: dict[str, dict[str, Preset]] = {
    "ppo": {
        **_locomotion(1e6, eval_every=50),
        # Its actions lie within 0.4 of 0, so the usual noise would be clipped most of the time.
        "Humanoid": _preset(
            3e6,
            envs=32,
            batch_steps=4096,
            minibatch_size=512,
            epochs=5,
            hidden=(128, 128),
            learning_rate=3e-4,
            action_std=0.4,
            gamma=0.98,
            gae_lambda=0.9,
            entropy_weight=0,
            anneal_steps=8_000_000,
            eval_every=20,
        ),
        "ALE": _atari(
            batch_steps=1024,
            minibatch_size=256,
            epochs=4,
            clip=0.1,
            learning_rate=2.5e-4,
            anneal_steps=10_000_000,
        ),
    },
    "impala": {
        **_locomotion(5e6, normalize_advantages=True, eval_every=20),
        "ALE": _atari(envs_per_worker=8, learning_rate=6e-4, anneal_steps=10_000_000),
    },
    "appo": {
        **_locomotion(
            2e6,
            batch_steps=2048,
            rollout_steps=64,
            epochs=8,
            minibatch_size=128,
            learning_rate=3e-4,
            eval_every=20,
        ),
        "ALE": _atari(envs_per_worker=8, clip=0.1, learning_rate=2.5e-4),
    },
    "apex": {
        "Acrobot": _preset(1e6, n_step=10),
        "CartPole": _preset(
            1e6, n_step=10, learning_rate=2e-3, target_every=100, replay_size=50_000
        ),
        "ALE": _atari(
            replay_size=100_000, warmup_steps=20_000, learning_rate=1e-4, target_every=1000
        ),
    },
}


def preset_for(algorithm: str, environment: Environment) -> Preset:
    """The task's own, on top of the layers that suit its observations."""
    task = "ALE" if is_atari(environment.name) else environment.task
    steps, settings = PRESETS[algorithm].get(task or "", DEFAULT)
    sides = sorted(getattr(environment.observations, "shape", ()))
    if environment.pixels and len(sides) in (2, 3) and sides[-2] >= 3:
        layers = _LARGE_PICTURES if sides[-2] >= _LEAST_LARGE_SIDE else _SMALL_PICTURES
        settings = layers | settings
    return Preset(steps, settings)

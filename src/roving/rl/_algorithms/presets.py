"""The parts of presets that several algorithms share, by kind of task."""

from typing import Any

from roving.rl._envs.environment import Environment
from roving.rl._policy.spaces import images_in, seen
from roving.rl._settings import Given, Preset

# For evolution on Ant. With all of its bonus taken off, it learns to turn over at once.
# Short episodes show a gait as well as long ones, and its contact forces are nearly always 0.
ANT = {
    "survival_bonus": 0.3,
    "cutoff_steps": 80,
    "cutoff_growth": 1.002,
    "observation_min_std": 0.5,
    "eval_every": 20,
}

# Noise as wide as the actions teaches a cheetah to slide on its back, and an ant to stand still.
_LOCOMOTION: dict[str, Given] = {
    "Ant": {"action_std": 0.25, "gamma": 0.98, "gae_lambda": 0.8, "observation_min_std": 0.5},
    "HalfCheetah": {"action_std": 0.4, "gamma": 0.98, "gae_lambda": 0.9},
    "Hopper": {"action_std": 0.5},
    # Their actions lie within 0.4 of 0.
    "Humanoid": {"action_std": 0.4, "gamma": 0.98, "gae_lambda": 0.9},
    "HumanoidStandup": {"action_std": 0.4, "gamma": 0.98, "gae_lambda": 0.9},
    # A stroke pays only after hundreds of steps.
    "Swimmer": {"gamma": 0.9999, "gae_lambda": 0.98},
    "Walker2d": {"action_std": 0.5},
}


# Machado et al., 2018, with the game's own sticky actions.
ATARI_ENVIRONMENT = {
    "wrappers": ["AtariPreprocessing", {"FrameStackObservation": {"stack_size": 4}}],
    "episode_steps": 27_000,
}
_PIXELS = {"activation": "relu", "share_layers": True, "entropy_weight": 0.01}
_SMALL_IMAGES = {**_PIXELS, "cnn": ("16x3x1",), "hidden": (128,)}
# Mnih et al., 2015.
_LARGE_IMAGES = {**_PIXELS, "cnn": ("32x8x4", "64x4x2", "64x3x1"), "hidden": (512,)}
_LEAST_LARGE_SIDE = 36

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


def locomotion_presets(steps: float, **settings: Any) -> dict[str, Preset]:
    """The presets for MuJoCo's locomotion tasks: an algorithm's settings, and each task's own."""
    shared = {"anneal_steps": int(steps), "entropy_weight": 0, **settings}
    return {task: Preset.of(steps, **shared, **own) for task, own in _LOCOMOTION.items()}


def atari_preset(**settings: Any) -> Preset:
    """The preset for all Atari games, which an algorithm lists under the task name "ALE"."""
    return Preset.of(1e7, reward_clip=1, eval_every=100, eval_episodes=4, **settings)


def game_presets(boards: dict[str, Any], particles: dict[str, Any]) -> dict[str, Preset]:
    """Each task's own settings, with an algorithm's for that kind of task."""
    return {
        task: Preset(steps, {"anneal_steps": steps, **shared, **own})
        for games, shared in ((_BOARD_GAMES, boards), (_PARTICLE_GAMES, particles))
        for task, (steps, own) in games.items()
    }


def layers_for_images(environment: Environment) -> dict[str, Any]:
    """The settings that suit the environment's images, if it has any."""
    agents = environment.agents
    views = map(environment.seen_by, range(len(agents.names))) if agents else [environment]
    # Several agents' policies have the same layers, which must fit the smallest images.
    if not (sides := [side for side in map(_image_side, views) if side >= 3]):
        return {}
    return _LARGE_IMAGES if min(sides) >= _LEAST_LARGE_SIDE else _SMALL_IMAGES


def _image_side(environment: Environment) -> int:
    """The shorter side of the largest image in the observations, or 0 if they have none."""
    space = environment.observations
    shapes = [image.shape for image, _ in images_in(space)]
    if environment.pixels and not shapes:
        shapes = [getattr(seen(space), "shape", ())]
    return max((sorted(shape)[-2] for shape in shapes if len(shape) in (2, 3)), default=0)

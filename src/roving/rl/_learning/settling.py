"""The settings of a learner that follow from others, and those that cannot go together."""

import math
from typing import TypeVar

from msgspec.structs import replace

from roving.rl._envs.environment import Environment
from roving.rl._learning.settings import (
    ApexSettings,
    AppoSettings,
    ImpalaSettings,
    LearnerSettings,
    PolicyGradientSettings,
    PpoSettings,
)
from roving.rl._parsing import SettingError, refuse_idle
from roving.rl._policy.spaces import BoxActions, BoxObservations, Discrete, ScaledActions
from roving.rl._training.plan import Given

S = TypeVar("S", bound=LearnerSettings)


def settle(settings: LearnerSettings, environment: Environment, given: Given) -> LearnerSettings:
    _refuse_other_spaces(settings, environment)
    tracked = "normalize, and observations that are not pixels"
    is_tracked = settings.normalize and not environment.is_picture
    is_box = isinstance(environment.actions, BoxActions)
    needs: dict[str, tuple[str, object]] = {
        "observation_clip": (tracked, is_tracked),
        "observation_min_std": (tracked, is_tracked),
        "action_std": ("actions in a Box", is_box or getattr(settings, "action_std", 1) == 1),
    }
    refuse_idle(settings, given, needs)
    if settings.cnn and settings.network:
        raise SettingError("cnn", "network takes the place of cnn. Give only one of them.")
    if isinstance(settings, ApexSettings):
        most = min(settings.n_step, settings.rollout_steps)
        settings = _settled(settings, given, "n_step", most, "at most rollout_steps")
        most = min(settings.warmup_steps, settings.replay_size)
        return _settled(settings, given, "warmup_steps", most, "at most replay_size")
    assert isinstance(settings, PolicyGradientSettings)
    if settings.action_std is None and not isinstance(environment.actions, ScaledActions):
        settings = replace(settings, action_std=1.0)
    if settings.lstm:
        if "share_layers" in given and not settings.share_layers:
            raise SettingError("share_layers", "An LSTM is always shared. Drop share_layers.")
        settings = replace(settings, share_layers=True)
    return _in_whole_parts(settings, given)


def _refuse_other_spaces(settings: LearnerSettings, environment: Environment) -> None:
    name, observations = environment.name, environment.observations
    if isinstance(settings, ApexSettings) and not isinstance(environment.actions, Discrete):
        raise SettingError(
            "algorithm",
            f"apex needs Discrete actions, which {name} does not have. Use appo or ppo, or a "
            "wrapper such as Gymnasium's DiscretizeAction.",
        )
    is_picture = isinstance(observations, BoxObservations) and len(observations.shape) in (2, 3)
    if settings.cnn and not is_picture:
        raise SettingError(
            "cnn", f"cnn needs observations in a Box of 2 or 3 dimensions, which {name} lacks."
        )


def _in_whole_parts(settings: PolicyGradientSettings, given: Given) -> PolicyGradientSettings:
    """A batch is made of whole rollouts, and splits into whole minibatches."""
    if isinstance(settings, PpoSettings):
        unit, words = settings.envs, "envs"
    else:
        assert isinstance(settings, ImpalaSettings)
        unit, words = math.prod(settings.rollout_shape), "rollout_steps times envs_per_worker"
    nearest = max(round(settings.batch_steps / unit), 1) * unit
    settings = _settled(settings, given, "batch_steps", nearest, f"a multiple of {words}, {unit}")
    if not isinstance(settings, PpoSettings | AppoSettings):
        return settings
    batch, wanted = settings.batch_steps, settings.minibatch_size
    unit = settings.rollout_shape[0] if settings.lstm else 1
    small = [size for size in range(1, math.isqrt(batch) + 1) if batch % size == 0]
    sizes = [size for each in small for size in (each, batch // each) if size % unit == 0]
    nearest = min(sizes, key=lambda size: abs(math.log(size / wanted)))
    rule = f"a divisor of batch_steps, {batch}"
    if settings.lstm:
        rule += f", and with an LSTM a multiple of each environment's {unit} steps"
    return _settled(settings, given, "minibatch_size", nearest, rule)


def _settled(settings: S, given: Given, key: str, nearest: int, rule: str) -> S:
    """A default gives way, and what the user gave is refused."""
    if key in given and getattr(settings, key) != nearest:
        message = f"{key} cannot be {getattr(settings, key)}: it must be {rule}. Try {nearest}."
        raise SettingError(key, message)
    return replace(settings, **{key: nearest})

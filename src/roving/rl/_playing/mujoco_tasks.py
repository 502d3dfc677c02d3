"""Gymnasium's v5 locomotion tasks, restated over arrays of MuJoCo's own fields.

Every constant is read from the environment, so its arguments are honoured. The arithmetic keeps
Gymnasium's order and precision, since the results must agree to the last bit.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Numbers = Any  # A memory view of floats.

_UNBOUNDED = (-math.inf, math.inf)
_PLANAR_SPEED_RANGE = (-10.0, 10.0)


class Field(NamedTuple):
    """The numbers of `MjData.<name>`, flattened, from `skip` on."""

    name: str
    skip: int = 0
    clip: tuple[float, float] = _UNBOUNDED


class Steps(NamedTuple):
    """Consecutive steps of one episode, a row each."""

    fields: Mapping[str, Array]
    """With one more row, at the front, for the state before the first step."""
    actions: Array
    healthy: Array


class Task(NamedTuple):
    observed: list[Field]
    rewarded: list[str]
    """The fields that `rewards` reads."""
    rewards: Callable[[Steps], Array]
    is_healthy: Callable[[Numbers, Numbers], bool] | None = None
    """Of `qpos` and `qvel`."""
    needs_contact_forces: bool = False


def task_of(env: Any) -> Callable[[Any], Task] | None:
    """By the exact class: a subclass or a wrapper may change anything."""
    return _TASKS.get(f"{type(env).__module__}.{type(env).__qualname__}")


def _half_cheetah(env: Any) -> Task:
    return _never_falling(env, coordinates=1)


def _swimmer(env: Any) -> Task:
    return _never_falling(env, coordinates=2)


def _never_falling(env: Any, coordinates: int) -> Task:
    def rewards(steps: Steps) -> Any:
        return _forward(env, steps.fields["qpos"][:, 0]) - _effort(env, steps.actions)

    return Task([_position(env, coordinates), Field("qvel")], ["qpos"], rewards)


def _walker(env: Any) -> Task:
    (min_z, max_z), (min_angle, max_angle) = env._healthy_z_range, env._healthy_angle_range

    def is_healthy(qpos: Numbers, qvel: Numbers) -> bool:
        return bool(min_z < qpos[1] < max_z and min_angle < qpos[2] < max_angle)

    def rewards(steps: Steps) -> Any:
        gains = _forward(env, steps.fields["qpos"][:, 0]) + steps.healthy * env._healthy_reward
        return gains - _effort(env, steps.actions)

    observed = [_position(env, 1), Field("qvel", clip=_PLANAR_SPEED_RANGE)]
    return Task(observed, ["qpos"], rewards, is_healthy)


def _hopper(env: Any) -> Task:
    walker, (low, high) = _walker(env), env._healthy_state_range
    is_upright, radius = walker.is_healthy, min(-low, high) / 2
    assert is_upright

    def is_healthy(qpos: Numbers, qvel: Numbers) -> bool:
        state = *qpos[2:], *qvel
        # Its length is quicker to find than its extremes, and nearly always settles it.
        is_in_range = math.hypot(*state) < radius or (low < min(state) and max(state) < high)
        return is_in_range and is_upright(qpos, qvel)

    return walker._replace(is_healthy=is_healthy)


def _ant(env: Any) -> Task:
    (min_z, max_z), force_range = env._healthy_z_range, tuple(env._contact_force_range)
    torso = env.data.body(env._main_body).id

    def rewards(steps: Steps) -> Any:
        x = steps.fields["xpos"][:, 3 * torso]
        forces = np.clip(steps.fields["cfrc_ext"][1:], *force_range)
        costs = _effort(env, steps.actions) + env._contact_cost_weight * _squares(forces)
        return _forward(env, x) + steps.healthy * env._healthy_reward - costs

    observed = [_position(env, 2), Field("qvel")]
    if env._include_cfrc_ext_in_observation:
        observed.append(Field("cfrc_ext", 6, force_range))
    return Task(
        observed,
        ["xpos", "cfrc_ext"],
        rewards,
        lambda qpos, qvel: min_z <= qpos[2] <= max_z,
        needs_contact_forces=True,
    )


def _humanoid(env: Any) -> Task:
    (min_z, max_z), masses = env._healthy_z_range, env.model.body_mass

    def rewards(steps: Steps) -> Any:
        bodies = np.ascontiguousarray(steps.fields["xipos"]).reshape(-1, len(masses), 3)
        x = np.einsum("b,tbj->tj", masses, bodies)[:, 0] / masses.sum()
        impact = env._contact_cost_weight * _squares(steps.fields["cfrc_ext"][1:])
        effort = _effort(env, steps.actions.astype(np.float64))
        costs = effort + np.clip(impact, *env._contact_cost_range)
        return _forward(env, x) + steps.healthy * env._healthy_reward - costs

    # Each skips the world body's row, or the free joint's.
    optional = (
        Field("cinert", 10),
        Field("cvel", 6),
        Field("qfrc_actuator", 6),
        Field("cfrc_ext", 6),
    )
    wanted = [field for field in optional if getattr(env, f"_include_{field.name}_in_observation")]
    return Task(
        [_position(env, 2), Field("qvel"), *wanted],
        ["xipos", "cfrc_ext"],
        rewards,
        lambda qpos, qvel: min_z < qpos[2] < max_z,
        needs_contact_forces=True,
    )


def _position(env: Any, coordinates: int) -> Field:
    return Field("qpos", coordinates if env._exclude_current_positions_from_observation else 0)


def _forward(env: Any, x: Array) -> Any:
    return env._forward_reward_weight * ((x[1:] - x[:-1]) / env.dt)


def _effort(env: Any, actions: Array) -> Any:
    return env._ctrl_cost_weight * _squares(actions)


def _squares(rows: Array) -> Any:
    return np.square(rows).sum(axis=1)


_TASKS = {
    "gymnasium.envs.mujoco.ant_v5.AntEnv": _ant,
    "gymnasium.envs.mujoco.half_cheetah_v5.HalfCheetahEnv": _half_cheetah,
    "gymnasium.envs.mujoco.hopper_v5.HopperEnv": _hopper,
    "gymnasium.envs.mujoco.humanoid_v5.HumanoidEnv": _humanoid,
    "gymnasium.envs.mujoco.swimmer_v5.SwimmerEnv": _swimmer,
    "gymnasium.envs.mujoco.walker2d_v5.Walker2dEnv": _walker,
}

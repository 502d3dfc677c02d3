"""The MuJoCo fast path: Gymnasium's v5 locomotion tasks, stepped with no Gymnasium in between.

The first half restates each task over arrays of MuJoCo's own fields. Every constant is read from
the environment, so its arguments are honoured. The arithmetic keeps Gymnasium's order and
precision, since the results must agree to the last bit.

The second half steps many simulations of a task side by side. Each has an `MjData`, and a row that
mirrors the fields which matter, so a step costs only a few memory copies besides the physics. Rows
are logged, and rewards are computed afterwards for hundreds of steps at once.
"""

import ctypes
import importlib
import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roving.rl._envs.batch import BatchEnv, Ending, reset_each
from roving.rl._envs.environment import Env, class_name, without_bookkeeping
from roving.rl._math.arrays import Vector

Array = NDArray[Any]
Numbers = Any  # A memory view of floats.

_LOGGED_STEPS = 256
_UNBOUNDED = (-math.inf, math.inf)
_PLANAR_SPEED_RANGE = (-10.0, 10.0)


class Field(NamedTuple):
    """The numbers of `MjData.<name>`, flattened, from `skip` on."""

    name: str
    skip: int = 0
    clip: tuple[float, float] = _UNBOUNDED


class RewardInputs(NamedTuple):
    """The inputs of rewards: consecutive steps of one episode, a row each."""

    fields: Mapping[str, Array]
    """MuJoCo's fields, with one more row at the front for the state before the first step."""
    actions: Array
    healthy: Array


class Task(NamedTuple):
    """The observations, rewards and termination of one of Gymnasium's tasks."""

    observed: list[Field]
    rewarded: list[str]
    """The fields that `rewards` reads."""
    rewards: Callable[[RewardInputs], Array]
    is_healthy: Callable[[Numbers, Numbers], bool] | None = None
    """Whether the robot is still up, given `qpos` and `qvel`."""
    needs_contact_forces: bool = False


def has_fast_path(env: Any) -> bool:
    """Whether its task is restated here. A subclass or a wrapper may change anything."""
    return class_name(env) in _TASKS and not env.render_mode


def _never_falling(env: Any, coordinates: int) -> Task:
    def rewards(steps: RewardInputs) -> Any:
        return _forward(env, steps.fields["qpos"][:, 0]) - _effort(env, steps.actions)

    return Task([_position(env, coordinates), Field("qvel")], ["qpos"], rewards)


def _walker(env: Any) -> Task:
    (min_z, max_z), (min_angle, max_angle) = env._healthy_z_range, env._healthy_angle_range

    def is_healthy(qpos: Numbers, qvel: Numbers) -> bool:
        return bool(min_z < qpos[1] < max_z and min_angle < qpos[2] < max_angle)

    def rewards(steps: RewardInputs) -> Any:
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

    def rewards(steps: RewardInputs) -> Any:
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

    def rewards(steps: RewardInputs) -> Any:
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


_TASKS: dict[str, Callable[[Any], Task]] = {
    "gymnasium.envs.mujoco.ant_v5.AntEnv": _ant,
    "gymnasium.envs.mujoco.half_cheetah_v5.HalfCheetahEnv": partial(_never_falling, coordinates=1),
    "gymnasium.envs.mujoco.hopper_v5.HopperEnv": _hopper,
    "gymnasium.envs.mujoco.humanoid_v5.HumanoidEnv": _humanoid,
    "gymnasium.envs.mujoco.swimmer_v5.SwimmerEnv": partial(_never_falling, coordinates=2),
    "gymnasium.envs.mujoco.walker2d_v5.Walker2dEnv": _walker,
}


class _Simulation(NamedTuple):
    data: Any
    # Memory views, whose copies and items cost a fraction of NumPy's.
    ctrl: Any
    action: Any
    copies: list[tuple[Any, Any]]
    qpos: Any
    qvel: Any
    row: Any


class Simulations:
    """Simulations of one task, side by side.

    `reset` some of them. Then, after each `rewind`, set `actions` and `step` up to `block` times.
    """

    def __init__(self, env: Any, count: int, block: int) -> None:
        self._mujoco = importlib.import_module("mujoco")
        self.FatalError: type[Exception] = self._mujoco.FatalError
        self._env, self._task = env, (task := _TASKS[class_name(env)](env))
        self.may_fall = task.is_healthy is not None and env._terminate_when_unhealthy

        # A row is the observation, what rewards need, the action, and whether it is healthy.
        fields = [*task.observed, *map(Field, task.rewarded)]
        sizes = [_numbers(env.data, field).size for field in fields]
        *places, self._action = (
            slice(*ends) for ends in pairwise(accumulate([0, *sizes, env.model.nu]))
        )
        observed = len(task.observed)
        self._observation = slice(0, places[observed].start)
        self._rewarded = dict(zip(task.rewarded, places[observed:], strict=True))
        self._clip = None
        if any(np.isfinite(field.clip).any() for field in task.observed):
            bounds = np.array([field.clip for field in task.observed], np.float32)
            self._clip = tuple(np.repeat(bounds, sizes[:observed], axis=0).T.copy())

        self._rows = np.zeros((count, self._action.stop + 1))
        self._log = np.zeros((block + 1, *self._rows.shape))
        self.logged = 0
        self._since = [0] * count
        self.actions = self._rows[:, self._action]
        self.raw_observations = self._rows[:, self._observation]
        self._simulations = [self._new_simulation(row, fields, places) for row in self._rows]
        _stop_profiling(self._mujoco)

    def _new_simulation(self, row: Array, fields: list[Field], places: list[slice]) -> _Simulation:
        data = self._mujoco.MjData(self._env.model)
        copies = [
            (row[place].data, _numbers(data, field).data)
            for field, place in zip(fields, places, strict=True)
        ]
        views = data.ctrl.data, row[self._action].data, copies, data.qpos.data, data.qvel.data
        return _Simulation(data, *views, row.data)

    def reset(self, index: int, seed: int) -> None:
        """Begin an episode. Gymnasium itself draws the first state, into the simulation's data."""
        own, self._env.data = self._env.data, self._simulations[index].data
        try:
            self._env.reset(seed=seed)
        finally:
            self._env.data = own
        for target, source in self._simulations[index].copies:
            target[:] = source
        self._log[self.logged, index] = self._rows[index]
        self._since[index] = self.logged

    def rewind(self) -> None:
        """Begin the log anew, from the present state."""
        self._log[0], self.logged = self._rows, 0
        self._since = [0] * len(self._since)

    @property
    def is_full(self) -> bool:
        return self.logged + 1 == len(self._log)

    def observe(self, raw: Array, out: Vector) -> None:
        """Write rows of `raw_observations` into `out`, as a policy is given them."""
        out[...] = raw
        if self._clip is not None:
            # `clip` goes through Python, and so costs more than both of these.
            np.maximum(out, self._clip[0], out=out)
            np.minimum(out, self._clip[1], out=out)

    def step(self, indices: list[int]) -> list[int]:
        """Step these simulations, and return the indices of those whose robot fell."""
        model, frames, is_healthy = self._env.model, self._env.frame_skip, self._task.is_healthy
        mj_step, needs_forces = self._mujoco.mj_step, self._task.needs_contact_forces
        fallen = []
        for index in indices:
            data, ctrl, action, copies, qpos, qvel, row = self._simulations[index]
            ctrl[:] = action
            mj_step(model, data, frames)
            if needs_forces:
                self._mujoco.mj_rnePostConstraint(model, data)
            for target, source in copies:
                target[:] = source
            if is_healthy:
                row[-1] = healthy = is_healthy(qpos, qvel)
                if not healthy and self.may_fall:
                    fallen.append(index)
        self.logged += 1
        self._log[self.logged] = self._rows
        return fallen

    def trajectory(self, index: int) -> tuple[Vector, Array]:
        """The observations, the first one included, and the rewards since `rewind` or `reset`."""
        log = self._log[self._since[index] : self.logged + 1, index]
        raw = log[:, self._observation]
        observations = np.empty(raw.shape, np.float32)
        self.observe(raw, observations)
        fields = {name: log[:, place] for name, place in self._rewarded.items()}
        steps = RewardInputs(fields, log[1:, self._action].astype(np.float32), log[1:, -1])
        return observations, self._task.rewards(steps)

    def take_rewards(self, index: int) -> Array:
        """Return the rewards of `trajectory`, which then begins here."""
        if self._since[index] == self.logged:
            return np.zeros(0)
        _, rewards = self.trajectory(index)
        self._since[index] = self.logged
        return rewards


class MujocoBatchEnv(BatchEnv):
    """Simulations of one task. Rewards are computed only when they are taken."""

    def __init__(self, env: Env, observations: Array) -> None:
        self.observations, count = observations, len(observations)
        self._env = env
        self._simulations = Simulations(without_bookkeeping(env), count, _LOGGED_STEPS)
        self._all = list(range(count))
        self._logged_rewards = np.zeros((_LOGGED_STEPS, count))
        self._rewards: list[Array] = []

    def reset(self, seeds: Mapping[int, int]) -> dict[int, BaseException]:
        return reset_each(self._reset, seeds)

    def _reset(self, index: int, seed: int) -> None:
        simulations = self._simulations
        self._enter_rewards(index)
        simulations.reset(index, seed)
        simulations.observe(simulations.raw_observations[index], self.observations[index])

    def step(self, actions: Array, idle: Collection[int]) -> dict[int, Ending]:
        simulations = self._simulations
        if simulations.is_full:
            self._rewards = [self.take_rewards()]
        simulations.actions[...] = actions
        indices = [index for index in self._all if index not in idle] if idle else self._all
        try:
            endings: dict[int, Ending] = dict.fromkeys(simulations.step(indices), "terminated")
        except simulations.FatalError as error:  # It does not say whose fault it was.
            simulations.step([])  # The step still needs its row of rewards.
            return dict.fromkeys(indices, error)
        simulations.observe(simulations.raw_observations, self.observations)
        return endings

    def take_rewards(self) -> Array:
        for index in self._all:
            self._enter_rewards(index)
        taken = np.concatenate([*self._rewards, self._logged_rewards[: self._simulations.logged]])
        self._rewards = []
        self._simulations.rewind()
        return taken

    def _enter_rewards(self, index: int) -> None:
        rewards, stop = self._simulations.take_rewards(index), self._simulations.logged
        self._logged_rewards[stop - len(rewards) : stop, index] = rewards

    def close(self) -> None:
        self._env.close()


def _numbers(data: Any, field: Field) -> Any:
    return getattr(data, field.name).reshape(-1)[field.skip :]


def _stop_profiling(mujoco: Any) -> None:
    """Turn off MuJoCo's timers in this worker. They read the clock for a tenth of each step.

    The C library has them off. Its bindings turn them on, in some versions with each `MjData`, and
    take `set_mjcb_time(None)` to mean their own clock.
    """
    if mujoco.get_mjcb_time() is None:  # Otherwise the user has a clock of their own.
        library = ctypes.CDLL(mujoco._callbacks.__file__)
        ctypes.c_void_p.in_dll(library, "mjcb_time").value = None

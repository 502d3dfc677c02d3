"""Many simulations of one MuJoCo task, stepped side by side with no Gymnasium in between.

Each has a *lane*: an `MjData`, and a row of `_rows` that mirrors the fields which matter. A step
costs a lane only a few memory copies besides the physics. Rows are logged, so that rewards can be
computed afterwards for hundreds of steps at once.
"""

import importlib
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from roving.rl._playing.mujoco_tasks import Array, Field, Steps, Task
from roving.rl._spaces import Vector


class _Lane(NamedTuple):
    data: Any
    # Memory views, whose copies and items cost a fraction of NumPy's.
    ctrl: Any
    action: Any
    copies: list[tuple[Any, Any]]
    qpos: Any
    qvel: Any
    row: Any


class Simulations:
    """`reset` some lanes. After each `rewind`, set `actions` and `step` up to `block` times."""

    def __init__(self, env: Any, task: Task, lanes: int, block: int) -> None:
        self._mujoco = importlib.import_module("mujoco")
        self.FatalError: type[Exception] = self._mujoco.FatalError
        self._env, self._task = env, task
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

        self._rows = np.zeros((lanes, self._action.stop + 1))
        self._log = np.zeros((block + 1, *self._rows.shape))
        self._logged = 0
        self._since = [0] * lanes
        self.actions = self._rows[:, self._action]
        self.raw_observations = self._rows[:, self._observation]
        self._lanes = [self._new_lane(row, fields, places) for row in self._rows]

    def _new_lane(self, row: Array, fields: list[Field], places: list[slice]) -> _Lane:
        data = self._mujoco.MjData(self._env.model)
        copies = [
            (row[place].data, _numbers(data, field).data)
            for field, place in zip(fields, places, strict=True)
        ]
        views = data.ctrl.data, row[self._action].data, copies, data.qpos.data, data.qvel.data
        return _Lane(data, *views, row.data)

    def reset(self, lane: int, seed: int) -> None:
        """Gymnasium itself draws the first state, into the lane's data."""
        own, self._env.data = self._env.data, self._lanes[lane].data
        try:
            self._env.reset(seed=seed)
        finally:
            self._env.data = own
        for target, source in self._lanes[lane].copies:
            target[:] = source
        self._log[self._logged, lane] = self._rows[lane]
        self._since[lane] = self._logged

    def rewind(self) -> None:
        """Begin the log anew, from the present state."""
        self._log[0], self._logged = self._rows, 0
        self._since = [0] * len(self._since)

    @property
    def is_full(self) -> bool:
        return self._logged + 1 == len(self._log)

    def observe(self, raw: Array, out: Vector) -> None:
        """From rows of `raw_observations` to what a policy is given."""
        out[...] = raw
        if self._clip is not None:
            # `clip` goes through Python, and so costs more than both of these.
            np.maximum(out, self._clip[0], out=out)
            np.minimum(out, self._clip[1], out=out)

    def step(self, lanes: list[int]) -> list[int]:
        """Returns those that fell."""
        model, frames, is_healthy = self._env.model, self._env.frame_skip, self._task.is_healthy
        mj_step, needs_forces = self._mujoco.mj_step, self._task.needs_contact_forces
        fallen = []
        for lane in lanes:
            data, ctrl, action, copies, qpos, qvel, row = self._lanes[lane]
            ctrl[:] = action
            mj_step(model, data, frames)
            if needs_forces:
                self._mujoco.mj_rnePostConstraint(model, data)
            for target, source in copies:
                target[:] = source
            if is_healthy:
                row[-1] = healthy = is_healthy(qpos, qvel)
                if not healthy and self.may_fall:
                    fallen.append(lane)
        self._logged += 1
        self._log[self._logged] = self._rows
        return fallen

    def trajectory(self, lane: int) -> tuple[Vector, Array]:
        """Since `rewind` or `reset`: the observations, the first one included, and the rewards."""
        log = self._log[self._since[lane] : self._logged + 1, lane]
        raw = log[:, self._observation]
        observations = np.empty(raw.shape, np.float32)
        self.observe(raw, observations)
        fields = {name: log[:, place] for name, place in self._rewarded.items()}
        steps = Steps(fields, log[1:, self._action].astype(np.float32), log[1:, -1])
        return observations, self._task.rewards(steps)

    def take_rewards(self, lane: int) -> Array:
        """Those of `trajectory`, which then begins here."""
        if self._since[lane] == self._logged:
            return np.zeros(0)
        _, rewards = self.trajectory(lane)
        self._since[lane] = self._logged
        return rewards


def _numbers(data: Any, field: Field) -> Any:
    return getattr(data, field.name).reshape(-1)[field.skip :]

"""The fast path of mpe2's simple_spread and simple_tag: many worlds at once, in NumPy.

Agents are discs that push themselves along an axis, and bounce off each other and off solid
landmarks. The constants are read from the environment, and the arithmetic keeps its order, so that
episodes are mpe2's to the last bit. Arrays of bodies have the agents first, and then the landmarks.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roving.rl._envs.agents import Agents
from roving.rl._envs.batch import Ending
from roving.rl._envs.games import TRUNCATED, TURN, Games

Floats = NDArray[np.float64]
_PUSHES = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]], np.float64)
_USUAL_ACCELERATION = 5.0
_CATCH_REWARD = 10.0


class World(NamedTuple):
    """The constants of a task."""

    steps: int
    dt: float
    damping: float
    contact_force: float
    contact_margin: float
    local_ratio: float
    """In simple_spread, the share of a reward that is for the agent's own collisions."""
    sizes: tuple[float, ...]
    is_solid: tuple[bool, ...]
    agents: tuple[tuple[float, float, float], ...]
    """Each agent's mass, acceleration and top speed."""
    hunters: int


def particles_for(kind: str, env: Any, agents: Agents) -> Callable[[int], Games] | None:
    """What makes `Particles` for `env`, whose class is named `kind`, if they have its options."""
    if kind not in _TASKS or agents.is_turn_based or env.continuous_actions or env.benchmark_data:
        return None
    # A scenario's options, such as a curriculum, may not show in a short trial.
    if vars(env.scenario) != vars(type(env.scenario)()):
        return None
    world = env.world
    if not all(each.movable and each.collide for each in world.agents):
        return None
    if any(each.movable for each in world.landmarks):
        return None
    constants = World(
        steps=env.max_cycles,
        dt=world.dt,
        damping=world.damping,
        contact_force=world.contact_force,
        contact_margin=world.contact_margin,
        local_ratio=env.local_ratio or 0.0,
        sizes=tuple(each.size for each in world.entities),
        is_solid=tuple(each.collide for each in world.entities),
        agents=tuple(
            (each.mass, each.accel or _USUAL_ACCELERATION, each.max_speed or np.inf)
            for each in world.agents
        ),
        hunters=sum(getattr(each, "adversary", False) for each in world.agents),
    )
    return partial(_TASKS[kind], constants, agents)


class Particles(Games):
    """Many worlds of one task. Every agent acts in every step, and all are truncated together."""

    landmark_range: ClassVar[float]
    """How far from the middle a landmark may be placed, along each axis."""

    def __init__(self, world: World, agents: Agents, count: int) -> None:
        super().__init__(count, agents)
        self._world, sizes = world, np.array(world.sizes)
        self._movers = movers = len(world.agents)
        self._places = np.zeros((count, len(sizes), 2))
        self._velocities = np.zeros((count, movers, 2))
        self._steps = np.zeros(count, np.int64)
        self._masses, self._accelerations, self._top_speeds = np.transpose(world.agents)[..., None]
        self._reach = sizes[:movers, None] + sizes
        """The distance within which each agent touches each body."""
        self._solids, self._own = np.flatnonzero(world.is_solid), np.arange(movers)
        landmarks = range(movers, len(sizes))
        self._seen = np.array([[*landmarks, *np.delete(self._own, each)] for each in self._own])
        """The bodies in the order that each agent sees them."""

    @abstractmethod
    def _rewards(self, places: Floats, distances: Floats) -> Floats:
        """Each agent's reward, from the bodies' places and its distance to each."""

    def reset(self, seeds: Mapping[int, int]) -> dict[int, BaseException]:
        for game, seed in seeds.items():
            rng, places = np.random.default_rng(seed), self._places[game]
            movers, landmarks = places[: self._movers], places[self._movers :]
            movers[:] = rng.uniform(-1, 1, movers.shape)
            landmarks[:] = rng.uniform(-self.landmark_range, self.landmark_range, landmarks.shape)
        games = np.array(list(seeds))
        self._velocities[games], self._steps[games], self.status[games] = 0, 0, TURN
        self._show(games, self._places[games], self._velocities[games])
        return {}

    def step(self, actions: NDArray[Any], idle: Collection[int]) -> dict[int, Ending]:
        world, games = self._world, np.delete(np.arange(len(self._steps)), list(idle))
        places, velocities = self._places[games], self._velocities[games]
        forces = _PUSHES[actions[games, :, 0].astype(np.int64)] * self._accelerations
        for contact in self._contact_forces(places):
            forces += contact
        places[:, : self._movers] += velocities * world.dt
        velocities = velocities * (1 - world.damping) + forces / self._masses * world.dt
        speeds = _lengths(velocities)[..., None]
        with np.errstate(all="ignore"):  # An agent at rest has no direction.
            limited = velocities / speeds * self._top_speeds
        velocities = np.where(speeds > self._top_speeds, limited, velocities)

        self._places[games], self._velocities[games] = places, velocities
        self._steps[games] += 1
        self.rewards[games] += self._rewards(places, self._gaps(places)[1])
        self._show(games, places, velocities)
        over = games[self._steps[games] >= world.steps]
        self.status[games], self.status[over] = TURN, TRUNCATED
        return dict.fromkeys(over.tolist(), "terminated")

    def _gaps(self, places: Floats) -> tuple[Floats, Floats]:
        """The vector to each agent from each body, and its length. An agent is far from itself."""
        gaps = places[:, : self._movers, None] - places[:, None]
        distances = _lengths(gaps)
        distances[:, self._own, self._own] = np.inf
        return gaps, distances

    def _contact_forces(self, places: Floats) -> Floats:
        """For each solid body in turn, its force on each agent."""
        world, solids, margin = self._world, self._solids, self._world.contact_margin
        gaps, distances = (each[:, :, solids] for each in self._gaps(places))
        depths = np.logaddexp(0, (self._reach[:, solids] - distances) / margin) * margin
        forces: Floats = world.contact_force * gaps / distances[..., None] * depths[..., None]
        return forces.transpose(2, 0, 1, 3)

    def _show(self, games: NDArray[np.int64], places: Floats, velocities: Floats) -> None:
        own = places[:, : self._movers, None]
        pairs = np.concatenate([velocities[:, :, None], own, places[:, self._seen] - own], axis=2)
        rows = pairs.reshape(len(games), self._movers, 2 * pairs.shape[2])
        self.observations[games, :, : rows.shape[2]] = rows

    def truncate(self, game: int) -> None:
        self.status[game] = TRUNCATED


class Spread(Particles):
    """Agents cover landmarks without colliding. They are silent, so their rows end in zeros."""

    landmark_range = 1.0

    def _rewards(self, places: Floats, distances: Floats) -> Floats:
        movers, ratio = self._movers, self._world.local_ratio
        collisions = (distances < self._reach)[:, :, :movers].sum(axis=2)
        # Unlike sum, cumsum adds in order.
        uncovered = distances[:, :, movers:].min(axis=1).cumsum(axis=1)[:, -1:]
        costs: Floats = uncovered * (1 - ratio) + collisions * ratio
        return -costs


class Tag(Particles):
    """Hunters share a reward for touching prey, which also pays for leaving the field."""

    landmark_range = 0.9

    def _rewards(self, places: Floats, distances: Floats) -> Floats:
        hunters, movers = self._world.hunters, self._movers
        catches = (distances < self._reach)[:, hunters:, :hunters].sum(axis=2) * _CATCH_REWARD
        out = np.abs(places[:, hunters:movers])
        with np.errstate(over="ignore"):
            beyond = np.minimum(np.exp(2 * out - 2), 10)
        costs = np.where(out < 1, np.maximum(out - 0.9, 0) * 10, beyond)
        rewards = np.empty((len(places), movers))
        rewards[:, :hunters] = catches.sum(axis=1, keepdims=True)
        rewards[:, hunters:] = -catches - costs[..., 0] - costs[..., 1]
        return rewards

    def _show(self, games: NDArray[np.int64], places: Floats, velocities: Floats) -> None:
        """Each row ends in the velocities of the prey, but for the agent's own."""
        super()._show(games, places, velocities)
        hunters, start = self._world.hunters, 2 * places.shape[1] + 2
        prey = velocities[:, hunters:].reshape(len(games), 2 * (self._movers - hunters))
        if hunters:
            self.observations[games, :hunters, start:] = prey[:, None]
        for each in range(self._movers - hunters):
            others = np.delete(prey, [2 * each, 2 * each + 1], axis=1)
            self.observations[games, hunters + each, start : start + others.shape[1]] = others


_TASKS: dict[str, Callable[[World, Agents, int], Games]] = {
    "mpe2.simple_spread.simple_spread.raw_env": Spread,
    "mpe2.simple_tag.simple_tag.raw_env": Tag,
}


def _lengths(vectors: Floats) -> Floats:
    squares = vectors * vectors
    lengths: Floats = np.sqrt(squares[..., 0] + squares[..., 1])
    return lengths

"""Small simulators with gymnax's interface, which need only JAX."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Params:
    ends_at: int = 100
    max_steps_in_episode: int = 3
    breaks_at: int = -1
    bonus: float = 0.0


class Counter:
    """Shows its step and a coin. It pays 1 for the action that matches the coin."""

    default_params = Params()

    def observation_space(self, params):
        return SimpleNamespace(low=0, high=100, shape=(2,), dtype=jnp.float32)

    def action_space(self, params):
        return SimpleNamespace(n=2)

    def reset(self, key, params):
        state = jnp.array([0.0, jax.random.bernoulli(key)])
        return self.show(state), state

    def step(self, key, state, action, params):
        coin_key, reset_key = jax.random.split(key)
        reward = self.pay(state, action) + params.bonus
        state = jnp.array([state[0] + 1, jax.random.bernoulli(coin_key)])
        reward = jnp.where(state[0] == params.breaks_at, jnp.nan, reward)
        terminated = state[0] >= params.ends_at
        truncated = state[0] >= params.max_steps_in_episode
        info = {"final_observation": self.show(state), "is_success": reward > 0}
        state = jnp.where(terminated | truncated, self.reset(reset_key, params)[1], state)
        return self.show(state), state, reward, terminated, truncated, info

    def show(self, state):
        return state

    def pay(self, state, action):
        return (action == state[1]).astype(jnp.float32)


class MaskedCounter(Counter):
    """Allows only the action that matches the coin."""

    def observation_space(self, params):
        mask = SimpleNamespace(low=0, high=1, shape=(2,), dtype=jnp.int8)
        return SimpleNamespace(spaces={"action_mask": mask, "step": SimpleNamespace(n=4)})

    def show(self, state):
        mask = jax.nn.one_hot(state[1].astype(int), 2, dtype=jnp.int8)
        return {"action_mask": mask, "step": state[0].astype(jnp.int32)}


def counter(**params):
    return Counter(), Params(**params)

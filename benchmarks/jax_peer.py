"""PPO as one compiled JAX function, with gymnax's CartPole inside it. Prints steps a second.

It does nothing that it could leave out: it has no normaliser, keeps no metrics and treats a time
limit as an end. It draws each rollout's noise at once, keeps the parameters in one vector, and is
compiled with the options that speed Roving up. Its layers are the usual `x @ weight`, with the
gradients that JAX derives, where Roving lays out its own for the CPU.

python -m benchmarks.jax_peer everything|products

The argument says what XLA gives to its library of kernels.
"""

import sys
from functools import partial

import gymnax
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from benchmarks.gradients_probe import HIDDEN, WORKS, Stopwatch

SETTINGS = WORKS["ppo-gymnax"].settings
ENVS, BATCH = SETTINGS["envs"], SETTINGS["batch_steps"]
ROWS, MINIBATCH = BATCH // ENVS, SETTINGS["minibatch_size"]
UPDATES_A_CALL = 10
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2
SERIAL = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_prefer_vector_width": 512,
}
PRODUCTS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}

env, env_params = gymnax.make("CartPole-v1")
optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(3e-4, eps=1e-5))


def new_network(key, outputs, last_gain):
    sizes, gains = (4, *HIDDEN, outputs), (*[2**0.5] * len(HIDDEN), last_gain)
    return [
        (jax.nn.initializers.orthogonal(gain)(own, sizes[n : n + 2]), jnp.zeros(sizes[n + 1]))
        for n, (own, gain) in enumerate(zip(jax.random.split(key, len(gains)), gains, strict=True))
    ]


def forward(layers, x):
    for weight, bias in layers[:-1]:
        x = jnp.tanh(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def log_prob(logits, actions):
    return (jax.nn.log_softmax(logits) * jax.nn.one_hot(actions, 2)).sum(axis=-1)


def loss(networks, observations, actions, old_log_probs, advantages, targets):
    ratios = jnp.exp(log_prob(forward(networks[0], observations), actions) - old_log_probs)
    gain = jnp.minimum(ratios * advantages, ratios.clip(1 - CLIP, 1 + CLIP) * advantages)
    return (0.25 * (forward(networks[1], observations)[:, 0] - targets) ** 2 - gain).mean()


def shuffled(key):
    """A permutation by multiplying, since sorting random keys is slow on a CPU."""
    factor, offset = jax.random.randint(key, (2,), 0, BATCH)
    return (jnp.arange(BATCH) * (factor | 1) + offset) % BATCH  # BATCH is a power of 2.


def update(unravel, carried, key):
    parameters, adam, observations, states = carried
    actor, critic = unravel(parameters)
    noise_key, step_key, shuffle_key = jax.random.split(key, 3)

    def act(now, drawn):
        logits = forward(actor, now[0])
        actions = (logits + drawn[0]).argmax(axis=-1)
        step = jax.vmap(env.step, (0, 0, 0, None))
        *later, rewards, terminated, truncated, _ = step(drawn[1], now[1], actions, env_params)
        return tuple(later), (now[0], logits, actions, rewards, terminated | truncated)

    drawn = jax.random.gumbel(noise_key, (ROWS, ENVS, 2)), jax.random.split(step_key, (ROWS, ENVS))
    (observations, states), (seen, logits, actions, rewards, ended) = jax.lax.scan(
        act, (observations, states), drawn
    )
    rows = jnp.concatenate([seen, observations[None]]).reshape(-1, 4)
    values = forward(critic, rows).reshape(ROWS + 1, ENVS)
    errors = rewards + GAMMA * ~ended * values[1:] - values[:-1]
    _, advantages = jax.lax.scan(
        lambda later, row: (row[0] + GAMMA * LAMBDA * ~row[1] * later,) * 2,
        jnp.zeros(ENVS),
        (errors, ended),
        reverse=True,
    )
    standardised = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    batch = seen, actions, log_prob(logits, actions), standardised, values[:-1] + advantages
    batch = [each.reshape(BATCH, *each.shape[2:]) for each in batch]

    def learn(now, indices):
        chosen = [each.take(indices, axis=0, mode="clip") for each in batch]
        gradient = ravel_pytree(jax.grad(loss)(unravel(now[0]), *chosen))[0]
        change, adam = optimizer.update(gradient, now[1])
        return (now[0] + change, adam), None

    minibatches = jax.vmap(shuffled)(jax.random.split(shuffle_key, SETTINGS["epochs"]))
    learnt, _ = jax.lax.scan(learn, (parameters, adam), minibatches.reshape(-1, MINIBATCH))
    return (*learnt, observations, states), ended.sum()


def rate(library: str) -> float:
    actor_key, critic_key, reset_key = jax.random.split(jax.random.key(0), 3)
    parameters, unravel = ravel_pytree(
        (new_network(actor_key, 2, 0.01), new_network(critic_key, 1, 1.0))
    )
    begun = jax.vmap(env.reset, (0, None))(jax.random.split(reset_key, ENVS), env_params)
    carried = parameters, optimizer.init(parameters), *begun

    options = SERIAL | PRODUCTS if library == "products" else SERIAL

    @partial(jax.jit, compiler_options=options if jax.default_backend() == "cpu" else None)
    def train(carried, seed):
        keys = jax.random.split(jax.random.key(seed), UPDATES_A_CALL)
        return jax.lax.scan(partial(update, unravel), carried, keys)

    # With types that are not weak, the second call need not be compiled again.
    carried = jax.tree.map(lambda each: each.astype(each.dtype), carried)
    stopwatch, calls = Stopwatch(), 0
    while True:
        carried, endings = jax.block_until_ready(train(carried, calls := calls + 1))
        if stopwatch.mark(calls * UPDATES_A_CALL * BATCH):
            length = BATCH / max(int(endings[-1]), 1)
            print(f"Its episodes now last about {length:.0f} steps.", file=sys.stderr)
            return stopwatch.rate


if __name__ == "__main__":
    print(rate(sys.argv[1]))

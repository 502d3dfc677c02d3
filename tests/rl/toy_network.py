"""A user's own network. The pickles in format-1/pickles name this module and its contents."""

import jax


class Squash:
    def init(self, key, x):
        return {"weight": jax.random.normal(key, (x.shape[1], 3))}

    def apply(self, parameters, x):
        return jax.numpy.tanh(x @ parameters["weight"])


network = Squash()

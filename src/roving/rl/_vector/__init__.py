"""A Gymnasium vector environment whose environments are in workers. See docs/vector-env.md."""

from roving.rl._vector.vector_env import VectorEnv

__all__ = ["VectorEnv"]

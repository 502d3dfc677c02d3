"""The model's former place, until the actor imports it from the new one."""

from roving.rl._policy.model import LOG_STD, VALUE, Model

__all__ = ["LOG_STD", "VALUE", "Model"]

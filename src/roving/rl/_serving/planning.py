"""Former names, until their importers have switched."""

from roving.rl._serving.configure import configure_serving, frozen_settings, server_settings

__all__ = ["frozen_settings", "plan_to_serve", "server_settings"]
plan_to_serve = configure_serving

"""What can be set for a server, whether it learns or not. They may change when a run resumes."""

from msgspec import Struct

from roving.rl._settings import Count, Positive


class ServerSettings(Struct, frozen=True, kw_only=True):
    abandon_seconds: Positive = 600.0
    max_open_episodes: Count = 10_000

"""What a submitter has settled, and hands to the conductor."""

from typing import Any

from msgspec import Struct

from roving._runs.roles.group import Group

FILE = "group.json"


class Plan(Struct):
    name: str
    """The run's."""
    group: Group
    settings: dict[str, dict[str, Any]]
    """For each role's jobs."""

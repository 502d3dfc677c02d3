"""Checks of the numbers that a pool and its calls are given. Each raises `UsageError`."""

import operator
from typing import Any

from roving._config import resources
from roving._errors import UsageError

_IDLE_SECONDS = 60


def whole(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__"):
        raise UsageError(f"{name} must be a whole number, not {value!r}.")
    if value < least:
        raise UsageError(f"{name} must be at least {least}, not {value}.")
    return operator.index(value)


def check_range(min_workers: int | None, processes: int) -> None:
    if min_workers is not None and min_workers > processes:
        raise UsageError(
            f"min_workers must be at most the pool's size, {processes}, not {min_workers}."
        )


def parse_idle_timeout(span: float | str | None) -> float:
    seconds = _IDLE_SECONDS if span is None else resources.seconds(span)
    if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and seconds >= 0):
        raise UsageError(
            f'idle_timeout must be a number of seconds, or a span such as "5m", not {span!r}.'
        )
    return seconds


def parse_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
        raise UsageError(f"timeout must be a number of seconds above 0, or None, not {timeout!r}.")
    return timeout

"""Copies of a run's metrics for dashboards.

`metrics.jsonl` is the truth, and a resumed run may have dropped its last lines. No dashboard
takes points back reliably, so each attempt writes the whole curve anew and removes the old copy.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from roving._runs.record import Record
from roving.rl._settings import SinkName
from roving.rl._training.loop import Row
from roving.rl._training.tensorboard import TensorBoardSink
from roving.rl._training.wandb import WandbSink

notices = logging.getLogger("roving.rl")


class Sink(Protocol):
    def erase(self) -> None:
        """Remove what earlier attempts wrote in the run's folder."""

    def open(self, record: Record, seconds: float) -> None:
        """`seconds` is how long the run has trained so far."""

    def write(self, steps: int, numbers: dict[str, float]) -> None: ...

    def close(self, *, failed: bool) -> None: ...


_SINKS: dict[str, Callable[[Path], Sink]] = {"tensorboard": TensorBoardSink, "wandb": WandbSink}


@contextmanager
def open_sinks(
    names: Iterable[SinkName], folder: Path, record: Record, history: list[Row]
) -> Iterator[Callable[[Row], None]]:
    """Gives the function to call with each row that follows `history`."""
    working: dict[str, Sink] = {name: _SINKS[name](folder) for name in names}

    @contextmanager
    def dropping_on_failure(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            notices.warning(
                "Logging to %s has stopped: %s. The run is unharmed, and metrics.jsonl has every "
                "line. Run the same command again afterwards to log them all.",
                name,
                str(error).strip().rstrip(".") or repr(error),
            )
            if broken := working.pop(name, None):
                with suppress(Exception):
                    broken.close(failed=True)

    def write(row: Row) -> None:
        numbers = {key: value for key, value in row.items() if isinstance(value, int | float)}
        for name, sink in list(working.items()):
            with dropping_on_failure(name):
                sink.write(row["steps"], numbers)

    if not history:
        # A run that was replaced must not live on in a sink that is no longer asked for.
        for name in _SINKS.keys() - working.keys():
            with suppress(OSError):
                _SINKS[name](folder).erase()
    failed = True
    try:
        for name, sink in list(working.items()):
            with dropping_on_failure(name):
                sink.erase()
                sink.open(record, history[-1]["seconds"] if history else 0.0)
        for row in history if working else ():
            write(row)
        yield write
        failed = False
    finally:
        while working:
            name, sink = working.popitem()
            with dropping_on_failure(name):
                sink.close(failed=failed)

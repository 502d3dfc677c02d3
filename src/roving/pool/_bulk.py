"""What the many tasks of a map or imap have in common: one function, and a progress bar."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from roving._driver import loans
from roving._driver.shares import Shared, load_copy
from roving._wire.frames import LARGE, Parts, size_of
from roving._wire.pickling import pack
from roving.pool._functions import PackedFunction

if TYPE_CHECKING:
    from rich.progress import Progress

    from roving.pool._scheduler import Scheduler


def share(parts: Parts, lent: list[loans.Loan], scheduler: Scheduler) -> Shared:
    handle = Shared(parts, lent)
    handle.when_dropped(scheduler.drop_share)
    return handle


class _Unpacked:
    """The function's pickle is shared, not the function: loading it is what sets its globals."""

    def __init__(self, parts: Shared) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return load_copy, (self._parts.endpoint,)


class Bulk:
    def __init__(
        self,
        function: Callable[..., Any],
        total: int | None,
        progress: bool,
        scheduler: Scheduler,
        has_state: bool = False,
        keep: bool = False,
    ) -> None:
        """With `has_state`, a worker unpickles the function for each chunk; with `keep`, once."""
        self.function: PackedFunction | None = None
        self._loans: list[loans.Loan] = []
        self._shared: Shared | None = None
        try:
            parts, self._loans = loans.pack(function, True)
        except Exception:
            pass  # Its tasks will fail with this error, in the same way as for `apply`.
        else:
            if is_large := size_of(parts) >= LARGE:
                self._shared = share(parts, [], scheduler)
                parts = pack(_Unpacked(self._shared))
            self.function = PackedFunction(parts, self._loans, keep or is_large, has_state)
        self._bar = _start_bar(getattr(function, "__name__", "tasks"), total) if progress else None

    def advance(self, count: int) -> None:
        if bar := self._bar:
            bar.advance(bar.task_ids[0], count)

    def close(self) -> None:
        loans.end(self._loans)
        self.function = None
        bar, self._bar, self._shared, self._loans = self._bar, None, None, []
        if bar:
            bar.stop()


def _start_bar(name: str, total: int | None) -> Progress:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
    )
    bar.add_task(name, total=total)
    bar.start()
    return bar

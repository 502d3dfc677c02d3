"""Asking a cluster slow questions in the background, so that no request waits for the answers."""

import contextlib
import dataclasses
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from roving.backends import Gone, storage_session

_SHORTEST_PAUSE = 5.0
# On Kubernetes, each look at an ended run takes a pod.
_SECONDS_AFTER_FAILING_AT_THE_END = 60.0

_T = TypeVar("_T")


@dataclasses.dataclass
class Answer(Generic[_T]):
    """The latest answer about one run, and why the latest question failed, if it did."""

    value: _T | None = None
    problem: str = ""
    due: float = -math.inf


class BackgroundReader(Generic[_T]):
    """Asks one question at a time, and only while a page keeps asking for the answers."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._answers: dict[str, Answer[_T]] = {}
        self._questions: deque[tuple[Answer[_T], Callable[[], _T], bool]] = deque()

    def latest(self, run_id: str, ask: Callable[[], _T] | None, has_ended: bool) -> Answer[_T]:
        """Return what is known of a run, and `ask` again if it is time. Its end is asked once."""
        with self._lock:
            answer = self._answers.setdefault(run_id, Answer())
            if ask and time.monotonic() > answer.due:
                answer.due = math.inf
                self._questions.append((answer, ask, has_ended))
                if len(self._questions) == 1:
                    threading.Thread(
                        target=self._ask_all, name="roving-reader", daemon=True
                    ).start()
            return answer

    def _ask_all(self) -> None:
        # The questions that wait share one session, and so one pod.
        with contextlib.suppress(Exception), storage_session():
            while True:
                self._ask(*self._questions[0])
                with self._lock:
                    self._questions.popleft()
                    if not self._questions:
                        return

    def _ask(self, answer: Answer[_T], ask: Callable[[], _T], has_ended: bool) -> None:
        began, pause_at_the_end = time.monotonic(), math.inf
        try:
            answer.value, answer.problem = ask(), ""
        except Exception as error:  # Engines' own clients raise what they like.
            answer.problem = str(error)
            if not isinstance(error, Gone):
                pause_at_the_end = _SECONDS_AFTER_FAILING_AT_THE_END
        # The whole site shares this engine, so these questions take about a fifth of the time.
        with self._lock:
            runs = len(self._questions) + sum(math.isfinite(a.due) for a in self._answers.values())
        pause = 5 * (time.monotonic() - began) * runs
        answer.due = time.monotonic() + (
            pause_at_the_end if has_ended else max(_SHORTEST_PAUSE, pause)
        )

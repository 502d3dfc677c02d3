"""`rl.Controls`: how a callback changes a run while it goes on, as for a curriculum."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from roving import UsageError
from roving.rl._collect.collectors import without_overridden
from roving.rl._envs.batch import EnvCall
from roving.rl._policy.policy import Policy
from roving.rl._training.algorithm import Algorithm
from roving.rl._training.functions import parse_field
from roving.rl._training.loop import Callback, Row
from roving.runs import Checkpoint
from roving.settings import SettingError, parse, unknown


class Changes(NamedTuple):
    """All that callbacks have changed in a run. Checkpoints keep it."""

    settings: Mapping[str, Any] = {}
    calls: tuple[EnvCall, ...] = ()

    @classmethod
    def stored_in(cls, checkpoint: Checkpoint) -> "Changes":
        calls = tuple(EnvCall(*call) for call in checkpoint.facts.get("calls", ()))
        return cls(checkpoint.facts.get("changed", {}), calls)

    def to_facts(self) -> dict[str, Any]:
        return {"changed": self.settings, "calls": self.calls} if any(self) else {}


class Controls:
    """Changes a run from its callback. A callback that has a second parameter is given one.

    A change takes effect with the next iteration, though rollouts that are under way finish without
    it. Checkpoints keep it, so a run that resumes has the changed settings, and its environments
    get the same calls again, in order.

    Example:
        ::

            def curriculum(metrics, controls):
                if metrics.get("info_is_success", 0) > 0.8:
                    controls.call("raise_level")
                    controls.set(entropy_weight=0.02)

            rl.train("ppo", make_maze, callback=curriculum)
    """

    def __init__(self, algorithm: Algorithm[Any, Any], state: Any, changes: Changes) -> None:
        self._algorithm, self._state, self._changes = algorithm, state, changes
        self._is_open = True

    @property
    def policy(self) -> Policy:
        """The policy that this iteration ended with, for a measure of your own."""
        return self._algorithm.policy(self._state)

    @property
    def settings(self) -> dict[str, Any]:
        """The run's settings, as they are now."""
        return {**msgspec.structs.asdict(self._algorithm.settings), **self._changes.settings}

    def set(self, **settings: object) -> None:
        """Change settings from now on. A value takes the place of any schedule that it had.

        Raises:
            UsageError: A value is wrong, or its setting cannot change during a run. The message
                lists those that can.
        """
        self._refuse_if_over()
        algorithm, name = self._algorithm, self._algorithm.config.algorithm
        known = (*algorithm.Settings.__struct_fields__, *algorithm.Options.__struct_fields__)
        for key in settings:
            if key not in known:
                raise unknown(f"{name} setting", key, known)
            if key not in algorithm.adjustable:
                raise SettingError(
                    key,
                    f"{key} cannot change during a run. A callback of {name} can change "
                    f"{', '.join(algorithm.adjustable) or 'no setting'}. For another, end this "
                    "run and continue it with resume_from.",
                )
        parsed = {key: parse_field(algorithm.Settings, key, v) for key, v in settings.items()}
        self._changes = self._changes._replace(settings={**self._changes.settings, **parsed})

    def call(self, method: str, /, *args: object, **kwargs: object) -> None:
        """Call a method of every training environment, or of one of its wrappers.

        Nothing comes back. An environment that is built later, as on a new worker, gets all the
        calls so far. Evaluations play the environment as it is built, so they stay comparable.

        Raises:
            UsageError: An argument is more than JSON can hold. An array arrives as a list.
        """
        plain = _plain(method, {"args": args, "kwargs": kwargs})
        self._send(EnvCall(self._next_number, method, tuple(plain["args"]), plain["kwargs"]))

    def set_attr(self, name: str, value: object) -> None:
        """Set an attribute of every training environment. It reaches them as `call` does."""
        self._send(EnvCall(self._next_number, name, (_plain(name, {"": value})[""],), sets=True))

    @property
    def _next_number(self) -> int:
        return self._changes.calls[-1].number + 1 if self._changes.calls else 1

    def _send(self, call: EnvCall) -> None:
        self._refuse_if_over()
        self._algorithm.call_environments(call)
        calls = without_overridden((*self._changes.calls, call), up_to=math.inf)
        self._changes = self._changes._replace(calls=calls)

    def _refuse_if_over(self) -> None:
        if not self._is_open:
            raise UsageError(
                "These controls were for an earlier call of the callback. Use those that each "
                "call is given."
            )


TrainingCallback = Callback | Callable[[Row, Controls], object]


def call_back(
    callback: Callable[..., object], row: Row, controls: Controls
) -> tuple[object, Changes]:
    """Call `callback`, with `controls` if it needs a second argument, and return its changes."""
    try:
        returned = callback(row, controls) if _needs_two(callback) else callback(row)
    finally:
        controls._is_open = False
    return returned, controls._changes


def _needs_two(callback: Callable[..., object]) -> bool:
    # A second parameter with a default is the callback's own, as in `lambda row, log=log: ...`.
    try:
        signature = inspect.signature(callback)
        signature.bind(None)
    except ValueError:  # Some of Python's own functions have no signature.
        return False
    except TypeError:
        return True
    return False


def _plain(name: str, arguments: dict[str, object]) -> dict[str, Any]:
    try:
        return dict(parse(name, arguments, dict[str, Any]))
    except SettingError:
        raise UsageError(
            f"Checkpoints keep what the environments were told, so {name} can be given only "
            "finite numbers, text, None, lists, arrays, and tables keyed by text."
        ) from None

"""A controller: a small driver's job that submits other drivers, so that no laptop need stay on.

Its work is a pickled function, so it runs the very loop that a terminal would. It writes a file
once it has found that it can submit, and the submitter waits for that.

A `Submission` in the pickle arrives prepared, with its code and with the settings by which a job
reaches its own engine. The controller has only the access that the engine gives a job: no key,
token or kubeconfig is sent. Passwords and secrets are taken out of the pickle, and travel as a
job's secrets do.
"""

import contextlib
import io
import json
import logging
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle
from msgspec.structs import replace

from roving import _messages, backends
from roving._bundle import credentials
from roving._bundle.bundle import Bundle
from roving._bundle.library import as_zip
from roving._config import Settings
from roving._config.sources import as_variables
from roving._errors import RovingError, Stopped
from roving._messages import inform, notice, say
from roving._runs import index, provision
from roving._runs.files import write_whole
from roving._runs.signals import DeferredSignals
from roving._runs.submission import Submission
from roving._runs.sweep_controllers import last_words
from roving._runs.targets import Targets
from roving._runs.tracker import Tracker
from roving._variables import BUNDLE, RUN_DIR, RUN_ID
from roving.backends import Backend, JobStatus, RunnerSpec, storage_session

Work = Callable[[Callable[[], None]], int]
"""What a controller does. It calls its argument once it has taken over, and returns its status."""

_WORK = "work.pickle"
_READY = "ready-{}.json"
_HIDDEN = "ROVING_CONTROLLERS_SECRETS"
_RESTARTS = 1000


class CannotControl(RovingError):
    """A target cannot have a controller, so its work has to be done on this machine."""


def check(runs: Submission) -> None:
    """Raise `CannotControl` if it is plain already that the runs' target can have no controller."""
    try:
        runs.drivers.check_controller()
    except RovingError as error:
        raise CannotControl(str(error)) from None


def submit(
    runs: Submission,
    name: str,
    out: Path,
    work: Work,
    files: Mapping[str, bytes],
    command: list[str],
    **facts: Any,
) -> Tracker:
    """Submit a controller, and record it in the index.

    Args:
        runs: A prepared submission, whose target, image, volumes and variables it gets too.
        name: Its name.
        out: Its run folder, as the setting `out` would name it.
        work: What it is to do.
        files: What it finds in the folder that the variable `BUNDLE` names.
        command: What `roving ls` shows as its command.
        **facts: Fields for its entry in the index.

    Raises:
        CannotControl: The target has refused it.
    """
    try:
        pickled, hidden = _pickled(work, runs.secrets.values())
        submission = _ControllerSubmission(runs, name, out)
        if hidden:
            submission.secrets[_HIDDEN] = json.dumps(hidden)
        return submission.send({**files, _WORK: pickled}, command, facts)
    except RovingError as error:
        raise CannotControl(str(error)) from None


def await_start(controller: Tracker) -> None:
    """Wait until a controller has taken over, or is in a queue.

    Raises:
        CannotControl: It could not start, or could submit nothing. Nothing of it is left.
    """
    with storage_session():
        if problem := _why_not_started(controller):
            controller.discard()
            controller.stop()
            controller.conclude()
            index.forget(controller.entry)
            raise CannotControl(problem)


def _why_not_started(controller: Tracker) -> str:
    """Wait until a controller says that it has taken over. If it never will, return the reason."""
    began, said = time.monotonic(), ""
    while True:
        status = controller.job_status() or JobStatus("ended", "is gone")
        if status.state != "pending" and (warnings := _read_ready(controller)) is not None:
            for warning in warnings:
                notice(f"{controller.name}: {warning}")
            return ""
        if status.state == "ended" or status.restarts:
            return f"Its job could not start. {last_words(controller) or status.reason}"
        if status.queued:
            notice(
                f"{controller.name} waits for its turn: {status.reason.rstrip('.')}. Whether it "
                "can submit runs is not known until it starts."
            )
            return ""
        if (waited := time.monotonic() - began) > controller.backend.settings.start_timeout:
            return f"Its job did not start in {waited:.0f} s (`start_timeout`). {status.reason}"
        if status.reason not in ("", said):
            inform(f"{controller.name} is pending: {(said := status.reason)}")
        time.sleep(min(0.2 + waited / 20, 3))


def _read_ready(controller: Tracker) -> list[str] | None:
    name = _READY.format(controller.entry.id)
    with contextlib.suppress(RovingError, OSError), controller.reading(name) as path:
        return list(json.loads(path.read_bytes()))
    return None


class _ControllerSubmission(Submission):
    """The submission of a controller, which has none of the user's code and no run's resources."""

    def __init__(self, runs: Submission, name: str, out: Path) -> None:
        self._runs, self._own = runs, {"name": runs.drivers.valid_name(name), "out": str(out)}
        super().__init__(None, {}, name)
        self.extras = runs.extras

    def _choose_targets(self, given: dict[str, Any]) -> Targets:
        backend, drivers = self._runs.backend, self._runs.drivers
        reset = "cpu", "gpu", "memory", "nodes", "mirror", "signal", "discard", "up", "after"
        changes = {key: Settings._field_defaults[key] for key in (*reset, "workers_on")} | self._own
        changes |= {"down": backend.settings.down and drivers.installs, "detach": True}
        changes["requeue"] = _RESTARTS if drivers.default_requeue else -1
        if not (drivers.queues and drivers.default_requeue):
            changes["time"] = 0  # Otherwise a site may demand one, and it starts again after that.
        if backend.storage.is_shared:
            changes["image"] = ""  # The scheduler's commands are outside it.
        return self._runs.targets.with_only(backend.replace(**changes))

    def _refuse_taken_name(self) -> None:
        """Refuse nothing, since a controller may follow another of its name."""

    def send(
        self, files: Mapping[str, bytes], shown: list[str], facts: Mapping[str, Any]
    ) -> Tracker:
        self.storage.check(self.settings)
        self._bundle = Bundle.make(self.settings._replace(ship=False), as_zip(), files=files)
        with _quietly():  # Preparing the runs has said it all.
            self.targets.prepare(self.extras)
        entry = replace(self.entry.without_changes_away(), is_controller=True, **facts)
        self.entry = replace(entry, home=entry.home and entry.local)
        self._shown_command = shown
        spec = self.spec([self.drivers.python, "-P", "-m", __name__])
        with DeferredSignals():
            return self.register(self.drivers.submit(spec._replace(is_controller=True)), [])

    def _for_driver(self) -> dict[str, str]:
        """Leave out the settings, which a batch scheduler would pass on to the runs."""
        settings = as_variables(self.targets.settings_for_driver())
        return {key: text for key, text in super()._for_driver().items() if key not in settings}

    def _runner_spec(self, command: list[str]) -> RunnerSpec:
        released = self.targets.released_by_runner()
        down = self.python(provision.__name__, json.dumps(released)) if released else []
        own = super()._runner_spec(command)
        return {**own, "is_apart": False, "afterwards": down, "known_submissions": []}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logger = logging.getLogger("roving")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, secrets: Collection[str]) -> None:
        super().__init__(file)
        self._secrets = secrets
        self.hidden: dict[str, int] = {}

    def persistent_id(self, value: object) -> int | None:
        if type(value) is str and (value in self._secrets or credentials.has_password(value)):
            return self.hidden.setdefault(value, len(self.hidden))
        return None

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Backend):
            settings = value.drivers.settings_in_controller()
            # Where `up` has installed something, the controller's own job runner removes it.
            down = settings.down and not value.drivers.installs
            return _prepared_backend, (settings._replace(up=False, down=down, detach=False),)
        return super().reducer_override(value)


def _prepared_backend(settings: Settings) -> Backend:
    return backends.create(settings).prepare(())


def _pickled(work: Work, secrets: Collection[str]) -> tuple[bytes, list[str]]:
    """Pickle the work, and list the texts that were taken out of it."""
    pickler = _Pickler(data := io.BytesIO(), set(secrets))
    pickler.dump(work)
    return data.getvalue(), list(pickler.hidden)


def _unpickled(data: bytes, hidden: list[str]) -> Work:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> str:
            return hidden[number]

    work: Work = Unpickler(io.BytesIO(data)).load()
    return work


def has_started_before() -> bool:
    """Whether this controller had taken over before it was evicted or requeued."""
    return _ready_file().exists()


def _ready_file() -> Path:
    return Path(os.environ[RUN_DIR], _READY.format(os.environ[RUN_ID]))


def _stop(number: int, frame: object) -> NoReturn:
    raise Stopped(signal.Signals(number).name)


def main() -> None:
    """Do a controller's work, inside its job."""
    warnings: list[str] = []

    def keep_warning(level: str, text: str) -> None:
        if level == "warning":
            warnings.append(text)

    _messages.show_notices()
    _messages.event_listeners.append(keep_warning)
    signal.signal(signal.SIGTERM, _stop)
    try:
        hidden = json.loads(os.environ.pop(_HIDDEN, "[]"))
        work = _unpickled(Path(os.environ[BUNDLE], _WORK).read_bytes(), hidden)
        sys.exit(work(lambda: write_whole(_ready_file(), json.dumps(warnings).encode())))
    except RovingError as error:
        sys.exit(str(error))
    except Stopped:
        say("The controller has stopped. The runs that it submitted go on.")
        sys.exit(128 + signal.SIGTERM)


if __name__ == "__main__":
    main()

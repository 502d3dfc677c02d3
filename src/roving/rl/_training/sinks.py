"""Copies of a run's metrics for TensorBoard and Weights & Biases.

`metrics.jsonl` is the truth, and a resumed run may have dropped its last lines. No dashboard
takes points back reliably, so each attempt writes the whole curve anew and removes the old copy.
"""

import logging
import netrc
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from roving.rl._settings import SinkName
from roving.rl._training.loop import Row
from roving.runs import Record

notices = logging.getLogger("roving.rl")

_PATIENCE_SECONDS = 60.0


class TensorBoardSink:
    """Writes an event file in `tensorboard/` in the run folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "tensorboard"
        self._writer: Any = None
        self._origin = 0.0

    def erase(self) -> None:
        for path in self._folder.glob("events.out.tfevents.*.roving"):
            # A running TensorBoard may never get past a file that has been deleted.
            path.write_bytes(b"")

    def open(self, record: Record, seconds: float) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        # So that TensorBoard's relative axis shows training time, for earlier attempts too.
        self._origin = time.time() - seconds
        self._folder.mkdir(exist_ok=True)
        # TensorBoard's own writer has a thread, whose errors would be printed and not raised.
        path = self._folder / f"events.out.tfevents.{time.time():.6f}.roving"
        self._writer = RecordWriter(path.open("xb"))
        self._append(0.0, file_version="brain.Event:2")
        # This makes a TensorBoard that is already running forget the earlier attempt's points.
        self._append(0.0, step=0, session_log={"status": SessionLog.START})

    def write(self, numbers: dict[str, float]) -> None:
        values = [{"tag": k, "simple_value": v} for k, v in numbers.items() if k != "steps"]
        self._append(numbers["seconds"], step=numbers["steps"], summary={"value": values})

    def close(self, *, failed: bool) -> None:
        if self._writer:
            self._writer.close()

    def _append(self, seconds: float, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(wall_time=self._origin + seconds, **fields).SerializeToString())
        self._writer.flush()


class WandbSink:
    """Logs to Weights & Biases, whose own files go to `wandb/` in the run folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._run: Any = None

    def erase(self) -> None:
        for path in self._folder.glob("wandb/*run-*-roving-*"):
            shutil.rmtree(path)

    def open(self, record: Record, seconds: float) -> None:
        import wandb

        theirs = wandb.setup().settings
        # It would take the driver's output for its own, and describe the driver's machine.
        ours: dict[str, Any] = {"console": "off", "x_disable_stats": True, "quiet": True}
        if "finish_timeout" in wandb.Settings.model_fields:
            ours["finish_timeout"] = theirs.finish_timeout or _PATIENCE_SECONDS
        if would_ask_for_login(theirs):
            ours["mode"] = "offline"
            notices.warning(
                "wandb has no login here, so its log stays on disk. To upload it, run "
                f"`wandb login`, then `wandb sync {self._folder}/wandb/offline-run-*`."
            )
        self._run = wandb.init(
            dir=self._folder,
            id=f"roving-{os.urandom(6).hex()}",
            project=theirs.project or "roving",
            name=theirs.run_name or record.name,
            config=record.identity(),
            # The user's program may have a run of its own open.
            reinit="create_new",
            settings=wandb.Settings(**ours),
        )
        self._run.define_metric("*", step_metric="steps")

    def write(self, numbers: dict[str, float]) -> None:
        self._run.log(numbers)

    def close(self, *, failed: bool) -> None:
        if self._run:
            self._run.finish(exit_code=int(failed))


def would_ask_for_login(settings: Any) -> bool:
    """Whether wandb would prompt for a key, and so hold up an unattended run for ever."""
    if settings.mode in ("offline", "dryrun", "disabled"):
        return False
    if settings.api_key or settings.identity_token_file:
        return False
    try:
        logins = netrc.netrc(os.path.expanduser(os.environ.get("NETRC", "~/.netrc")))
    except (OSError, netrc.NetrcParseError):
        return True
    server = urlsplit(settings.base_url)
    return not {server.netloc, server.hostname} & logins.hosts.keys()


# `erase` removes what earlier attempts wrote, and `open` is told how long the run has trained.
Sink = TensorBoardSink | WandbSink
_SINKS: dict[str, Callable[[Path], Sink]] = {"tensorboard": TensorBoardSink, "wandb": WandbSink}


@contextmanager
def open_sinks(
    names: Iterable[SinkName], folder: Path, record: Record, history: list[Row]
) -> Iterator[Callable[[Row], None]]:
    """Write `history` to the named sinks, and give the function to call with each later row.

    A sink that fails is dropped with a warning, and the run goes on.
    """
    working: dict[str, Sink] = {name: _SINKS[name](folder) for name in names}

    @contextmanager
    def dropping_on_failure(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = str(error).strip().rstrip(".") or repr(error)
            notices.warning(
                f"Logging to {name} has stopped: {cause}. The run is unharmed, and metrics.jsonl "
                "has every line. Run the same command again afterwards to log them all."
            )
            if broken := working.pop(name, None):
                with suppress(Exception):
                    broken.close(failed=True)

    def write(row: Row) -> None:
        numbers = {key: value for key, value in row.items() if isinstance(value, int | float)}
        for name, sink in list(working.items()):
            with dropping_on_failure(name):
                sink.write(numbers)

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

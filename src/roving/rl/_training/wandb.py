"""A run's metrics in Weights & Biases, whose own files go to `wandb/` in the run's folder."""

import logging
import netrc
import os
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from roving._runs.record import Record

notices = logging.getLogger("roving.rl")

_PATIENCE_SECONDS = 60.0


class WandbSink:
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
                "`wandb login`, then `wandb sync %s/wandb/offline-run-*`.",
                self._folder,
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

    def write(self, steps: int, numbers: dict[str, float]) -> None:
        self._run.log(numbers)

    def close(self, *, failed: bool) -> None:
        if self._run:
            self._run.finish(exit_code=int(failed))


def would_ask_for_login(settings: Any) -> bool:
    """A prompt would hold a run up for ever, with nobody there to answer it."""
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

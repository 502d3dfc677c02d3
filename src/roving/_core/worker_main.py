"""A worker's first steps: join its parent, fetch its spawn data, and run its process."""

import io
import signal
import sys
import traceback

from roving import _stdlib
from roving._core import flush, spawn
from roving._core.routing import Endpoint
from roving._core.state import spawn_data


def main(address: str, channel_fd: str, parent_pipe_fd: str, parent: str, key: str) -> None:
    uplink = spawn.join_parent(address, channel_fd, parent_pipe_fd)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A killed worker's last lines matter most.
    try:
        process = spawn_data.load(Endpoint(parent, key))
    except Exception:
        uplink.report_traceback(traceback.format_exc())
        raise
    _stdlib.let_daemon_have_children(process)
    run = process.run

    def run_and_report() -> None:
        try:
            if getattr(process, "_ignores_ctrl_c", False):
                # Not SIG_IGN, which would pass to the programs that it starts.
                signal.signal(signal.SIGINT, lambda number, frame: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
            run()
        except Exception:
            uplink.report_traceback(traceback.format_exc())
            raise

    vars(process)["run"] = run_and_report
    exitcode = _stdlib.run_as_child(process, int(parent_pipe_fd))
    flush.has_failed = exitcode != 0
    flush.finish()
    if exitcode == 0 and (client := sys.modules.get("roving._core.shared.client")):
        client.report_clean_exit()
    sys.exit(exitcode)

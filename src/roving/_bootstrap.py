"""A worker's first steps: join its parent, fetch its orders, and run them."""

import io
import signal
import sys
import traceback
from multiprocessing import spawn

from roving import _init, _stdlib
from roving._driver import children
from roving._driver.node import Endpoint
from roving._wire import by_value, pickling, script
from roving._wire.frames import Reader


def main(address: str, channel_fd: str, lifeline_fd: str, *orders: str) -> None:
    uplink = children.join_parent(address, channel_fd, lifeline_fd)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A killed worker's last lines matter most.
    try:
        process = _load(Endpoint(*orders))
    except Exception:
        uplink.say_last_words(traceback.format_exc())
        raise
    run = process.run

    def run_and_report() -> None:
        try:
            process._choose_signals()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
            run()
        except Exception:
            uplink.say_last_words(traceback.format_exc())
            raise

    vars(process)["run"] = run_and_report
    sys.exit(process._run_as_child(int(lifeline_fd)))


def _load(orders: Endpoint) -> _stdlib.Process:
    with orders.connect() as stream:
        preparation, main_script, settings, body = pickling.unpack(Reader(stream).read())
    _init.arguments.update(settings)
    with _stdlib.bootstrapping():
        spawn.prepare(preparation)
        by_value.start_worker(script.install(main_script))
        process: _stdlib.Process = pickling.unpack(body)
    return process

"""A worker's first steps: join its parent, fetch its orders, and run them."""

import io
import signal
import sys
import traceback
from multiprocessing import spawn
from multiprocessing.process import BaseProcess

from roving import _handover, _init, _stdlib
from roving._driver import children, foreign
from roving._driver.node import Endpoint, here
from roving._wire import by_value, pickling, script
from roving._wire.frames import Reader
from roving.process import _TRACKER


def main(address: str, channel_fd: str, lifeline_fd: str, parent: str, orders: str) -> None:
    uplink = children.join_parent(address, channel_fd, lifeline_fd)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A killed worker's last lines matter most.
    if here.shares_host_with(parent):
        _stdlib.borrow_resource_tracker(
            lambda: foreign.fetch_descriptor(Endpoint(parent, _TRACKER))
        )
    try:
        process = _load(Endpoint(parent, orders))
    except Exception:
        uplink.say_last_words(traceback.format_exc())
        raise
    run = process.run

    def run_and_report() -> None:
        try:
            if getattr(process, "_ignores_ctrl_c", False):
                # Not SIG_IGN, which would pass to the programs that it starts.
                signal.signal(signal.SIGINT, lambda number, frame: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
            run()
        except Exception:
            uplink.say_last_words(traceback.format_exc())
            raise

    vars(process)["run"] = run_and_report
    exitcode = _stdlib.run_as_child(process, int(lifeline_fd))
    _handover.finish()
    if exitcode == 0 and (references := sys.modules.get("roving._hosted.reference")):
        references.say_goodbye()
    sys.exit(exitcode)


def _load(orders: Endpoint) -> BaseProcess:
    with orders.connect() as stream:
        preparation, main_script, settings, depth, body = pickling.unpack(Reader(stream).read())
    _init.arguments.update(settings)
    if "parcel_path" in preparation:
        from roving._driver import abroad

        main_script = abroad.complete_start(preparation["parcel_path"], main_script)
    sys.path[:0] = (entry for entry in preparation.get("added_path", ()) if entry not in sys.path)
    with _stdlib.bootstrapping():
        spawn.prepare(preparation)
        if not here.shares_host_with(orders.address):
            from roving._driver import versions

            versions.tell(orders.address)
        main_globals = script.install(main_script)
        by_value.start_worker(depth, main_globals)
        process, inherited = pickling.unpack(body)
    main_globals.update(inherited)
    return process  # type: ignore[no-any-return]

"""`roving stop`"""

from roving._cli.launch import On
from roving._cli.output import JsonFlag, RunArgument, show_result


def stop(run: RunArgument, on: On = None, as_json: JsonFlag = False) -> None:
    """Ask a run to save its work and end, and wait until it has."""
    from roving._runs.run import Run

    found = Run(run, on)
    found.stop()
    state = found._summary().state
    show_result({"name": found.name, "state": state}, f"{found.name} has {state}.", as_json=as_json)

"""`roving stop`"""

from roving._cli.launch import On
from roving._cli.output import JsonFlag, RunArgument, show_result


def stop(run: RunArgument, on: On = None, as_json: JsonFlag = False) -> None:
    """Ask a run, or all of a sweep's, to save its work and end, and wait until it has."""
    from roving._runs.run import Run
    from roving._sweeps import stopping

    if (count := stopping.stop_by_name(run, on)) is not None:
        text = f"{run} has stopped. {count} of its runs had not ended."
        return show_result({"name": run, "state": "stopped"}, text, as_json=as_json)
    found = Run(run, on)
    found.stop()
    state = found._tracker.summary().state
    return show_result(
        {"name": found.name, "state": state}, f"{found.name} has {state}.", as_json=as_json
    )

"""`roving fetch`"""

from typing import Annotated

from typer import Argument

from roving._cli.launch import On
from roving._cli.output import JsonFlag, RunArgument, show_result


def fetch(
    run: RunArgument,
    folder: Annotated[str | None, Argument(metavar="[DIR]", help="By default, runs/NAME.")] = None,
    on: On = None,
    as_json: JsonFlag = False,
) -> None:
    """Bring a run's folder, and the files that it has written, to this machine."""
    from roving._runs.run import Run

    path = str(Run(run, on).fetch(folder))
    show_result({"path": path}, path, as_json=as_json)

"""`roving scale`"""

from typing import Annotated

from typer import Argument

from roving._cli.launch import On
from roving._cli.output import JsonFlag, RunArgument, show_result
from roving._messages import counted


def scale(
    run: RunArgument,
    workers: Annotated[int, Argument(metavar="N", show_default=False)],
    on: On = None,
    as_json: JsonFlag = False,
) -> None:
    """Change the number of workers in a live run's pool."""
    from roving._runs.run import Run

    found = Run(run, on)
    found.scale(workers)
    text = f"{found.name} is going to {counted(workers, 'worker')}."
    show_result({"name": found.name, "workers": workers}, text, as_json=as_json)

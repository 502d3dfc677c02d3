"""`roving clean`"""

from typing import Annotated

from typer import Argument, Option

from roving._cli.launch import On
from roving._cli.output import JsonFlag, show_result


def clean(
    runs: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="By default, all.")] = None,
    on: On = None,
    forget: Annotated[bool, Option("--forget", help="Drop ended runs from `ls` too.")] = False,
    discard: Annotated[
        bool, Option("--discard", help="Delete files that have not been fetched.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Fetch ended runs' files, and remove what they have left on their engines."""
    from roving._runs import provision

    done = list(provision.clean(on, forget, discard, runs or ()))
    show_result({"done": done}, "\n".join(done) or "There was nothing to remove.", as_json=as_json)

"""`roving cp`"""

from typing import Annotated

from typer import Argument, Option

from roving._cli.launch import On


def cp(
    source: Annotated[str, Argument(metavar="SRC", show_default=False)],
    destination: Annotated[str, Argument(metavar="DST", show_default=False)],
    on: On = None,
    image: Annotated[
        str | None, Option(metavar="I", help="For the pod that mounts the claim. It needs Python.")
    ] = None,
) -> None:
    """Copy a file or a folder. One side is CLAIM:/persistent/path, or HOST:PATH."""
    from roving._runs.copying import copy

    copy(source, destination, on, image)

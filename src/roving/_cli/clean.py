"""`roving clean`"""

from typing import Annotated

from typer import Option

from roving._cli.launch import On
from roving._cli.output import JsonFlag, show_result


def clean(
    on: On = None,
    forget: Annotated[bool, Option("--forget", help="Drop ended runs from `ls` too.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Remove what ended runs have left on their engines. Run folders stay."""
    from roving._runs import cleaning

    done = list(cleaning.clean(on, forget))
    show_result({"done": done}, "\n".join(done) or "There was nothing to remove.", as_json=as_json)

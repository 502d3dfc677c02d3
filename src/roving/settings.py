"""The parser behind all of Roving's settings, for a library that has settings of its own.

Declare them as a frozen `msgspec.Struct`, with bounds in `msgspec.Meta`. A value may then come from
Python, from a file, or as the text of a flag, and a wrong one gets an error that names it. To
change Roving's own settings, use `roving.init` instead.

The interface is provisional: a minor release may change it, and the changelog will say how.

Example:
    ::

        class Options(msgspec.Struct, frozen=True):
            hidden: tuple[int, ...] = (64, 64)
            steps: Annotated[int, msgspec.Meta(ge=1)] = 1000

        roving.settings.parse_struct(Options, {"hidden": "32,32", "steps": "1e6"})
"""

from typing import TYPE_CHECKING

from roving import _lazy
from roving._errors import unknown

__all__ = [
    "Document",
    "SettingError",
    "parse",
    "parse_struct",
    "read_table",
    "refuse_idle",
    "unknown",
]

if TYPE_CHECKING:
    from roving._config.documents import Document, read_table
    from roving._config.parsing import SettingError, parse, parse_struct, refuse_idle
else:  # msgspec and PyYAML are slow to import, and few programs need both.
    __getattr__, __dir__ = _lazy.attributes(
        __name__,
        {
            "roving._config.documents": "Document read_table",
            "roving._config.parsing": "SettingError parse parse_struct refuse_idle",
        },
    )

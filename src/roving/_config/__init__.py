"""Settings: what they are, where they come from, and how they are read.

`schema` declares the shared settings, in the manner that `fields` describes. `sources` gathers
values from arguments, `ROVING_<KEY>` and `roving.toml`, and `parsing` reads each into its type.
`files` and `documents` read the files that users write.
"""

from typing import TYPE_CHECKING

from roving import _lazy

__all__ = ["Rule", "Settings", "Volume", "read_text"]

if TYPE_CHECKING:
    from roving._config.fields import Rule
    from roving._config.files import read_text
    from roving._config.schema import Settings, Volume
else:
    # Every worker imports `resources`, and so this package, but reads no settings.
    __getattr__, __dir__ = _lazy.attributes(
        __name__,
        {
            "roving._config.fields": "Rule",
            "roving._config.files": "read_text",
            "roving._config.schema": "Settings Volume",
        },
    )

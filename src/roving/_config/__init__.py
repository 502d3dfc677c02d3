"""Settings: arguments, then `ROVING_<KEY>`, then a file, then defaults."""

from roving._config.files import read_text
from roving._config.schema import Rule, Settings, Volume
from roving._config.sources import load

__all__ = ["Rule", "Settings", "Volume", "load", "read_text"]

"""Settings: arguments, then `ROVING_<KEY>`, then a file, then defaults."""

from roving._settings.files import read_text
from roving._settings.keys import Rule, Settings, Volume
from roving._settings.sources import load

__all__ = ["Rule", "Settings", "Volume", "load", "read_text"]

"""The names by which `rl` reaches the parser of settings."""

from roving._config.parsing import SettingError, parse, parse_struct, refuse_idle

__all__ = ["SettingError", "parse", "parse_struct", "refuse_idle"]

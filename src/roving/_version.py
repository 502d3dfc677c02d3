"""Roving's version, apart from the package's front page so that any module may import it."""

__version__ = "0.1.0"

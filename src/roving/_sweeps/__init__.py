"""Sweeps: many independent runs of one command, which docs/sweeps.md describes."""

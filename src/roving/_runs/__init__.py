"""Runs: submitting and following them, and their folder, which docs/run-folder.md specifies."""

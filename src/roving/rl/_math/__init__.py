"""The mathematics of the algorithms, as pure functions."""

"""Former names, until their importers have switched."""

from functools import partial

from roving.rl import _algorithms

ALGORITHMS = {
    name: partial(lambda name: _algorithms.load(name).Settings(), name)
    for name, entry in _algorithms.ALGORITHMS.items()
    if "learn" not in entry.extras
}

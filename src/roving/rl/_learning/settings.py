"""Former names, until their importers have switched."""

from functools import partial

from roving.rl import _algorithms

LEARNERS = {
    name: partial(lambda name: _algorithms.load(name).Settings(), name)
    for name, entry in _algorithms.ALGORITHMS.items()
    if "learn" in entry.extras
}

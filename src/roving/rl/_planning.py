"""Former names, until their importers have switched."""

from roving.rl._training.configure import configure

make_plan = configure

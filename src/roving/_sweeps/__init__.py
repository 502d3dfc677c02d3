"""Sweeps: many independent runs of one command, one for each of its `points`.

A `sweep` starts the runs and sees them to their end, and `results` ranks them. A `search` and a
`population` are sweeps that take a turn in that loop, so they need nothing of a backend. All of
their state is their `history` and the runs' own folders, so there is no database to lock or move.

A detached sweep goes on through its `backlog` where the engine queues, and by a `handover` to a
controller elsewhere.
"""

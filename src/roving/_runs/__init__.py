"""Runs: submitting and following them, and their folder.

A driver's job must outlive the command that submitted it, so the two have no connection. They share
only the engine and the run folder. For the same reason the engine holds the job's code, which also
lets an evicted driver start again.

`submission` describes a job, `launching` hands it over and records it in the `index`, and `tracker`
follows it to its end. `folder` is the other side: how a training writes its own run folder.
"""

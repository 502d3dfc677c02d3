"""Locks, queues and shared values: objects that live in the process that made them, their maker.

`server` serves them from the maker's I/O thread, and `client` is how any process, the maker too,
holds one and calls it. What needs no answer goes on a `session`. Requests are plain data, so the
I/O thread never unpickles. The objects' state is in `locks`, `queue_state`, `metrics` and
`primitives`, partly in shared `memory`. A `pipe` has no maker, and is served by whichever process
sends one of its ends.
"""

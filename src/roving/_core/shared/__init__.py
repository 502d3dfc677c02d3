"""Locks, queues and shared values: objects that live in the process that made them.

`server` serves them from that process's I/O thread; `reference` is how any process, the maker too,
holds one and calls it. Requests are plain data, so the I/O thread never unpickles.
"""

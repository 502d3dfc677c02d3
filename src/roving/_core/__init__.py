"""A live run: its processes, the streams between them, and the jobs that they run in.

- The process tree: `routing` carries streams between any two processes, on the I/O thread of
  `loop`, and over a `link` between hosts.
- What travels on it: `wire` frames and pickles, `in_flight` references, `large_values`, and calls
  to `shared` objects.
- Starting workers: a `worker_group` either has `spawn` start a child, or places the worker in one
  of its `jobs`. The driver keeps a `worker_handle`; the worker runs `worker_main`, and inherits the
  program's `state`.
- Jobs: each calls the driver's `listener`, fetches the code bundle, and becomes a `supervisor`.
  `file_sync` keeps its copy of the folder up to date, from the `driver_files` and their `journal`.
- From outside: the `control` socket, which also invites machines to join a pool.
"""

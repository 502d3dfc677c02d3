"""A Gymnasium vector environment whose environments run in workers.

A call goes down through these modules: `vector_env` (or `sb3`) batches, `episodes` tracks episodes
and failures, `workers` exchanges messages with the workers, and `worker_main` runs the
environments. `encoding` is the format of those messages, and `arguments` checks the caller's input.
Nothing is imported here, since a worker needs only its own side.
"""

"""The program's state, which a worker inherits as if it had been forked.

A worker is a fresh interpreter, perhaps on another host, so its parent takes a `snapshot` of the
variables of the script and of the `project`'s own modules.

- In the parent: `inheritance` chooses the variables, guided by an `analysis` of the code, and
  `capture` puts them through the `pickler`. What is tied to a process or a host is among the
  `resources`, or is one of the `foreign` objects.
- In the worker: `orders` brings the snapshot. `restore` loads each value when code needs it,
  `imports` gives modules theirs, and `rebuild` makes again what could not travel.
- State that lives elsewhere: the settings of `libraries`, and the handlers of `logs`.
"""

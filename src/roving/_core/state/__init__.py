"""The program's state, which a worker inherits as if it had been forked.

A real fork cannot reach another host, and is unsafe after threads or CUDA. So a worker is a fresh
interpreter, and loads a snapshot of the variables of the script and of the project's own modules.
Those modules are imported and then overwritten, since an import may register things with libraries.
The script is never run, since that is where a program does its work.

Read the modules in this order:

- `snapshot` is the format, and `spawn_data` carries a snapshot to a new worker.
- In the parent, `capture` chooses the variables, and `pickler` pickles each of them.
- In the worker, `restore` loads each value when code needs it, `imports` gives each module its
  values as it is imported, and `rebuild` makes again what could not be pickled.
- `project` tells the user's code from libraries, and `analysis` reads that code.
- The rest handle special values: `objects` (what pickle would copy in part), `resources` and
  `reducers` (what is tied to a process or a host), `libraries` (their settings), `logs` and
  `databases`.
"""

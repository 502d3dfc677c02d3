"""The programs that run inside a job, before Roving is there or where it never will be.

They use the standard library alone and run on Python 3.8, since the image is the user's choice.
`_bundle.programs` builds the first four into scripts that need nothing else:

- `bootstrap` starts a workers' job, and hands over to the supervisor or to `replica_agent`.
- `job_runner` starts a driver's job: it runs the user's command as a `RunnerSpec` says.
- `exec_helper` runs inside a job for a caller outside it, to copy files or follow a log.
- `host_helper` does on a plain host what a cluster's engine would do.
- `installer` installs a project's packages. It is one file, which is copied as it is.

The other modules serve these. `changes` keeps a run's files for a fetch. `file_sender` sends a
worker's over the link, and `file_sync` stores the driver's, by the protocol in `transfer`. On a
shared disk, `shared_disk` keeps later edits from reaching a job, with `frozen`, `workspace` and
their helpers.
"""

"""Jobs with roles: groups of replicas that start together and know each other's addresses.

`reading` turns a `roles_file`, a `kubeflow` job or a `trainjob` into the group that `spec` defines.
All three walk a file as `fields`, and check it against a `target`. The last two share `manifest`,
`pod_fields` and `pod_role`. `submission` then launches a run whose command is the `controller`,
which has a `replica` handle on each of the group's jobs.
"""

"""Jobs with roles: groups of replicas that start together and know each other's addresses.

`reading` turns a `roles_file`, a `kubeflow` manifest or a `trainjob` into the group that `spec`
defines, with the help of `fields`, `pod_fields`, `pod_role` and `target`. `submission` then
launches a run whose command is the `controller`, which has a `replica` handle on each of the
group's jobs.
"""

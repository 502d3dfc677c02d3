"""Submitting a group: one driver's job runs its controller, which starts the replicas."""

import json
import math
import shlex
from collections.abc import Mapping
from typing import Any

import msgspec

from roving import backends
from roving._config.fields import values_of
from roving._config.resources import Resources
from roving._config.schema import DRIVER_KEYS
from roving._errors import RovingError, UsageError
from roving._groups import spec
from roving._groups.spec import Group, Role
from roving._messages import inform, notice
from roving._runs import lookup, targets
from roving._runs.submission import Submission, stem_of
from roving.backends import Backend, RunnerSpec

_CONTROLLER = "roving._groups.controller"
_MEGABYTES_UNLESS_TOLD = 1024


class GroupSubmission(Submission):
    """A group's submission.

    The controller has a small image of its own, since a replica's need not be able to run it.
    """

    def __init__(self, group: Group, options: Mapping[str, Any]) -> None:
        self._group, self._options = group, dict(options)
        on, first = self._options.pop("on", None), group.roles[0]
        super().__init__(on, self._options, stem_of(first.command))
        self._shown_command = first.command
        self._role_backends = {role.name: self._backend_of(role) for role in group.roles}
        for role in group.roles:
            self._role_backends[role.name].check_resources(self._needs(role))
        self.change_settings(**self._size_of_job())
        if self.settings.nodes > 1:
            self._lift_settings_to_allocation()

    def _choose_targets(self, given: dict[str, Any]) -> targets.Targets:
        return targets.Targets(given, image="")

    @classmethod
    def ready(cls, group: Group, options: Mapping[str, Any]) -> "GroupSubmission":
        """Make a submission and build every image, so that nothing is left to refuse."""
        submission = cls(group, options)
        submission._prepare_roles()
        try:
            prepared = submission.backend.prepare(submission.extras, for_project=False)
            submission.targets.driver = prepared
        except RovingError as error:
            target = submission.settings.target
            notice(
                f"The group's controller cannot run on {target}, so it runs on this machine, and "
                f"the group ends if this machine sleeps. {error}"
            )
            options = {"workers_on": target, "name": submission.name, **options, "on": "local"}
            (submission := cls(group, options))._prepare_roles()
        if submission.settings.dry_run:
            submission._describe_roles()
        return submission

    def command_and_files(self) -> tuple[list[str], dict[str, bytes]]:
        """Return the controller's command, and the file that describes the group to it."""
        settings = {name: self._for_controller(each) for name, each in self._role_backends.items()}
        whole = spec.GroupPlan(self.name, self._group, settings, self.settings.signal)
        return self.python(_CONTROLLER), {spec.FILE: msgspec.json.encode(whole)}

    def _runner_spec(self, command: list[str]) -> RunnerSpec:
        # The controller passes the signal on, since replicas may be beyond the job runner's reach.
        return {**super()._runner_spec(command), "signal": ""}

    def _users_commands(self, command: list[str]) -> list[list[str]]:
        return [list(role.command) for role in self._group.roles]

    def _backend_of(self, role: Role) -> Backend:
        workers = self.targets.workers.settings
        given = lookup.arguments(workers.target, self._options | role.settings)
        given |= {"image": role.image} if role.image else {}
        if "volume" in role.settings:
            given["volume"] = [*workers.volume, *role.settings["volume"]]
        return backends.create(*targets.load(given))

    def _prepare_roles(self) -> None:
        prepared: dict[str, Backend] = {}
        self._refuse_before_up()
        if self.settings.up and not self.settings.dry_run:
            self.targets.up(self.targets.workers)
        for role in self._group.roles:
            backend = self._role_backends[role.name]
            if (key := repr(backend.settings)) not in prepared:
                with self.targets.down_on_error():
                    prepared[key] = backend.prepare(())
            self._role_backends[role.name] = backend = prepared[key]
            self._roles[role.name] = backend.settings

    def _describe_roles(self) -> None:
        for role in self._group.roles:
            facts = str(self._needs(role)), self._roles[role.name].image, shlex.join(role.command)
            inform(f"{role.replicas} x {role.name}: {'; '.join(filter(None, facts))}")
            for key, value in role.settings.items():
                inform(f"  {key}: {json.dumps(value)}")

    def _lift_settings_to_allocation(self) -> None:
        """Give the allocation the options that the roles name, and cannot have for themselves."""
        bound: dict[str, list[Role]] = {}
        for role in self._group.roles:
            for key in self.drivers.allocation_options(self._needs(role)):
                bound.setdefault(key, []).append(role)
        for key, roles in bound.items():
            if not any(key in role.settings for role in roles):
                continue
            values = {getattr(self._role_backends[r.name].settings.options, key) for r in roles}
            if len(values) > 1:
                raise UsageError(
                    f"The roles differ in {key}, but --nodes makes one allocation for them all. "
                    "Give them the same, or leave --nodes out."
                )
            options = self.backend.Options(**values_of(self.settings.options) | {key: values.pop()})
            self.change_settings(options=options)

    def prepare(self, command: list[str], files: Mapping[str, bytes] = {}) -> None:
        """Pack the code. `ready` has prepared the backends already, since the plan names images."""
        self._pack(command, files)

    def _for_controller(self, backend: Backend) -> dict[str, Any]:
        values = self.targets.as_seen_by_driver(backend)
        values["env"] = list(self.settings.variables())  # The controller has the values.
        # Even on this machine a replica is a job, so that a laptop rehearses the real thing.
        values["supervised"] = True
        return {k: v for k, v in values.items() if k not in DRIVER_KEYS}

    def _needs(self, role: Role) -> Resources:
        defaults = self._role_backends[role.name].settings.worker_resources
        return Resources(role.cpu, role.gpu, role.memory).or_else(defaults)

    def _size_of_job(self) -> dict[str, Any]:
        """Size the controller's job. In an allocation, each node can hold the largest replicas."""
        needs = [self._needs(role) for role in self._group.roles for _ in range(role.replicas)]
        each_node = math.ceil(len(needs) / self.settings.nodes) if self.settings.nodes > 1 else 0
        memory = _MEGABYTES_UNLESS_TOLD if any(need.memory for need in needs) else 0
        amounts = {
            "cpu": [math.ceil(need.cpu or 1) for need in needs],
            "gpu": [math.ceil(need.gpu or 0) for need in needs],
            "memory": [need.memory or memory for need in needs],
        }
        return {key: sum(sorted(each, reverse=True)[:each_node]) for key, each in amounts.items()}

"""Checking a group against its target, and assembling it from its roles.

Both a roles file and a Kubeflow manifest are read through `Target`, and end in `assemble`.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple, get_args

from msgspec.structs import replace

from roving import _init, backends
from roving._bundle.images import Entrypoint
from roving._config import Rule, Settings
from roving._config.fields import PerRole, fields_of, marker_of
from roving._config.sources import types_of
from roving._errors import RovingError, UsageError
from roving._groups.fields import FileField, nearest
from roving._groups.spec import CHIEFS, HELPERS, MOST_REPLICAS, Group, Restart, Role
from roving._runs.files import safe_name
from roving.backends import Backend

SET_BY_ROVING = frozenset(
    {"TF_CONFIG", "JAX_COORDINATOR_ADDRESS"}
    | {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
    | {"PET_MASTER_ADDR", "PET_MASTER_PORT", "PET_NNODES", "PET_NODE_RANK"}
)
OF_A_ROLE = "cpu", "gpu", "memory", "image"
"""As launch options, these are the default of each role."""

DEFAULT_RESTARTS = 3
Whole = Annotated[int, Rule("a whole number, 0 or more", above=-1)]

_CHOOSERS = "on", "backend"
_CHOOSER_OF_REPLICAS = "workers_on"


class Target:
    """The backend that is to run a group's replicas, and the launch options that hold on it.

    Options that are `given` win over those `from_file`. Mistakes are noted on their fields.
    """

    def __init__(self, from_file: Mapping[str, FileField], given: Mapping[str, FileField]) -> None:
        layers, self._is_known = (given, from_file), True
        backend = self._backend_by(_first(layers, *_CHOOSERS), "")
        self.options: dict[str, Any] = {"on": backend.settings.target}
        if (chooser := _first(layers, _CHOOSER_OF_REPLICAS)) or backend.settings.workers_on:
            backend = self._backend_by(chooser, backend.settings.workers_on)
        self._learn(backend)
        self.given: dict[str, Any] = {}
        self._defaults: dict[str, Any] = {}
        self._unused = {key: given[key] for key in (*OF_A_ROLE, "command") if key in given}
        self._entrypoints: dict[str, Entrypoint | RovingError] = {}
        for key, field in from_file.items():
            if (value := self._read(key, field)) is not None and self._can_honour(key, field):
                self.options[key] = value
        for key, field in given.items():
            if (value := self._read(key, field)) is not None:
                self.given[key] = value
        if "image" in self.given and not self.takes_images:
            given["image"].wrong(f"cannot be set on {self.name}: {self.drivers.refuses['image']}.")
        variables = (*self.options.get("env", ()), *self.given.get("env", ()))
        self.options |= self.given | ({"env": _each_once(variables)} if variables else {})
        self._defaults = {key: self.options.pop(key) for key in OF_A_ROLE if key in self.options}
        if name := self.options.get("name"):
            self._check_name(name, given.get("name") or from_file["name"])

    def _backend_by(self, chooser: FileField | None, otherwise: str) -> Backend:
        name = chooser.text() if chooser else otherwise
        try:
            return backends.create(
                *_init.load(_init.arguments | ({"backend": name} if name else {}))
            )
        except UsageError as error:
            if not chooser:
                raise
            chooser.wrong(f"cannot be used: {error}")
            self._is_known = False
            return backends.create(Settings())

    def _learn(self, backend: Backend) -> None:
        """Note what the replicas' backend can do."""
        self.backend, self._settings, self.drivers = backend, backend.settings, backend.drivers
        self.name = self._settings.target
        self.own_keys = tuple(fields_of(backend.Options))
        others = backends.option_types(self._settings.backend).values()
        self.types = types_of(*others, backend.Options)
        self.role_keys = _role_keys(Settings, *others, backend.Options)
        """The settings that a role may give for itself, on this backend or another."""
        self.takes_images = "image" not in self.drivers.refuses
        self.has_pods = "pod_template" in self.own_keys
        self.reserves_for_images = self.takes_images and backend.counts_cpus
        """Whether a scheduler reserves what a container asks for, and holds it to its memory."""

    def _read(self, key: str, field: FileField) -> Any:
        if key not in self.types or key in _CHOOSERS:
            return None
        if key.removeprefix("worker_") in OF_A_ROLE and key not in OF_A_ROLE:
            field.wrong(
                f"is for a pool's workers. For replicas, give {key.removeprefix('worker_')}."
            )
        value = field.setting(self.types[key])
        if key == "env" and value:
            return tuple(v for v in value if self.may_set(v.partition("=")[0], field)) or None
        return value

    def _can_honour(self, key: str, field: FileField) -> bool:
        if key in self.drivers.refuses:
            self.cannot_honour(field, self.drivers.refuses[key])
        elif key not in (*Settings._fields, *self.own_keys):
            self.cannot_honour(field, "it is another backend's setting")
        else:
            return True
        return False

    def _check_name(self, name: str, field: FileField) -> None:
        if (valid := self.drivers.valid_name(safe_name(name))) != name:
            field.wrong(f"is {name!r}, but on {self.name}, {self.drivers.name_rule}: {valid!r}.")

    def cannot_honour(self, field: FileField, reason: str) -> None:
        field.note(f"is not honoured on {self.name}: {reason}.")

    def may_set(self, variable: str, field: FileField) -> bool:
        if variable in SET_BY_ROVING:
            field.note(f"sets {variable}, but Roving sets it for each replica, and its value wins.")
        return variable not in SET_BY_ROVING

    @property
    def given_variables(self) -> set[str]:
        """The names of the variables in the launch options, which win over any role's own."""
        items = (*self.given.get("env", ()), *self.given.get("secret", ()))
        return {item.partition("=")[0] for item in items}

    def own_setting(self, key: str) -> Any:
        """Return one of the backend's options, as the run will have it."""
        return self.options.get(key, getattr(self._settings.options, key, ""))

    def default(self, key: str) -> Any:
        """Return the launch option that a role takes if it does not have its own."""
        self._unused.pop(key, None)
        return self._defaults.get(key)

    def note_unused_defaults(self) -> None:
        for field in self._unused.values():
            field.note("has no effect, since every role has its own.")

    def setting_of_role(self, key: str, field: FileField) -> Any:
        """Read a role's setting. Returns None if it is wrong, or does not hold on this target."""
        value = field.setting(self.types[key])
        return value if value is not None and self._can_honour(key, field) else None

    def entrypoint_of(
        self, image: str, field: FileField, has_arguments: bool = False
    ) -> Entrypoint:
        """Find what to run for a field that has no command. After a mistake it is empty."""
        image = image or self._settings.image
        if not self.takes_images:
            lack = f", and {self.name} runs no image" if field["image"] else ""
        elif not image:
            lack = ""
        elif isinstance(answer := self._look_up(image), RovingError):
            lack = f", and that of {image} is not known: {answer}"
        elif answer.program or answer.default_arguments or has_arguments:
            return answer
        else:
            lack = f", and nor has {image}"
        if self._is_known:
            field.wrong(f"has no command{lack}. Add `command`, or give one after `--`.")
        return Entrypoint([], [], "")

    def _look_up(self, image: str) -> Entrypoint | RovingError:
        if image not in self._entrypoints:
            own = {key: self.own_setting(key) for key in self.own_keys}
            backend = self.backend.replace(options=self.backend.Options(**own))
            try:
                self._entrypoints[image] = backend.entrypoint_of(image)
            except RovingError as error:
                self._entrypoints[image] = error
        return self._entrypoints[image]


def _role_keys(*tables: Any) -> tuple[str, ...]:
    fields = (item for table in tables for item in fields_of(table).items())
    return tuple({key: None for key, field in fields if marker_of(field.type, PerRole)})


def _first(layers: Iterable[Mapping[str, FileField]], *keys: str) -> FileField | None:
    return next((layer[key] for layer in layers for key in keys if key in layer), None)


def _each_once(assignments: tuple[str, ...]) -> tuple[str, ...]:
    return tuple({item.partition("=")[0]: item for item in assignments}.values())


class Draft(NamedTuple):
    """A role as its file gave it, before the group's defaults are filled in."""

    role: Role
    field: FileField
    restart: Restart | None
    """None if the role leaves it to the group."""


def replicas_of(role: FileField) -> int:
    count: int | None = (field := role["replicas"]).setting(Whole)
    if count and count > MOST_REPLICAS:
        field.must_be(f"at most {MOST_REPLICAS}")
    elif count and count > 1 and role.key.lower() in CHIEFS:
        field.must_be("1, since a group has one chief", "Make the others workers.")
    return 1 if count is None or field.is_wrong else count


def restart_of(field: FileField | None) -> Restart | None:
    if not field:
        return None
    rules: dict[str, Restart] = {rule.replace("-", ""): rule for rule in get_args(Restart)}
    if rule := rules.get(re.sub("[-_ ]", "", field.text().lower())):
        return rule
    field.choice(get_args(Restart))
    return None


def assemble(
    drafts: list[Draft], roles: FileField, rules: Mapping[str, FileField], target: Target
) -> Group:
    """Make a group of its roles. `rules` may have `restart`, `restarts` and `succeeds_with`."""
    _check_names(drafts)
    kept = sorted((draft for draft in drafts if draft.role.replicas), key=_rank)
    total = sum(draft.role.replicas for draft in kept)
    if not total:
        roles.wrong("has nothing to run. It needs a role with 1 replica or more.")
    elif total > MOST_REPLICAS:
        roles.wrong(f"has {total} replicas in all, but a group has at most {MOST_REPLICAS}.")
    limit = rules["restarts"].setting(Whole) if "restarts" in rules else None
    rule = restart_of(rules.get("restart")) or ("on-failure" if limit else "never")
    ranked = [_completed(draft, rule, target) for draft in kept]
    if all(role.restart == "never" for role in ranked):
        if limit:
            rules["restarts"].note("has no effect, since no role's rule lets it restart.")
        limit = 0
    deciders = _deciders(ranked, rules.get("succeeds_with"), roles) if not roles.is_wrong else []
    return Group(ranked, deciders, DEFAULT_RESTARTS if limit is None else limit)


def _rank(draft: Draft) -> tuple[bool, ...]:
    return draft.role.is_side, draft.role.name in HELPERS, draft.role.name not in CHIEFS


def _check_names(drafts: list[Draft]) -> None:
    seen: dict[str, FileField] = {}
    for role, field, _ in drafts:
        is_chief = role.name in CHIEFS and role.replicas
        if (first := seen.setdefault(CHIEFS[0] if is_chief else role.name, field)) is not field:
            what = "chief" if is_chief else "role of this name"
            field.wrong(f"is a second {what}, after {first.key}. Keep one, or rename it.")


def _completed(draft: Draft, rule: Restart, target: Target) -> Role:
    role = draft.role
    needs: dict[str, Any] = {
        key: target.default(key) for key in ("cpu", "gpu", "memory") if getattr(role, key) is None
    }
    given = target.given_variables
    env = {key: value for key, value in role.env.items() if key not in given}
    return replace(role, restart=draft.restart or rule, env=env, **needs)


def _deciders(ranked: list[Role], stated: FileField | None, roles: FileField) -> list[str]:
    """Name the replicas whose success is the group's."""
    if not stated:
        if ranked[0].name in CHIEFS:
            return ranked[0].replica_names
        working = [role for role in ranked if not (role.is_side or role.name in HELPERS)]
        names = [name for role in working for name in role.replica_names]
        if not names:
            roles.wrong("has only roles that wait for others, so it would never end. Add a worker.")
        return names
    known = {name: [name] for role in ranked for name in role.replica_names}
    known |= {role.name: role.replica_names for role in ranked}
    names = []
    for item in stated.items() if isinstance(stated.value, list | tuple) else [stated]:
        if (name := item.text().lower()) not in known:
            item.must_be("a role or a replica that runs", nearest(name, known))
        names += known.get(name, [])
    if not stated.value:
        stated.must_be("a role, a replica, or a list of them")
    return list(dict.fromkeys(names))

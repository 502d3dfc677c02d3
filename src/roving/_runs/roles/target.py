"""What the chosen target can do, and the launch options that hold on it."""

from collections.abc import Iterable, Mapping
from typing import Any

from roving import _backends, _init
from roving._backends.base import Backend
from roving._errors import RovingError, UsageError
from roving._runs.paths import safe_name
from roving._runs.roles.fields import Field
from roving._settings import Settings
from roving._settings.sources import types_of
from roving._shipping.entrypoint import Entrypoint, look_up

SET_BY_ROVING = frozenset(
    {"TF_CONFIG", "JAX_COORDINATOR_ADDRESS"}
    | {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
    | {"PET_MASTER_ADDR", "PET_MASTER_PORT", "PET_NNODES", "PET_NODE_RANK"}
)
OF_A_ROLE = "cpu", "gpu", "memory", "image"
"""As launch options, these are the default of each role."""

_CHOOSERS = "on", "backend"
_CHOOSER_OF_REPLICAS = "workers_on"
_RUNSCRIPT = "/.singularity.d/runscript"


class Target:
    def __init__(self, from_file: Mapping[str, Field], given: Mapping[str, Field]) -> None:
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
            given["image"].wrong(f"cannot be set on {self.name}: {self.launcher.refuses['image']}.")
        variables = (*self.options.get("env", ()), *self.given.get("env", ()))
        self.options |= self.given | ({"env": _each_once(variables)} if variables else {})
        self._defaults = {key: self.options.pop(key) for key in OF_A_ROLE if key in self.options}
        if name := self.options.get("name"):
            self._check_name(name, given.get("name") or from_file["name"])

    def _backend_by(self, chooser: Field | None, otherwise: str) -> Backend:
        name = chooser.text() if chooser else otherwise
        try:
            return _backends.create(
                *_init.load(_init.arguments | ({"backend": name} if name else {}))
            )
        except UsageError as error:
            if not chooser:
                raise
            chooser.wrong(f"cannot be used: {error}")
            self._is_known = False
            return _backends.create(Settings())

    def _learn(self, backend: Backend) -> None:
        """Of the backend that is to run the replicas."""
        self._settings, self.launcher = backend.settings, backend.launcher()
        self.name = self._settings.target
        self.own_keys: tuple[str, ...] = backend.Options._fields
        others = _backends.option_types(self._settings.backend).values()
        self.types = types_of(*others, backend.Options)
        self.takes_images = "image" not in self.launcher.refuses
        self.has_pods = "pod_template" in self.own_keys
        self.has_apptainer = "apptainer" in self.own_keys

    def _read(self, key: str, field: Field) -> Any:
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

    def _can_honour(self, key: str, field: Field) -> bool:
        if key in self.launcher.refuses:
            self.cannot_honour(field, self.launcher.refuses[key])
        elif key not in (*Settings._fields, *self.own_keys):
            self.cannot_honour(field, "it is another backend's setting")
        else:
            return True
        return False

    def _check_name(self, name: str, field: Field) -> None:
        if (valid := self.launcher.valid_name(safe_name(name))) != name:
            field.wrong(f"is {name!r}, but on {self.name}, {self.launcher.name_rule}: {valid!r}.")

    def cannot_honour(self, field: Field, reason: str) -> None:
        field.note(f"is not honoured on {self.name}: {reason}.")

    def may_set(self, variable: str, field: Field) -> bool:
        if variable in SET_BY_ROVING:
            field.note(f"sets {variable}, but Roving sets it for each replica, and its value wins.")
        return variable not in SET_BY_ROVING

    @property
    def given_variables(self) -> set[str]:
        """The names of those that are given, which win over any role's own."""
        items = (*self.given.get("env", ()), *self.given.get("secret", ()))
        return {item.partition("=")[0] for item in items}

    def own_setting(self, key: str) -> Any:
        """One of the backend's, as the run will have it."""
        return self.options.get(key, getattr(self._settings.options, key, ""))

    def default(self, key: str) -> Any:
        """For a role that does not have its own."""
        self._unused.pop(key, None)
        return self._defaults.get(key)

    def note_unused_defaults(self) -> None:
        for field in self._unused.values():
            field.note("has no effect, since every role has its own.")

    def setting_of_role(self, key: str, field: Field) -> Any:
        """None unless it is right, and holds on this target."""
        value = field.setting(self.types[key])
        return value if value is not None and self._can_honour(key, field) else None

    def entrypoint_of(self, image: str, field: Field, has_arguments: bool = False) -> Entrypoint:
        """For a field that has no command. It is empty after a mistake."""
        image = image or self._settings.image
        if not self.takes_images:
            lack = f", and {self.name} runs no image" if field["image"] else ""
        elif not image:
            lack = ""
        elif self.has_apptainer:
            return Entrypoint([_RUNSCRIPT], [], "")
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
            engine, platform = self.own_setting("docker_host"), self.own_setting("platform")
            try:
                self._entrypoints[image] = look_up(image, engine, platform)
            except RovingError as error:
                self._entrypoints[image] = error
        return self._entrypoints[image]


def _first(layers: Iterable[Mapping[str, Field]], *keys: str) -> Field | None:
    return next((layer[key] for layer in layers for key in keys if key in layer), None)


def _each_once(assignments: tuple[str, ...]) -> tuple[str, ...]:
    return tuple({item.partition("=")[0]: item for item in assignments}.values())

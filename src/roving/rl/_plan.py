"""Everything about a training run that can be settled, or refused, before it starts."""

import hashlib
import logging
import os
import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata, resources
from pathlib import Path

import msgspec
import psutil

import roving
from roving._errors import UsageError, unknown
from roving._runs.folder import as_path, folder_for, safe_name
from roving._runs.record import Record
from roving.rl._environment import Environment, EnvSource, resolve
from roving.rl._network import Architecture
from roving.rl._parsing import parse, parse_struct
from roving.rl._policy_files import Rules
from roving.rl._presets import Preset, preset_for
from roving.rl._settings import (
    ALGORITHMS,
    ArsSettings,
    Budget,
    Count,
    EvolutionSettings,
    Saving,
    Seed,
)

notices = logging.getLogger("roving.rl")

# A deterministic policy can go round in circles for ever where there is no time limit.
FALLBACK_EPISODE_STEPS = 10_000

_OPTIONS = ("workers", "seed", "steps", "seconds", "until", "name", "out", "fresh")
# The noise table, the optimizer and a checkpoint, in the driver or a worker.
_BYTES_A_PARAMETER = 40


@dataclass(frozen=True)
class Plan:
    algorithm: str
    environment: Environment
    settings: EvolutionSettings
    saving: Saving
    budget: Budget
    seed: int
    workers: int
    name: str
    path: Path
    fresh: bool

    @property
    def architecture(self) -> Architecture:
        return Architecture(
            observations=self.environment.observations,
            actions=self.environment.actions,
            hidden=self.settings.hidden,
            activation=self.settings.activation,
            bias=self.settings.bias,
            observation_clip=self.settings.observation_clip if self.settings.normalize else None,
        )

    @property
    def episode_limit(self) -> int | None:
        limits = (self.settings.episode_steps, self.environment.time_limit)
        return min(filter(None, limits), default=None)

    @property
    def rules(self) -> Rules:
        return Rules(
            environment=self.environment.name,
            from_function=self.environment.from_function,
            episode_steps=self.episode_limit or FALLBACK_EPISODE_STEPS,
            rebuild_env=self.settings.rebuild_env,
        )

    def record(self) -> Record:
        code = hashlib.sha256(self.environment.source_code.encode())
        for file in sorted(resources.files(__package__).iterdir(), key=lambda file: file.name):
            code.update(file.read_bytes() if file.name.endswith(".py") else b"")
        packages = {"python": platform.python_version(), "roving": roving.__version__}
        for package in ("gymnasium", "mujoco", "numpy"):
            with suppress(metadata.PackageNotFoundError):
                packages[package] = metadata.version(package)
        return Record(
            name=self.name,
            command=sys.orig_argv,
            algorithm=self.algorithm,
            environment=self.environment.name,
            seed=self.seed,
            settings=msgspec.to_builtins(self.settings),
            budget=msgspec.to_builtins(self.budget),
            code_hash=code.hexdigest(),
            packages=packages,
        )


def make_plan(
    algorithm: str,
    env: EnvSource,
    settings: Mapping[str, object],
    *,
    workers: object = None,
    seed: object = 0,
    steps: object = None,
    seconds: object = None,
    until: object = None,
    name: str | None = None,
    out: str | os.PathLike[str] | None = None,
    fresh: bool = False,
) -> Plan:
    """Values may be Python's, or text from a command line."""
    if str(algorithm) not in ALGORITHMS:
        raise unknown("algorithm", str(algorithm), ALGORITHMS)
    _refuse_unknown_settings(algorithm, settings)
    budget = parse_struct(Budget, {"steps": steps, "seconds": seconds, "until": until})
    run_seed: int = parse("seed", seed, Seed)
    environment = resolve(env)
    preset = preset_for(algorithm, environment.task)
    if name is None:
        usual = f"{algorithm}-{environment.name}-seed{run_seed}"
        name = safe_name(usual if out is None else as_path("out", out).absolute().name)
    parsed = _settings(algorithm, preset, settings)
    plan = Plan(
        algorithm=algorithm,
        environment=environment,
        settings=parsed,
        saving=parse_struct(Saving, settings),
        budget=Budget(steps=preset.steps) if budget == Budget() else budget,
        seed=run_seed,
        workers=_worker_count(parse("workers", workers, Count | None), 2 * parsed.directions),
        name=name,
        path=folder_for(name, out),
        fresh=parse("fresh", fresh, bool),
    )
    _refuse_oversized(plan.architecture)
    return plan


def _refuse_unknown_settings(algorithm: str, settings: Mapping[str, object]) -> None:
    known = ALGORITHMS[algorithm].__struct_fields__ + Saving.__struct_fields__
    for key in settings:
        if key in _OPTIONS:
            raise UsageError(f"{key} is an option, not a setting. Use --{key}.")
        if key not in known:
            raise unknown(f"{algorithm} setting", key, known + _OPTIONS)


def _settings(algorithm: str, preset: Preset, given: Mapping[str, object]) -> EvolutionSettings:
    settings = parse_struct(ALGORITHMS[algorithm], {**preset.settings, **given})
    if isinstance(settings, ArsSettings) and settings.best_directions > settings.directions:
        if "best_directions" in given:
            raise UsageError(
                f"best_directions cannot be {settings.best_directions}, since there are only "
                f"{settings.directions} directions. Lower it, or raise directions."
            )
        return msgspec.structs.replace(settings, best_directions=settings.directions)
    return settings


def _worker_count(given: int | None, episodes: int) -> int:
    if given and given > episodes:
        notices.warning(
            f"An iteration has {episodes} episodes, so {given - episodes} of {given} workers will "
            "be idle. Raise directions to use them."
        )
    return given or min(roving.cpu_count(), episodes)


def _refuse_oversized(architecture: Architecture) -> None:
    needed = architecture.parameter_count * _BYTES_A_PARAMETER
    if needed > (memory := psutil.virtual_memory().total):
        raise UsageError(
            f"A policy of {architecture.parameter_count:,} parameters needs about "
            f"{needed // 10**9:,} GB in each process, and this machine has {memory // 10**9} GB. "
            "Give smaller sizes for hidden."
        )

"""Everything about a training run that can be settled, or refused, before it starts."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
import psutil

from roving._errors import UsageError, notice, unknown
from roving._runs import checkpoints
from roving._runs.folder import as_path, folder_for, safe_name
from roving._runs.record import Record
from roving.rl import _sinks
from roving.rl._environment import Environment, EnvSource, resolve
from roving.rl._moments import Moments
from roving.rl._network import Architecture
from roving.rl._parsing import SettingError, parse, parse_struct
from roving.rl._policy_files import Rules
from roving.rl._presets import Preset, preset_for
from roving.rl._provenance import record_of
from roving.rl._randomness import Stream, generator
from roving.rl._settings import (
    ALGORITHMS,
    Budget,
    EvolutionSettings,
    Housekeeping,
    Seed,
    settle,
)
from roving.rl._spaces import BinnedActions, BoxActions, Vector
from roving.rl._workers import worker_count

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
    housekeeping: Housekeeping
    budget: Budget
    seed: int
    workers: int
    name: str
    path: Path
    fresh: bool
    warm_start: tuple[Vector, Moments] | None = None

    @property
    def architecture(self) -> Architecture:
        actions, bins = self.environment.actions, self.settings.action_bins
        if bins and isinstance(actions, BoxActions):
            actions = BinnedActions(actions, bins)
        return Architecture(
            observations=self.environment.observations,
            actions=actions,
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
            env_args=self.settings.env_args,
            wrappers=self.settings.wrappers,
        )

    def initial_parameters(self) -> Vector:
        return self.architecture.initial_parameters(generator(self.seed, Stream.INITIAL_PARAMETERS))

    def record(self) -> Record:
        return record_of(
            self.environment.source_code,
            name=self.name,
            algorithm=self.algorithm,
            environment=self.environment.name,
            seed=self.seed,
            settings=msgspec.to_builtins(self.settings),
            budget=msgspec.to_builtins(self.budget),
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
        raise SettingError("algorithm", str(unknown("algorithm", str(algorithm), ALGORITHMS)))
    _refuse_unknown_settings(algorithm, settings)
    budget = parse_struct(Budget, {"steps": steps, "seconds": seconds, "until": until})
    run_seed: int = parse("seed", seed, Seed)
    asked = parse_struct(ALGORITHMS[algorithm], settings)
    housekeeping = parse_struct(Housekeeping, settings)
    _sinks.require(housekeeping.log_to)
    environment = resolve(env, asked.env_args, asked.wrappers)
    preset = preset_for(algorithm, environment.task)
    defaults = _preset_settings(preset, asked, settings)
    if name is None:
        usual = f"{algorithm}-{environment.name}-seed{run_seed}"
        name = safe_name(usual if out is None else as_path("out", out).absolute().name)
    parsed = parse_struct(ALGORITHMS[algorithm], {**defaults, **settings})
    plan = Plan(
        algorithm=algorithm,
        environment=environment,
        settings=parsed,
        housekeeping=housekeeping,
        budget=Budget(steps=preset.steps) if budget == Budget() else budget,
        seed=run_seed,
        workers=worker_count(workers, 2 * parsed.directions, "episodes"),
        name=name,
        path=folder_for(name, out),
        fresh=parse("fresh", fresh, bool),
    )
    _refuse_oversized(plan.architecture)
    _refuse_conflicts(plan, settings)
    settled = settle(parsed, plan.architecture.parameter_count, settings, defaults)
    return replace(plan, settings=settled, warm_start=_warm_start(plan))


def _preset_settings(
    preset: Preset, asked: EvolutionSettings, given: Mapping[str, object]
) -> Mapping[str, object]:
    if not parse("preset", given.get("preset", True), bool):
        return {}
    if "survival_bonus" in given or not (bonus := preset.settings.get("survival_bonus")):
        return preset.settings
    # Taking off more than the environment pays would teach the policy to end its episodes.
    bonus = asked.env_args.get("healthy_reward", bonus)
    if asked.wrappers and bonus:
        notice(
            f"The preset takes {bonus} off each step's reward when it compares directions. If your "
            "wrappers change the reward, set survival_bonus to what a step now earns for surviving."
        )
    return {**preset.settings, "survival_bonus": bonus}


def _refuse_unknown_settings(algorithm: str, settings: Mapping[str, object]) -> None:
    known = (*ALGORITHMS[algorithm].__struct_fields__, *Housekeeping.__struct_fields__, "preset")
    for key in settings:
        if key in _OPTIONS:
            raise SettingError(key, f"{key} is an option, not a setting. Use --{key}.")
        if key not in known:
            raise SettingError(key, str(unknown(f"{algorithm} setting", key, known + _OPTIONS)))


def _refuse_conflicts(plan: Plan, given: Mapping[str, object]) -> None:
    settings, name, actions = plan.settings, plan.environment.name, plan.environment.actions
    for key in ("action_bins", "action_noise_std"):
        if getattr(settings, key) and not isinstance(actions, BoxActions):
            raise SettingError(key, f"{key} needs actions in a Box, which {name} does not have.")
    if settings.action_bins and isinstance(actions, BoxActions):
        if len(settings.action_bins) < 2:
            raise SettingError("action_bins", "action_bins needs two or more values, as in -1,0,1.")
        if max(map(abs, actions.low + actions.high)) > 1e38:
            raise SettingError("action_bins", f"action_bins needs bounds, which {name} lacks.")
    if plan.budget.until is not None and settings.eval_every is None:
        raise SettingError("until", "until looks at evaluations, so eval_every cannot be none.")
    by_signs = getattr(settings, "shaping", "centered_rank") != "centered_rank"
    if by_signs and settings.survival_bonus and "survival_bonus" in given:
        raise SettingError(
            "survival_bonus", "survival_bonus has no effect when shaping counts signs. Drop it."
        )


def _warm_start(plan: Plan) -> tuple[Vector, Moments] | None:
    """A run that resumes has no more need of the file, which may be gone."""
    if plan.settings.init_from is None or (checkpoints.paths(plan.path) and not plan.fresh):
        return None
    from roving.rl._warm_start import starting_point

    initial = plan.initial_parameters()
    try:
        parameters, moments = starting_point(plan.settings.init_from, plan.architecture, initial)
    except UsageError as error:
        raise SettingError("init_from", str(error)) from None
    std = np.sqrt(moments.squared_deviations / moments.samples)
    if (least := std[std > 0].min(initial=np.inf)) < 0.999 * plan.settings.observation_min_std:
        notice(
            f"The policy in {plan.settings.init_from} will act differently here. To keep it as it "
            f"was trained, set observation_min_std={least:.3g}."
        )
    return parameters, moments


def _refuse_oversized(architecture: Architecture) -> None:
    needed = architecture.parameter_count * _BYTES_A_PARAMETER
    if needed > (memory := psutil.virtual_memory().total):
        raise UsageError(
            f"A policy of {architecture.parameter_count:,} parameters needs about "
            f"{needed // 10**9:,} GB in each process, and this machine has {memory // 10**9} GB. "
            "Give smaller sizes for hidden."
        )

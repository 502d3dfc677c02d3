"""Turn the user's arguments into a `RunConfig`: the algorithm, environment and settings.

A setting comes from the user, or else from the task's preset, or else from the algorithm's default.
"""

import inspect
import os
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from roving import UsageError
from roving.rl import _algorithms
from roving.rl._collect.workers import split_range
from roving.rl._envs.environment import Environment, EnvSource, resolve
from roving.rl._extra import require_extra
from roving.rl._policy.own_network import name_of
from roving.rl._policy.spaces import unmasked
from roving.rl._settings import Budget, Given, Seed
from roving.rl._training.algorithm import Algorithm, RunConfig
from roving.runs import as_path, folder_for, safe_name
from roving.settings import SettingError, parse, parse_struct, unknown

_OPTIONS = ("workers", "seed", "steps", "seconds", "until", "name", "out", "fresh")

# What users of RLlib, Stable-Baselines3 and CleanRL type, where it is too unlike ours to guess.
_NAMES_ELSEWHERE = {
    "lr": ("learning_rate", "step_size"),
    **dict.fromkeys(("ent_coef", "entropy_coeff"), ("entropy_weight",)),
    **dict.fromkeys(("vf_coef", "vf_loss_coeff"), ("value_weight",)),
    **dict.fromkeys(("clip_coef", "clip_param", "clip_range"), ("clip",)),
    **dict.fromkeys(("fcnet_hiddens", "net_arch"), ("hidden",)),
    **dict.fromkeys(("grad_clip", "max_grad_norm"), ("max_gradient_norm",)),
}


def configure(
    algorithm: str | type[Algorithm[Any, Any]],
    env: EnvSource | Environment,
    settings: Given,
    *,
    workers: object = None,
    seed: object = 0,
    steps: object = None,
    seconds: object = None,
    until: object = None,
    name: str | None = None,
    out: str | os.PathLike[str] | None = None,
    fresh: bool = False,
    trains_here: bool = True,
) -> RunConfig:
    """Check and complete the arguments of `rl.train`. Values may be text from a command line."""
    algorithm, algorithm_class = find_algorithm(algorithm)
    _refuse_unknown_settings(algorithm, algorithm_class, settings)
    budget = parse_struct(Budget, {"steps": steps, "seconds": seconds, "until": until})
    run_seed: int = parse("seed", seed, Seed)
    options = parse_struct(algorithm_class.Options, settings)
    for sink in options.log_to:  # It has the name of its package, and of its extra.
        require_extra(sink, sink)

    has_preset = parse("preset", settings.get("preset", True), bool)
    plain = dict(
        algorithm_class.with_environment_defaults(env, settings) if has_preset else settings
    )
    if plain.get("network") is not None:
        plain["network"] = name_of(plain["network"])
    asked = parse_struct(algorithm_class.Settings, plain)
    if not isinstance(env, Environment):
        env = resolve(env, asked.env_args, asked.wrappers)
    if not asked.action_masks:
        env = replace(env, observations=unmasked(env.observations))
    preset = algorithm_class.preset_for(env)
    defaults = algorithm_class.adapt_preset(preset.settings, asked, settings) if has_preset else {}
    parsed = parse_struct(algorithm_class.Settings, {**defaults, **plain})
    if budget.until is not None and parsed.eval_every is None:
        raise SettingError("until", "until looks at evaluations, so eval_every cannot be none.")

    if name is None:
        usual = f"{algorithm.rpartition(':')[2]}-{env.name}-seed{run_seed}"
        name = safe_name(usual if out is None else as_path("out", out).absolute().name)
    min_workers, workers = split_range(workers)
    if workers is None and not trains_here:
        workers = 1  # The default depends on the machines that train, so they decide it.
    config = RunConfig(
        algorithm=algorithm,
        algorithm_class=algorithm_class,
        environment=env,
        settings=parsed,
        options=options,
        budget=Budget(steps=preset.steps) if budget == Budget() else budget,
        seed=run_seed,
        workers=algorithm_class.choose_workers(workers, parsed),
        name=name,
        path=folder_for(name, out),
        fresh=parse("fresh", fresh, bool),
        trains_here=trains_here,
        min_workers=min_workers,
    )
    return config.with_scaled_actions().build().resolve(settings, defaults)


def find_algorithm(given: object) -> tuple[str, type[Algorithm[Any, Any]]]:
    """The name and the class of an algorithm that is given as either."""
    if isinstance(given, type) and issubclass(given, Algorithm):
        name, found = f"{given.__module__}:{given.__qualname__}", given
    else:
        try:
            name, found = str(given), _algorithms.load(str(given))
        except UsageError as error:
            raise SettingError("algorithm", str(error)) from error.__cause__
    if inspect.isabstract(found):
        missing = ", ".join(sorted(found.__abstractmethods__))
        raise SettingError("algorithm", f"The algorithm {name} must define {missing}.")
    return name, found


def _refuse_unknown_settings(
    algorithm: str, algorithm_class: type[Algorithm[Any, Any]], settings: Given
) -> None:
    structs = algorithm_class.Settings, algorithm_class.Options
    known = (*(key for struct in structs for key in struct.__struct_fields__), "preset")
    for key in settings:
        if key in _OPTIONS:
            raise SettingError(key, f"{key} is an option, not a setting. Use --{key}.")
        if key not in known:
            kind = f"{algorithm} setting"
            if ours := [name for name in _NAMES_ELSEWHERE.get(key, ()) if name in known]:
                raise SettingError(key, f"Unknown {kind} {key!r}. Did you mean {ours[0]!r}?")
            choices = *known, *get_close_matches(key, _OPTIONS)
            raise SettingError(key, str(unknown(kind, key, choices)))

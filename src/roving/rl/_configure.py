"""Turn the user's arguments into a `RunConfig`: the algorithm, environment and settings.

A setting comes from the user, or else from the task's preset, or else from the algorithm's default.
"""

import inspect
import os
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import Any

import msgspec

from roving import UsageError
from roving.rl import _algorithms, _elsewhere
from roving.rl._algorithms import policy_map
from roving.rl._algorithms.fused import for_simulator
from roving.rl._collect.workers import split_range
from roving.rl._envs.environment import Environment, EnvSource
from roving.rl._envs.pettingzoo_rules import resolve_any
from roving.rl._extra import require_extra
from roving.rl._policy.own_network import name_of
from roving.rl._settings import AlgorithmSettings, Budget, Given, Seed, about_setting
from roving.rl._training import resuming
from roving.rl._training.algorithm import Algorithm, RunConfig
from roving.rl._training.functions import EXTRA_LOSS, Function, scheduled, take_functions
from roving.runs import as_path, checkpoint_paths, folder_for, safe_name
from roving.settings import SettingError, parse, parse_struct, unknown

_OPTIONS = ("workers", "seed", "steps", "seconds", "until", "name", "out", "fresh")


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
    has_actors: bool = True,
) -> RunConfig:
    """Check and complete the arguments of `rl.train`. Values may be text from a command line.

    `has_actors` is False if the steps come from a server's clients.
    """
    algorithm, algorithm_class = find_algorithm(algorithm)
    _elsewhere.refuse_policy_as_environment(env)
    _refuse_unknown_settings(algorithm, algorithm_class, settings)
    budget = parse_struct(Budget, {"steps": steps, "seconds": seconds, "until": until})
    run_seed: int = parse("seed", seed, Seed)
    options = parse_struct(algorithm_class.Options, settings)
    for sink in options.log_to:  # It has the name of its package, and of its extra.
        require_extra(sink, sink)

    has_preset = parse("preset", settings.get("preset", True), bool)
    is_fresh: bool = parse("fresh", fresh, bool)
    own = algorithm_class.with_environment_defaults(env, settings) if has_preset else settings
    asked, _ = _parse(algorithm_class, own)
    build = partial(_environment, env, built={})
    if name is None and out is not None:
        name = safe_name(as_path("out", out).absolute().name)
    elif name is None:
        name = safe_name(f"{algorithm.rpartition(':')[2]}-{build(asked).name}-seed{run_seed}")
    path = folder_for(name, out)

    earlier = None if is_fresh else resuming.of_own_folder(path, algorithm, has_preset)
    if asked.resume_from and (is_fresh or not checkpoint_paths(path)):
        earlier = resuming.of_other_run(asked.resume_from, path, algorithm, settings)
    continues = earlier.checkpoint if earlier else None
    # What an earlier run kept beats what the environment is usually built with today.
    chosen = {**own, **earlier.settings, **{key: own[key] for key in settings}} if earlier else own
    env = build(_parse(algorithm_class, chosen)[0] if earlier else asked)
    if has_actors:
        algorithm_class = for_simulator(algorithm_class, env, workers)
    elif env.agents:
        raise SettingError(
            "env", f"{env.name} has several agents, and a server's clients are each one agent."
        )

    preset = algorithm_class.preset_for(env)
    todays: Given = {}
    if has_preset and not continues:
        todays = algorithm_class.adapt_preset(preset.settings, asked, settings)
    defaults = earlier.in_place_of(todays) if earlier else todays
    parsed, functions = _parse(algorithm_class, {**defaults, **chosen})
    if budget.until is not None and parsed.eval_every is None:
        raise SettingError("until", "until looks at evaluations, so eval_every cannot be none.")

    if env.agents and (policies := getattr(parsed, policy_map.KEY, None)):
        found = policy_map.read_map(policies, env.agents, env.name)
        env = env.seen_by(found.first_agent(found.learnt[0]))  # A checkpoint has that policy first.

    given = [key for key in settings if key in algorithm_class.Settings.__struct_fields__]
    given += [key for key in Budget.__struct_fields__ if getattr(budget, key) is not None]
    first_steps = earlier.first_steps if earlier else 0
    if budget == Budget():
        budget = (earlier and earlier.budget) or Budget(steps=first_steps + preset.steps)
    min_workers, workers = split_range(workers)
    if workers is None and not trains_here:
        workers = 1  # The default depends on the machines that train, so they decide it.
    config = RunConfig(
        algorithm=algorithm,
        algorithm_class=algorithm_class,
        environment=env,
        settings=parsed,
        options=options,
        budget=budget,
        seed=run_seed,
        workers=algorithm_class.choose_workers(workers, parsed),
        name=name,
        path=path,
        fresh=is_fresh,
        trains_here=trains_here,
        min_workers=min_workers,
        functions=functions,
        given=given if has_preset else [*given, resuming.NO_PRESET],
        continues=continues,
        first_steps=first_steps,
    )
    if continues:
        resuming.refuse_other_environment(config)
    config = config.with_scaled_actions()
    resolved = config.build().resolve(settings, defaults)
    if continues:
        resuming.refuse_other_settings(resolved)
    elif earlier and not asked.resume_from:
        with suppress(UsageError):
            anew = replace(config, settings=_parse(algorithm_class, {**todays, **own})[0])
            resuming.tell_of_kept(earlier, resolved, anew.build().resolve(settings, todays))
    return resolved


def _parse(
    algorithm_class: type[Algorithm[Any, Any]], given: Given
) -> tuple[AlgorithmSettings, dict[str, Function]]:
    """Read an algorithm's settings. Those that are functions come back beside them."""
    struct = algorithm_class.Settings
    plain, functions = take_functions(struct, algorithm_class.adjustable, given)
    if plain.get("network") is not None:
        plain["network"] = name_of(plain["network"])
    if policy_map.KEY in plain:
        plain[policy_map.KEY] = policy_map.as_labels(plain[policy_map.KEY])
    if loss := functions.get(EXTRA_LOSS):
        plain[EXTRA_LOSS] = loss.label
    first_values = scheduled(struct, functions, steps=0)
    return msgspec.structs.replace(parse_struct(struct, plain), **first_values), functions


def _environment(
    source: EnvSource | Environment, settings: AlgorithmSettings, built: dict[str, Environment]
) -> Environment:
    """Describe the environment. `built` keeps those that have been, since building may be slow."""
    if not isinstance(source, Environment):
        if (key := repr((settings.env_args, settings.wrappers))) not in built:
            built[key] = resolve_any(source, settings.env_args, settings.wrappers)
        source = built[key]
    if source.agents:  # Those of one agent are fitted later, since a worker takes their sample.
        agents = source.agents.fitted(settings.observation_min_std if settings.normalize else None)
        source = replace(source, agents=agents).seen_by(0)
    return source if settings.action_masks else source.without_masks()


def find_algorithm(given: object) -> tuple[str, type[Algorithm[Any, Any]]]:
    """The name and the class of an algorithm that is given as either."""
    if isinstance(given, type) and issubclass(given, Algorithm):
        name, found = f"{given.__module__}:{given.__qualname__}", given
    else:
        with about_setting("algorithm"):
            _elsewhere.refuse_algorithm(given)
            name, found = str(given), _algorithms.load(str(given))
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
            if advice := _elsewhere.advice_on_setting(key, known):
                raise SettingError(key, f"Unknown {kind} {key!r}. {advice}")
            choices = *known, *get_close_matches(key, _OPTIONS)
            raise SettingError(key, str(unknown(kind, key, choices)))

"""From what the user asked for, to a plan."""

import os
from difflib import get_close_matches
from typing import Any

from roving._errors import require_extra, unknown
from roving._runs.files import as_path, folder_for, safe_name
from roving.rl._envs.environment import Environment, EnvSource, resolve
from roving.rl._evolution.plan import EvolutionPlan
from roving.rl._learning.plan import LearningPlan
from roving.rl._parsing import SettingError, parse, parse_struct
from roving.rl._policy.own_network import name_of
from roving.rl._settings import Budget, Seed
from roving.rl._training.plan import Given, Plan

FAMILIES: dict[str, type[Plan]] = {
    algorithm: family for family in (EvolutionPlan, LearningPlan) for algorithm in family.ALGORITHMS
}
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


def make_plan(
    algorithm: str,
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
) -> Plan:
    """Values may be Python's, or text from a command line."""
    if not (family := FAMILIES.get(str(algorithm))):
        raise SettingError("algorithm", str(unknown("algorithm", str(algorithm), FAMILIES)))
    _refuse_unknown_settings(family, algorithm, settings)
    budget = parse_struct(Budget, {"steps": steps, "seconds": seconds, "until": until})
    run_seed: int = parse("seed", seed, Seed)
    run_options = parse_struct(family.RUN_OPTIONS, settings)
    for sink in run_options.log_to:  # It has the name of its package, and of its extra.
        require_extra(sink, sink)

    has_preset = parse("preset", settings.get("preset", True), bool)
    plain = dict(family.with_usual_environment(env, settings) if has_preset else settings)
    if plain.get("network") is not None:
        plain["network"] = name_of(plain["network"])
    asked: Any = parse_struct(family.ALGORITHMS[algorithm], plain)
    if not isinstance(env, Environment):
        env = resolve(env, asked.env_args, asked.wrappers)
    preset = family.preset(algorithm, env)
    defaults = family.adapted(preset.settings, asked, settings) if has_preset else {}
    parsed: Any = parse_struct(family.ALGORITHMS[algorithm], {**defaults, **plain})
    if budget.until is not None and parsed.eval_every is None:
        raise SettingError("until", "until looks at evaluations, so eval_every cannot be none.")

    if name is None:
        usual = f"{algorithm}-{env.name}-seed{run_seed}"
        name = safe_name(usual if out is None else as_path("out", out).absolute().name)
    plan = family(
        algorithm=algorithm,
        environment=env,
        settings=parsed,
        run_options=run_options,
        budget=Budget(steps=preset.steps) if budget == Budget() else budget,
        seed=run_seed,
        workers=family.worker_count(workers, parsed),
        name=name,
        path=folder_for(name, out),
        fresh=parse("fresh", fresh, bool),
        trains_here=trains_here,
    )
    return plan.with_scaled_actions().settled(settings, defaults)


def _refuse_unknown_settings(family: type[Plan], algorithm: str, settings: Given) -> None:
    structs = family.ALGORITHMS[algorithm], family.RUN_OPTIONS
    known = (*(key for struct in structs for key in struct.__struct_fields__), "preset")
    for key in settings:
        if key in _OPTIONS:
            raise SettingError(key, f"{key} is an option, not a setting. Use --{key}.")
        if key not in known:
            kind = f"{algorithm} setting"
            for ours in filter(known.__contains__, _NAMES_ELSEWHERE.get(key, ())):
                raise SettingError(key, f"Unknown {kind} {key!r}. Did you mean {ours!r}?")
            choices = *known, *get_close_matches(key, _OPTIONS)
            raise SettingError(key, str(unknown(kind, key, choices)))

"""What a run takes over: its own earlier settings when it resumes, or another's by `resume_from`.

Either way, a setting that the user does not give keeps the value that it had. So a run outlives a
change of the preset that it began with.
"""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import msgspec

from roving import UsageError
from roving.rl._collect.evaluation import refuse_other_spaces
from roving.rl._policy_files import latest_in
from roving.rl._settings import STARTS, Budget, Given, about_setting
from roving.rl._training.algorithm import RunConfig
from roving.rl._training.controls import Changes
from roving.rl._training.functions import is_label
from roving.runs import (
    Checkpoint,
    checkpoint_paths,
    find_run,
    newest_checkpoint,
    notice,
    read_checkpoint,
    read_record,
)
from roving.settings import SettingError

_KEY = "resume_from"
NO_PRESET = "preset"
"""Among the names of what a user gave, this stands for `preset=false`."""

# The settings that made the steps in a replay buffer what they are, and gave them their shape.
_OF_STORED_STEPS = (
    *("environment", "env_args", "wrappers", "reward_clip"),
    *("rollout_steps", "envs", "envs_per_worker"),
)


class Earlier(NamedTuple):
    """The settings and the budget that a run keeps, unless the user gives others."""

    settings: Given
    budget: Budget | None = None
    others: Collection[str] = ()
    """The settings that do not keep their values, and for which today's preset is asked."""
    checkpoint: Checkpoint | None = None
    """Another run's checkpoint, to continue from."""
    first_steps: int = 0
    """The steps that the run has taken over from another. A preset's budget begins after them."""

    def in_place_of(self, preset: Given) -> Given:
        """The defaults that the run has, where a new one would have `preset`."""
        return {**{key: preset[key] for key in preset if key in self.others}, **self.settings}


def of_own_folder(path: Path, algorithm: str, has_preset: bool) -> Earlier | None:
    """What the run in `path` had from its preset and from the defaults of its time."""
    record = read_record(path) if checkpoint_paths(path) else None
    if not record or record.algorithm != algorithm:
        return None
    typed = record.given or []
    if has_preset == (NO_PRESET in typed):
        return None
    kept = {
        key: value
        for key, value in record.settings.items()
        if key not in (*typed, *STARTS) and not is_label(value)
    }
    has_own_budget = record.given is None or {*typed} & {*Budget.__struct_fields__}
    budget = None if has_own_budget else msgspec.convert(record.budget, Budget)
    return Earlier(kept, budget, record.settings.keys() - kept.keys(), None, record.first_steps)


def tell_of_kept(earlier: Earlier, resumed: RunConfig, new: RunConfig) -> None:
    """Name the settings that a run keeps, and that the same command would not give a new one."""
    ours, theirs = (msgspec.to_builtins(config.settings) for config in (resumed, new))
    kept = [key for key in ours if key in earlier.settings and ours[key] != theirs[key]]
    if kept:
        notice(
            f"{resumed.path} keeps the settings that it began with: "
            f"{', '.join(f'{key}={_as_text(ours[key])}' for key in kept)}. For those of a new run, "
            "add --fresh, or choose another --name."
        )


def of_other_run(source: str, path: Path, algorithm: str, given: Given) -> Earlier:
    """The settings of the run that `resume_from` names, and its last checkpoint."""
    if given.get("init_from"):
        raise SettingError(_KEY, "init_from and resume_from each say where to start. Drop one.")
    checkpoint = _last_checkpoint(source, path)
    changed = Changes.stored_in(checkpoint).settings
    theirs = {**checkpoint.facts["run"], **changed}
    if theirs["algorithm"] != algorithm:
        raise SettingError(
            _KEY,
            f"{source} was trained with {theirs['algorithm']}, whose state {algorithm} cannot "
            "continue. To start from its policy alone, use init_from.",
        )
    for key, value in theirs.items():
        is_object = key == "network" and value and ":" not in value
        if key not in given and (is_label(value) or is_object):
            raise SettingError(
                _KEY,
                f"The {key} of {source} was {value.partition('#')[0]}, which a checkpoint cannot "
                f"hold. Give {key} again, or give it another value.",
            )
    others = "algorithm", "environment", "seed", *STARTS
    kept = {key: value for key, value in theirs.items() if key not in others and key not in given}
    # The other run's steps count towards anneal_steps, so a new rate would start far below itself.
    if kept.get("anneal_steps") and "learning_rate" in {*given, *changed}:
        kept["anneal_steps"] = None
    return Earlier(kept, checkpoint=checkpoint, first_steps=checkpoint.facts["steps"])


def refuse_other_environment(config: RunConfig) -> None:
    """Raise `SettingError` unless the environment has the spaces of the run that is continued."""
    assert config.continues
    facts = config.continues.facts
    # A gradient learner's state is kept apart by policy only if there are several agents.
    if ("version" if config.environment.agents else "learners") in facts:
        raise SettingError(
            _KEY,
            f"Of {config.environment.name} and {facts['run']['environment']}, only one has several "
            "agents. To start from the policy alone, use init_from.",
        )
    trained = latest_in(config.continues).policy.architecture
    with about_setting(_KEY):
        refuse_other_spaces(config.environment, trained, "Use an environment with the same spaces.")


def refuse_other_settings(config: RunConfig) -> None:
    """Raise `SettingError` for a setting or a budget with which a run cannot be continued."""
    assert config.continues
    facts, source = config.continues.facts, config.settings.resume_from
    kind, ours = config.algorithm_class, config.record().identity()
    theirs = msgspec.json.decode(msgspec.json.encode(kind.Settings())) | facts["run"]
    for key in kind.structural:
        if theirs[key] != ours[key]:
            raise SettingError(
                key,
                f"resume_from cannot change {key}, which what was learnt depends on: it was "
                f"{_as_text(theirs[key])} in {source}, and is now {_as_text(ours[key])}. Drop it, "
                "or start from the policy alone with init_from.",
            )
    trained = latest_in(config.continues).policy.architecture.network
    if config.network and config.network.differs_from(trained) and not config.options.resume_anyway:
        raise SettingError(
            "network",
            f"The network {config.settings.network} computes something else than it did in "
            f"{source}. Restore it, or if the change does not matter, set resume_anyway=true.",
        )
    for key in ("steps", "seconds"):
        if (limit := getattr(config.budget, key)) and limit <= facts[key]:
            raise SettingError(
                key,
                f"{source} has trained for {facts[key]:,.0f} {key}, and they count here too. Give "
                f"more {key} than that.",
            )


def why_replay_stays(config: RunConfig) -> str:
    """Say why the steps that the other run has stored do not suit this one, if they do not."""
    assert config.continues
    theirs, ours = config.continues.facts["run"], config.record().identity()
    if Changes.stored_in(config.continues).calls:
        return "its callback changed its environments"
    changed = [key for key in _OF_STORED_STEPS if theirs.get(key) != ours.get(key)]
    return f"this run has another {changed[0]}" if changed else ""


def taken_over(config: RunConfig, is_same: bool) -> Checkpoint:
    """The part of another run's checkpoint that a new run starts from.

    The best policy stays behind, since it was best under other settings, and so do a callback's
    calls. Steps to replay come along only if the environment `is_same`, and they suit this run.
    """
    assert config.continues
    checkpoint, source = config.continues, config.settings.resume_from
    if Changes.stored_in(checkpoint).calls:
        notice(f"What the callback of {source} told its environments is not repeated in this run.")
    steps = getattr(config.settings, "anneal_steps", None)
    if steps and "anneal_steps" not in config.given:
        notice(
            f"This run keeps anneal_steps={steps} of {source}, whose "
            f"{checkpoint.facts['steps']:,} steps count towards them. For a constant "
            "learning_rate, set anneal_steps=none."
        )
    reason = why_replay_stays(config) or ("" if is_same else "the environment has changed")
    if checkpoint.segments and reason:
        notice(f"The replay buffer of {source} is left behind, since {reason}.")
    facts = {k: v for k, v in checkpoint.facts.items() if k not in ("best", "changed", "calls")}
    return dataclasses.replace(
        checkpoint, facts=facts, segments={} if reason else checkpoint.segments
    )


def _last_checkpoint(source: str, own_folder: Path) -> Checkpoint:
    with about_setting(_KEY):
        found = find_run(source)
        if own_folder.resolve() in (found.resolve(), *found.resolve().parents[1:2]):
            raise UsageError(
                f"A run cannot continue {source} in the same folder. Give it another --name."
            )
        checkpoint = newest_checkpoint(found) if found.is_dir() else read_checkpoint(found)
    if not (checkpoint and {"run", "policy"} <= checkpoint.facts.keys()):
        raise SettingError(
            _KEY,
            f"{source} does not hold a training's whole state. Give resume_from a run, or a file "
            "in its checkpoints/. To start from a policy alone, use init_from.",
        )
    return checkpoint


def _as_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value)) or "none"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)

"""From what `roving serve` was asked, to a plan for the learner and settings for the server."""

from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from roving._errors import UsageError, unknown
from roving.rl._learning.plan import LearningPlan
from roving.rl._learning.settings import LEARNERS
from roving.rl._parsing import parse_struct
from roving.rl._planning import FAMILIES, make_plan
from roving.rl._serving.settings import ServerSettings
from roving.rl._serving.spaces_file import read_spaces
from roving.rl._settings import Budget
from roving.rl._training.plan import Given

_OF_THE_SERVER = ServerSettings.__struct_fields__
_IDLE = {
    "workers": "a server has no workers",
    "episode_steps": "clients end their own episodes",
    "stall_seconds": "a server waits for clients, and abandon_seconds closes silent episodes",
    "tuned": "clients run their own simulators",
    "resume_anyway": "a server cannot tell what its clients play, and always resumes",
}
_IDLE_WITH_SPACES = dict.fromkeys(("env_args", "wrappers"), "--spaces builds no environment")


def plan_to_serve(
    algorithm: str, env: str, spaces: str | None, settings: Given, options: Mapping[str, Any]
) -> LearningPlan:
    """`options` are `make_plan`'s keywords."""
    if algorithm not in LEARNERS:
        if algorithm not in FAMILIES:
            raise unknown("algorithm", algorithm, LEARNERS)
        raise UsageError(
            f"{algorithm} cannot learn from clients, since it must play episodes of its own. Use "
            f"{', '.join(LEARNERS)}; or serve a policy that it has trained, with --policy."
        )
    for key, reason in (_IDLE | (_IDLE_WITH_SPACES if spaces else {})).items():
        if key in settings:
            raise UsageError(f"{key} has no effect here: {reason}. Drop it.")
    for key in settings.keys() - set(_OF_THE_SERVER):
        if get_close_matches(key, _OF_THE_SERVER, cutoff=0.8):  # The learner cannot suggest them.
            raise unknown("setting", key, _OF_THE_SERVER)
    server_settings(settings)
    # An evaluation costs nothing here, since it only looks at episodes that have been played.
    learners = {"eval_every": 1} | {k: v for k, v in settings.items() if k not in _OF_THE_SERVER}
    plan = make_plan(algorithm, read_spaces(spaces) if spaces else env, learners, **options)
    assert isinstance(plan, LearningPlan)
    if plan.model.architecture.lstm:
        raise UsageError(
            "An LSTM cannot be trained from clients, whose episodes share the columns of a batch. "
            "Drop lstm; or train it with `roving train`, and serve it with --policy."
        )
    has_budget = any(options.get(key) is not None for key in Budget.__struct_fields__)
    return plan if has_budget else replace(plan, budget=Budget())


def server_settings(settings: Given) -> ServerSettings:
    return parse_struct(ServerSettings, settings)


def frozen_settings(settings: Given) -> ServerSettings:
    for key in settings.keys() - set(_OF_THE_SERVER):
        raise UsageError(f"{key} has no effect with --policy. Set {' or '.join(_OF_THE_SERVER)}.")
    return server_settings(settings)

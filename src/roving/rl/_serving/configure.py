"""Read the arguments of `roving serve`: the learner's settings, and the server's own."""

from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from roving import UsageError
from roving.rl._algorithms import ALGORITHMS, load
from roving.rl._algorithms.gradient import GradientAlgorithm
from roving.rl._configure import configure
from roving.rl._serving.service import ServerSettings
from roving.rl._serving.spaces_file import read_spaces
from roving.rl._settings import Budget, Given
from roving.rl._training.algorithm import RunConfig
from roving.settings import parse_struct, unknown

_OF_THE_SERVER = ServerSettings.__struct_fields__
_IDLE = {
    "workers": "a server has no workers",
    "episode_steps": "clients end their own episodes",
    "stall_seconds": "a server waits for clients, and abandon_seconds closes silent episodes",
    "info_keys": "clients send no info",
    "report_episodes": "a server plays no episodes of its own",
    "tuned": "clients run their own simulators",
    "resume_anyway": "a server cannot tell what its clients play, and always resumes",
}
_IDLE_WITH_SPACES = dict.fromkeys(("env_args", "wrappers"), "--spaces builds no environment")


def configure_serving(
    algorithm: str, env: str, spaces: str | None, settings: Given, options: Mapping[str, Any]
) -> RunConfig:
    """Configure a run that learns from clients. `options` are the keywords of `configure`."""
    learners = [name for name in ALGORITHMS if issubclass(load(name), GradientAlgorithm)]
    if algorithm not in ALGORITHMS and ":" not in algorithm:
        raise unknown("algorithm", algorithm, learners)
    if not issubclass(load(algorithm), GradientAlgorithm):
        raise UsageError(
            f"{algorithm} cannot learn from clients, since it must play episodes of its own. Use "
            f"{', '.join(learners)}; or serve a policy that it has trained, with --policy."
        )
    for key, reason in (_IDLE | (_IDLE_WITH_SPACES if spaces else {})).items():
        if key in settings:
            raise UsageError(f"{key} has no effect here: {reason}. Drop it.")
    for key in settings.keys() - set(_OF_THE_SERVER):
        if get_close_matches(key, _OF_THE_SERVER, cutoff=0.8):  # The learner cannot suggest them.
            raise unknown("setting", key, _OF_THE_SERVER)
    parse_struct(ServerSettings, settings)
    # An evaluation costs nothing here, since it only looks at episodes that have been played.
    own = {"eval_every": 1} | {k: v for k, v in settings.items() if k not in _OF_THE_SERVER}
    options = {"workers": 1, **options}  # It starts none, so no backend need say how many fit.
    source = read_spaces(spaces) if spaces else env
    config = configure(algorithm, source, own, has_actors=False, **options)
    if config.build().architecture.lstm:
        raise UsageError(
            "An LSTM cannot be trained from clients, whose episodes share the columns of a batch. "
            "Drop lstm; or train it with `roving train`, and serve it with --policy."
        )
    has_budget = any(options.get(key) is not None for key in Budget.__struct_fields__)
    return config if has_budget else replace(config, budget=Budget())


def inference_only_settings(settings: Given) -> ServerSettings:
    """The settings of a server that does not learn."""
    if idle := [key for key in settings if key not in _OF_THE_SERVER]:
        choices = " or ".join(_OF_THE_SERVER)
        raise UsageError(f"{idle[0]} has no effect with --policy. Set {choices}.")
    return parse_struct(ServerSettings, settings)

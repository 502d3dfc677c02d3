"""`rl.evaluate` and `roving eval`: measure a policy in this process, on episodes of a seed."""

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, TypedDict, Unpack, overload

import msgspec
from threadpoolctl import threadpool_limits

from roving import UsageError
from roving.rl._algorithms.policy_map import refuse_other_agents
from roving.rl._collect.evaluation import Returns, refuse_other_spaces, report, report_seeds
from roving.rl._collect.evaluator import Episode, EpisodeSpec, Evaluator
from roving.rl._collect.games_evaluator import GamesEvaluator
from roving.rl._collect.survey import survey
from roving.rl._envs.environment import Environment, EnvSource, keeping_random_state
from roving.rl._envs.fingerprint import compare
from roving.rl._envs.pettingzoo_rules import resolve_any
from roving.rl._experiments import assign
from roving.rl._league.against import Against, Rival
from roving.rl._league.matches import Match
from roving.rl._math.arrays import Vector
from roving.rl._policy.flat import encode
from roving.rl._policy.layers import Architecture
from roving.rl._policy.mlp import Act
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import Masked
from roving.rl._policy.team import RANDOM, Team
from roving.rl._policy_files import SPACES_PREFIX, SavedPolicy, load_saved
from roving.rl._settings import (
    FALLBACK_EPISODE_STEPS,
    Batch,
    Count,
    EnvSpec,
    Seed,
    Word,
    Wrapper,
    split_name,
)
from roving.runs import Record, find_run, read_record
from roving.settings import parse, parse_struct

_FEWEST_EPISODES, _USUAL_GAMES = 10, 100


class _Playing(msgspec.Struct, frozen=True):
    """The settings of a training that an evaluation may change."""

    env_args: dict[str, Any] = {}
    wrappers: tuple[Wrapper, ...] = ()
    episode_steps: Count | None = None
    info_keys: tuple[Word, ...] = ()


class _Options(TypedDict, total=False):
    """The keywords that `evaluate` takes both with an opponent and without."""

    episodes: int
    seed: int
    stochastic: bool
    env_args: Mapping[str, Any] | None
    wrappers: Sequence[str | type | Mapping[Any, Any]] | None
    episode_steps: int | None
    info_keys: Sequence[str] | None


@overload
def evaluate(
    policy: Policy | str | os.PathLike[str],
    env: EnvSource | None = None,
    *,
    against: None = None,
    **options: Unpack[_Options],
) -> Returns: ...
@overload
def evaluate(
    policy: Policy | str | os.PathLike[str],
    env: EnvSource | None = None,
    *,
    against: Against,
    opening_moves: int | None = None,
    **options: Unpack[_Options],
) -> Match: ...
def evaluate(
    policy: Policy | str | os.PathLike[str],
    env: EnvSource | None = None,
    *,
    against: Against | None = None,
    opening_moves: int | None = None,
    episodes: int = 100,
    seed: int = 0,
    stochastic: bool = False,
    env_args: Mapping[str, Any] | None = None,
    wrappers: Sequence[str | type | Mapping[Any, Any]] | None = None,
    episode_steps: int | None = None,
    info_keys: Sequence[str] | None = None,
) -> Returns | Match:
    """Measure a policy's return, or play a match, in this process.

    Args:
        policy: A policy, which may be of your own subclass of `Policy`; or a run's name, its
            folder or a checkpoint, for the policy in it.
        env: An id or a function, as for `rl.train`. A run brings its own, with the `env_args`,
            `wrappers`, `episode_steps` and `info_keys` that it was trained with. If it was trained
            on a function, give that again, and those four are applied to it.
        against: In a game of two agents, who takes the other side: "random", "human", a run, a
            policy, or a function from an observation to an action. The sides change each game.
        opening_moves: How many of a game's first moves are random. By default that is 2 against a
            run or a policy, since every game would otherwise be the same, and otherwise 0.
        episodes: How many episodes to play.
        seed: Decides the episodes. With 0, they are the ones that `rl.train` reports on.
        stochastic: Sample actions instead of taking the best.
        env_args: Keyword arguments for `gymnasium.make`, or for your function.
        wrappers: Wrappers to put on the environment, as for `rl.train`.
        episode_steps: A limit on the length of episodes, on top of the environment's own.
        info_keys: Keys of an episode's last info to report the mean of, beside `is_success`.

    Returns:
        The mean return with its standard error, and more. With several agents, that is the mean
        of those that were learnt, and `policies` has the return of each of the run's policies.
        A run of self-play is measured against random play, as `rl.train` measured it.
        With `against`, it is a `Match`: the wins, draws, losses and points, in all and by side.

    Raises:
        UsageError: An argument is wrong, or the environment's spaces are not the policy's.
        RovingError: Every episode failed.

    Example:
        returns = rl.evaluate(result.policy, "Pendulum-v1", env_args={"g": 3.7}, seed=1)
        print(f"{returns.return_mean:.0f} ± {returns.return_stderr:.0f}")
    """
    values = env_args, wrappers, episode_steps, info_keys
    asked = zip(_Playing.__struct_fields__, values, strict=True)
    given = {key: value for key, value in asked if value is not None}
    seeds = report_seeds(parse("episodes", episodes, Batch), parse("seed", seed, Seed))
    rival = Rival.parse(against, opening_moves)
    if isinstance(policy, str | os.PathLike):
        saved = load_saved(policy)
        if not rival and _is_self_play(policy):
            rival = Rival(RANDOM.label, RANDOM, opening=0, is_match=False)
        if env is None:
            return _play_saved(policy, saved, given, seeds, stochastic, rival, anyway=False)[1]
        if saved.env_spec.from_function and not isinstance(env, str):
            own = {key: getattr(saved.env_spec, key) for key in _Playing.__struct_fields__}
            given = own | given
        policy = saved.policy
    if not isinstance(policy, Policy):
        raise UsageError(
            f"rl.evaluate cannot play a {type(policy).__name__}. Give a policy from rl.train or "
            "rl.load_policy, a run's name, or an instance of your own subclass of rl.Policy."
        )
    if stochastic and not policy._has_network:
        raise UsageError("A policy of your own is played by its act, so drop stochastic.")
    if env is None:
        raise UsageError("A policy does not know its environment. Give env too.")
    environment, env_spec = _environment(env, parse_struct(_Playing, given), policy)
    return _play(policy, environment, env_spec, seeds, stochastic, rival)


def evaluate_run(
    run: str | os.PathLike[str],
    *,
    episodes: object = None,
    stochastic: bool = False,
    anyway: bool = False,
    seed: object = 0,
    changes: Mapping[str, str] | None = None,
    rival: Rival | None = None,
) -> tuple[SavedPolicy, Returns | Match]:
    """Measure a run's best policy as `roving eval` does. `changes` are those of `--set`.

    The policy comes back with the environment as it was played.
    """
    count, first = parse("episodes", episodes, Batch | None), parse("seed", seed, Seed)
    saved = load_saved(run)
    if rival:
        count = count or _USUAL_GAMES
    elif not count:
        record = _record_of(run)
        reported = record.result.get("episodes", 0) if record and record.result else 0
        count = max(reported, _FEWEST_EPISODES)
    trained = saved.env_spec
    table = copy.deepcopy({"env_args": trained.env_args, "wrappers": list(trained.wrappers)})
    changed = {key.partition(".")[0] for key in changes or ()}
    for key, text in (changes or {}).items():
        if key.partition(".")[0] not in (known := ("env", *_Playing.__struct_fields__)):
            raise UsageError(
                f"--set {key} would not change how a trained policy is played. eval can set "
                f"{', '.join(known)}, or one argument as in env_args.{key}."
            )
        assign(table, key, text)
    given = {key: table[key] for key in changed}
    return _play_saved(run, saved, given, report_seeds(count, first), stochastic, rival, anyway)


def rival_for(run: str, against: str | None, opening_moves: object) -> Rival | None:
    """Read `--against`. A run of self-play is measured against random play by default."""
    if against is None and _is_self_play(run):
        against = RANDOM.label
    return Rival.parse(against, opening_moves)


def _is_self_play(run: str | os.PathLike[str]) -> bool:
    return bool((record := _record_of(run)) and record.settings.get("self_play"))


def _record_of(run: str | os.PathLike[str]) -> Record | None:
    path = find_run(split_name(run)[0] if isinstance(run, str) else run)
    return read_record(path) if path.is_dir() else None


def _play_saved(
    run: str | os.PathLike[str],
    saved: SavedPolicy,
    given: Mapping[str, object],
    seeds: list[int],
    stochastic: bool,
    rival: Rival | None,
    anyway: bool,
) -> tuple[SavedPolicy, Returns | Match]:
    """Play in the run's own environment. One that has changed unasked is refused."""
    trained = saved.env_spec
    if trained.from_function and "env" not in given:
        raise _no_environment(run, trained.environment)
    own = {key: getattr(trained, key) for key in _Playing.__struct_fields__}
    if "env" in given:  # Another environment has a time limit of its own.
        del own["episode_steps"]
    playing = parse_struct(_Playing, {**own, **given})
    name = str(given.get("env", trained.environment))
    is_same = not given.keys() & {"env", "env_args", "wrappers"}
    if not is_same and "episode_steps" not in given:
        playing = _without_own_limit(playing, trained)
    environment, env_spec = _environment(name, playing, saved.policy)
    env_spec = msgspec.structs.replace(env_spec, rebuild_env=trained.rebuild_env)
    if saved.fingerprint and is_same and not anyway:
        as_trained = _as_trained(environment, saved.policy)
        with keeping_random_state():
            _, changes = compare(saved.fingerprint, lambda n: survey(as_trained, n).fingerprint)
        if changes:
            raise UsageError(
                f"{environment.name} is not the environment that {run} was trained on: "
                f"{'; '.join(changes)}. Restore it, or add --anyway to play it as it is now."
            )
    returns = _play(saved.policy, environment, env_spec, seeds, stochastic, rival)
    return saved._replace(env_spec=env_spec), returns


def _as_trained(environment: Environment, policy: Policy) -> Environment:
    if not environment.agents:
        return environment.as_in(policy)
    learnt = [policy[name] for name in policy.learnt] if isinstance(policy, Team) else [policy]
    has_masks = any(isinstance(each.architecture.observations, Masked) for each in learnt)
    return environment if has_masks else environment.without_masks()


def _without_own_limit(playing: _Playing, trained: EnvSpec) -> _Playing:
    """Drop a limit that was only the environment's own, which its arguments may now raise."""
    if playing.episode_steps is None:
        return playing
    before = resolve_any(trained.environment, trained.env_args, trained.wrappers)
    is_own = playing.episode_steps == (before.time_limit or FALLBACK_EPISODE_STEPS)
    return msgspec.structs.replace(playing, episode_steps=None) if is_own else playing


def _no_environment(run: object, name: str) -> UsageError:
    if name.startswith(SPACES_PREFIX):
        return UsageError(
            f"{run} learnt from clients with --spaces, so there is no environment to play it in. "
            f"Run `roving serve --policy {run}`, and play it from your simulator."
        )
    return UsageError(
        f"{run} was trained on {name} from a Python function, which a checkpoint cannot hold. "
        "Give rl.evaluate that function after the run, or name the environment to `roving eval`, "
        "as in --set env=module:Class."
    )


def _environment(env: EnvSource, playing: _Playing, policy: Policy) -> tuple[Environment, EnvSpec]:
    environment = resolve_any(env, playing.env_args, playing.wrappers)
    if environment.agents:
        refuse_other_agents(policy, environment.agents)
    elif policy._has_network:
        if own := policy.architecture.network:
            own.check()
        refuse_other_spaces(environment, policy.architecture)
    return environment, environment.spec(
        playing.episode_steps,
        env_args=playing.env_args,
        wrappers=playing.wrappers,
        info_keys=playing.info_keys,
    )


def _play(
    policy: Policy,
    environment: Environment,
    env_spec: EnvSpec,
    seeds: list[int],
    stochastic: bool,
    rival: Rival | None,
) -> Returns | Match:
    make, agents = environment.make, environment.agents
    with keeping_random_state(), threadpool_limits(1):
        if rival:
            return rival.play(policy, environment, env_spec, seeds, stochastic)
        if agents:
            with closing(GamesEvaluator(make, agents, env_spec)) as games:
                played = games.play_together(policy, seeds, stochastic=stochastic)
        else:
            with closing(_evaluator(policy, environment, env_spec)) as evaluator:
                evaluator.load(policy)
                played = [evaluator.play(seed, stochastic=stochastic) for seed in seeds]
    return report(environment.name, played)


def _evaluator(policy: Policy, environment: Environment, env_spec: EnvSpec) -> Evaluator:
    if policy._has_network:
        return Evaluator(environment.make, policy.architecture, env_spec)
    no_layers = Architecture.linear(environment.observations, environment.actions)
    return _OwnPolicyEvaluator(environment.make, no_layers, env_spec)


class _OwnPolicyEvaluator(Evaluator):
    """Plays a user's subclass of `Policy` by its `act`. It reads only its architecture's spaces."""

    def load(self, policy: Policy) -> None:
        self._policy = policy

    def _acting(self, spec: EpisodeSpec, std: float | Vector) -> Act:
        space, policy = self.architecture.observations, self._policy
        policy.reset()

        def act(observation: Any, row: int) -> Any:
            encode(space, observation, self._observations[row])  # For the check that it is finite.
            try:
                return (
                    policy.act(*observation)
                    if isinstance(space, Masked)
                    else policy.act(observation)
                )
            except Exception as error:
                raise _PolicyFailed(error) from None

        return act

    def play(self, seed: int, **options: Any) -> Episode:
        try:
            return super().play(seed, **options)
        except _PolicyFailed as failed:
            raise failed.args[0] from None


class _PolicyFailed(BaseException):
    """Carries the policy's error out of an episode, which would blame the environment for it."""
